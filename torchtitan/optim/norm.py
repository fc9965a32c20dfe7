"""The gradient norm of the whole model, over stages and shards, with each replica counted once."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchtitan.distributed.world import World
from torchtitan.optim.weight import Weight


def combine(norms: Tensor, p: float) -> Tensor:
    """The p-norm over the first dimension, of values that are not negative."""
    if len(norms) == 0:  # a rank whose weights are all frozen
        return norms.new_zeros(norms.shape[1:])
    if p == math.inf:
        return norms.amax(0)
    if p in (1, 2):
        return vector_norm(norms, p, dim=0)
    largest = norms.amax(0).clamp(min=torch.finfo(norms.dtype).tiny)  # or high powers would underflow
    return largest * vector_norm(norms / largest, p, dim=0)


def tensor_norm(tensor: Tensor, p: float) -> Tensor:
    """In float64."""
    return _norm(tensor, p).double()


def _norm(tensor: Tensor, p: float) -> Tensor:
    if tensor.numel() == 0:
        return tensor.new_zeros((), dtype=torch.float64)
    if p not in (1, 2, math.inf):
        rows = combine(tensor.abs().float().movedim(-1, 0), p)
    elif tensor.is_cpu:  # rows first: one long float32 sum loses digits on a CPU, and uses one core
        rows = vector_norm(tensor, p, dim=-1, dtype=torch.float32)
    else:
        return vector_norm(tensor, p, dtype=torch.float32)
    return combine(rows.double().flatten(), p)


def clip_factor(norm: float, max_norm: float) -> float:
    """Exactly 1 within the limit, so that a step that is not clipped is not touched."""
    return max_norm / (norm + 1e-6) if 0 < max_norm < norm else 1.0


class GradientNorm:
    """Takes each shard's norm as it arrives, without the host having to wait for it."""

    def __init__(self, weights: Sequence[Weight], world: World, p: float) -> None:
        self.world, self.p = world, p
        device = weights[0].parameter.device if weights else world.device
        self.pieces = torch.zeros(len(weights), dtype=torch.float64, device=device)
        self.first_replicas = self.pieces.new_tensor([weight.is_first_replica for weight in weights]).bool()
        self.counted = self.pieces.new_tensor([weight.is_counted for weight in weights]).bool()

    def measure(self, weight: Weight, gradient: Tensor) -> Tensor:
        return self.pieces[weight.index].copy_(_norm(gradient, self.p))

    def whole_tensors(self, weights: Sequence[Weight] | None = None) -> Tensor:
        """The norms of these measured weights, or of all, over all their shards. Collective within a stage."""
        norms = self.pieces.where(self.first_replicas, 0)
        if weights is not None:
            norms = torch.stack([norms[weight.index] for weight in weights])
        return combine(self.world.gather(norms, self.world.stage_group), self.p)

    def total(self, *shares: Tensor) -> tuple[float, list[float]]:
        """The model's norm, and the shares summed over ranks: a step's one host sync."""
        world = self.world
        # Each rank's norm has a slot of its own, so one all-reduce both gathers the norms and sums the shares.
        norms = self.pieces.new_zeros(world.size)
        norms[world.rank] = combine(self.pieces.where(self.counted, 0), self.p)
        parts = [part.to(world.device, torch.float64).flatten() for part in (norms, *shares)]
        norms, sums = world.all_reduce(torch.cat(parts)).cpu().tensor_split([world.size])
        norm, *summed_shares = world.read(torch.cat([combine(norms, self.p)[None], sums]))
        return norm, summed_shares
