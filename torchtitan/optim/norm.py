"""Norms over stages and shards, with each replica counted once: the global gradient norm, and norms per layer."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchtitan.distributed.world import World
from torchtitan.optim.weight import Weight

if TYPE_CHECKING:
    from torchtitan.optim.container import OptimizerContainer


def combine_norms(norms: Tensor, p: float) -> Tensor:
    """The p-norm over the first dimension. Given the norms of a tensor's shards, that is the whole tensor's norm."""
    if len(norms) == 0:  # on a rank whose weights are all frozen
        return norms.new_zeros(norms.shape[1:])
    if p == math.inf:
        return norms.amax(0)
    if p in (1, 2):
        return vector_norm(norms, p, dim=0)
    largest = norms.amax(0).clamp(min=torch.finfo(norms.dtype).tiny)  # scale first, or high powers would underflow
    return largest * vector_norm(norms / largest, p, dim=0)


def tensor_norm(tensor: Tensor, p: float) -> Tensor:
    """The p-norm of all elements, as a float64 scalar."""
    return _norm(tensor, p).double()


def _norm(tensor: Tensor, p: float) -> Tensor:
    """In float32 or float64, whichever needs no extra kernel."""
    if tensor.numel() == 0:
        return tensor.new_zeros((), dtype=torch.float64)
    if p not in (1, 2, math.inf):
        row_norms = combine_norms(tensor.abs().float().movedim(-1, 0), p)
    elif tensor.is_cpu:  # by rows first: on a CPU, one long float32 sum loses precision and uses one core
        row_norms = vector_norm(tensor, p, dim=-1, dtype=torch.float32)
    else:
        return vector_norm(tensor, p, dtype=torch.float32)
    return combine_norms(row_norms.double().flatten(), p)


def clip_factor(norm: float, max_norm: float) -> float:
    """Exactly 1 up to `max_norm`, so that a step that is not clipped is not changed. A `max_norm` of 0 never clips."""
    return max_norm / (norm + 1e-6) if 0 < max_norm < norm else 1.0


class GradientNorm:
    """Takes the norm of each gradient shard as it arrives, and keeps it on the device until `total` is called."""

    def __init__(self, weights: Sequence[Weight], world: World, p: float) -> None:
        self.world = world
        self.p = p
        device = weights[0].parameter.device if weights else world.device
        self.shard_norms = torch.zeros(len(weights), dtype=torch.float64, device=device)  # by Weight.index
        self._is_first_replica = self.shard_norms.new_tensor([weight.is_first_replica for weight in weights]).bool()
        self._is_counted = self.shard_norms.new_tensor([weight.is_counted for weight in weights]).bool()

    def measure(self, weight: Weight, gradient: Tensor) -> Tensor:
        """Records and returns the norm of this rank's shard of a gradient."""
        return self.shard_norms[weight.index].copy_(_norm(gradient, self.p))

    def whole_tensors(self, weights: Sequence[Weight] | None = None) -> Tensor:
        """Each measured gradient's norm over all its shards, for `weights` or for all. Collective within the stage."""
        norms = self.shard_norms.where(self._is_first_replica, 0)
        if weights is not None:
            norms = torch.stack([norms[weight.index] for weight in weights])
        by_rank = self.world.gather(norms, self.world.stage_group)  # [ranks, weights]
        return combine_norms(by_rank, self.p)

    def total(self, *shares: Tensor) -> tuple[float, list[float]]:
        """The global norm, and the elements of `shares` summed over all ranks. This is a step's one host sync."""
        world = self.world
        # Each rank's norm has a slot of its own, so one all-reduce both gathers the norms and sums the shares.
        rank_norms = self.shard_norms.new_zeros(world.size)
        rank_norms[world.rank] = combine_norms(self.shard_norms.where(self._is_counted, 0), self.p)
        payload = torch.cat([tensor.to(world.device, torch.float64).flatten() for tensor in (rank_norms, *shares)])
        rank_norms, sums = world.all_reduce(payload).cpu().tensor_split([world.size])
        grad_norm, *summed_shares = world.read(torch.cat([combine_norms(rank_norms, self.p)[None], sums]))
        return grad_norm, summed_shares


class LayerNorms:
    """The gradient, weight and update norm of each top-level module, such as layers.3, for `metrics.layer_norms`.

    The constructor and the three `of_*` methods are collectives.
    """

    def __init__(self, optimizers: "OptimizerContainer") -> None:
        self.world = optimizers.world
        self.gradient_norm = optimizers.route.norm
        self.trainable = list(optimizers.weights.values())
        self.all_weights = [*self.trainable, *optimizers.frozen]
        local_layers = list(dict.fromkeys(weight.block for weight in self.all_weights))
        names = {name for rank_layers in self.world.host.gather(local_layers) for name in rank_layers}
        in_model_order = [name for name in optimizers.parts[0].shape.module_names() if name in names]
        self.layers = in_model_order + sorted(names.difference(in_model_order))
        self._update_norms = torch.zeros_like(self.gradient_norm.shard_norms)

    def watch_updates(self, is_on: bool) -> None:
        """Sets whether the next step measures its updates, which costs a temporary copy of each weight."""
        self._update_norms.zero_()
        for weight in self.trainable:
            weight.on_update = self._measure_update if is_on else None

    def _measure_update(self, weight: Weight, change: Tensor) -> None:
        self._update_norms[weight.index] = tensor_norm(change, 2)  # an update that is redone replaces the undone one

    def of_updates(self) -> dict[str, float]:
        return self._by_layer(self.trainable, lambda weight: self._update_norms[weight.index], 2)

    def of_gradients(self) -> dict[str, float]:
        """Reuses the norms that clipping has taken, so it works after any step."""
        norm = self.gradient_norm
        return self._by_layer(self.trainable, lambda weight: norm.shard_norms[weight.index], norm.p)

    @torch.no_grad()
    def of_weights(self) -> dict[str, float]:
        return self._by_layer(self.all_weights, lambda weight: tensor_norm(weight.values, 2), 2)

    def _by_layer(self, weights: list[Weight], shard_norm: Callable[[Weight], Tensor], p: float) -> dict[str, float]:
        shard_norms = {layer: [self._update_norms.new_zeros(())] for layer in self.layers}
        for weight in weights:
            if weight.is_counted:
                shard_norms[weight.block].append(shard_norm(weight).to(self._update_norms.device))
        local = torch.stack([combine_norms(torch.stack(norms), p) for norms in shard_norms.values()])
        by_rank = self.world.gather(local.to(self.world.device))  # [ranks, layers]
        return dict(zip(self.layers, combine_norms(by_rank, p).tolist(), strict=True))
