"""The shard of a tensor that this rank holds."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's shard, which shares its memory with the tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def for_own_tokens(weight: Tensor) -> Tensor:
    """A weight's shard, for use on tokens that no other rank has. The gradients of its replicas then add up."""
    if not isinstance(weight, DTensor):
        return weight
    return weight.to_local(grad_placements=[Partial() if each.is_replicate() else each for each in weight.placements])


def chunk_of(whole: range, chunks: int, index: int) -> range:
    """As torch.chunk cuts: equal lengths rounded up, so the last ones may be short or empty."""
    length = -(-len(whole) // chunks)
    return whole[index * length : (index + 1) * length]


def local_ranges(tensor: Tensor, coordinates: Sequence[int] | None = None) -> list[range]:
    """For each dimension, the indices of the whole tensor in this rank's shard, or in that at a place in the mesh."""
    ranges = [range(size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        # Innermost first: FSDP cuts the shard that tensor parallelism left.
        for axis in reversed(range(mesh.ndim)):
            dim = getattr(tensor.placements[axis], "dim", None)
            if dim is not None:
                place = mesh.get_local_rank(axis) if coordinates is None else coordinates[axis]
                ranges[dim] = chunk_of(ranges[dim], mesh.size(axis), place)
    return ranges


def mesh_coordinates(tensor: Tensor, rank: int) -> list[int]:
    """The place of the nth rank in the tensor's mesh."""
    assert isinstance(tensor, DTensor)
    return [int(index) for index in np.unravel_index(rank, tensor.device_mesh.shape)]


def replica_coordinates(tensor: Tensor, coordinates: Sequence[int]) -> list[int]:
    """Ranks that agree on these hold one whole copy of the tensor between them."""
    assert isinstance(tensor, DTensor)
    return [place for place, placement in zip(coordinates, tensor.placements, strict=True) if placement.is_replicate()]


def replicated_axes(tensor: Tensor) -> dict[str, int]:
    """The mesh axes along which other ranks hold the same shard, with this rank's place on each."""
    if not isinstance(tensor, DTensor):
        return {}
    mesh = tensor.device_mesh
    return {
        name: mesh.get_local_rank(name)
        for name, placement in zip(mesh.mesh_dim_names or (), tensor.placements, strict=True)
        if placement.is_replicate()
    }
