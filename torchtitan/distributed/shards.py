"""Locates a rank's shard within a DTensor. A plain tensor counts as one shard that covers everything."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial


def local_shard(tensor: Tensor) -> Tensor:
    """Returns this rank's shard, which shares its memory with `tensor`."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def to_local_with_partial_grad(weight: Tensor) -> Tensor:
    """Returns this rank's shard of a weight that every rank applies to different tokens.

    Each replica then computes only part of the gradient, so the gradient is marked as Partial and gets summed.
    """
    if not isinstance(weight, DTensor):
        return weight
    return weight.to_local(grad_placements=[Partial() if each.is_replicate() else each for each in weight.placements])


def chunk_range(indices: range, num_chunks: int, index: int) -> range:
    """Splits like torch.chunk: the chunk length is rounded up, so the last chunks may be shorter or empty."""
    length = -(-len(indices) // num_chunks)
    return indices[index * length : (index + 1) * length]


def local_ranges(tensor: Tensor, coordinates: Sequence[int] | None = None) -> list[range]:
    """Returns, for each dimension, the indices of the full tensor that a shard covers.

    The shard is this rank's, or that of the rank at the given mesh coordinates.
    """
    ranges = [range(size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        # Apply the innermost mesh dimension first, because FSDP shards what tensor parallelism has already sharded.
        for mesh_dim in reversed(range(mesh.ndim)):
            tensor_dim = getattr(tensor.placements[mesh_dim], "dim", None)
            if tensor_dim is not None:
                index = mesh.get_local_rank(mesh_dim) if coordinates is None else coordinates[mesh_dim]
                ranges[tensor_dim] = chunk_range(ranges[tensor_dim], mesh.size(mesh_dim), index)
    return ranges


def mesh_coordinates(tensor: Tensor, rank: int) -> list[int]:
    """Returns the coordinates of a rank in the tensor's mesh. `rank` counts within that mesh, not globally."""
    assert isinstance(tensor, DTensor)
    return [int(index) for index in np.unravel_index(rank, tensor.device_mesh.shape)]


def replica_coordinates(tensor: Tensor, coordinates: Sequence[int]) -> list[int]:
    """Keeps the coordinates of the replicated mesh dimensions. Ranks that share them hold one full copy together."""
    assert isinstance(tensor, DTensor)
    return [index for index, placement in zip(coordinates, tensor.placements, strict=True) if placement.is_replicate()]


def replicated_axes(tensor: Tensor) -> dict[str, int]:
    """Maps the name of each mesh dimension over which the tensor is replicated to this rank's index in it."""
    if not isinstance(tensor, DTensor):
        return {}
    mesh = tensor.device_mesh
    return {
        name: mesh.get_local_rank(name)
        for name, placement in zip(mesh.mesh_dim_names or (), tensor.placements, strict=True)
        if placement.is_replicate()
    }
