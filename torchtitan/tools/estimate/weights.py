"""Counts a model's weights and optimizer state, and measures the optimizer's temporaries, without allocating them."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import torch

from torchtitan._compat.process_groups import fake_tensors
from torchtitan._compat.tracing import DATA_DEPENDENT_ERRORS, fake_item_as_one, track_memory
from torchtitan.build import build_model
from torchtitan.config.layout import Layout
from torchtitan.config.schema import Config
from torchtitan.models.decoder import Decoder
from torchtitan.models.shape import Shape
from torchtitan.optim.groups import ParamGroup
from torchtitan.optim.rules.base import UpdateRule
from torchtitan.plan import Plan


@dataclass(frozen=True)
class Weights:
    """Totals over a set of weights. A field counts parameters, unless its name gives another unit."""

    parameters: float = 0
    trained: float = 0  # those that are not frozen
    state_bytes: float = 0  # of the optimizer
    update_flops: float = 0
    updated_whole: float = 0  # those whose update rule needs the whole matrix
    in_experts: float = 0
    trained_in_experts: float = 0
    replicated_state_bytes: float = 0  # the part of state_bytes that is not weight-shaped, and so is not sharded
    ema_bytes: float = 0

    def unsharded(self, layout: Layout) -> "Weights":
        """What one rank has after FSDP's all-gather: EP still divides the experts, and TP the other weights."""
        experts_correction = 1 / layout.expert - 1 / layout.tensor
        return Weights(
            parameters=self.parameters / layout.tensor + experts_correction * self.in_experts,
            trained=self.trained / layout.tensor + experts_correction * self.trained_in_experts,
        )

    def __truediv__(self, ranks: int) -> "Weights":
        return Weights(*(count / ranks for count in vars(self).values()))


def total(weights: Iterable[Weights]) -> Weights:
    return Weights(*map(sum, zip(*(vars(each).values() for each in weights), strict=True)))


@dataclass(frozen=True)
class UpdateMemory:
    """The sizes, in bytes, that decide how much extra memory the update of one unsharded weight takes."""

    temporaries: int
    weight_and_state: int
    weight: int
    needs_whole_matrix: bool

    def per_rank(self, ranks: int, in_backward: bool) -> float:
        """The extra memory on one of the `ranks` that shard the weight."""
        extra = self.temporaries
        if in_backward:  # the weight and its state are copied, in case the update is skipped
            extra += self.weight_and_state
        if self.needs_whole_matrix and ranks > 1:  # they are gathered, and so is the gradient
            return extra + self.weight_and_state + self.weight
        return extra / ranks


def meta_model(config: Config, shape: Shape, device_type: str) -> Decoder:
    """Builds the model on the meta device. It leaves out float8, which needs the hardware and changes no weight."""
    without_float8 = config.with_values({"model.converters": [], "model.print_after_conversion": False})
    return build_model(without_float8, shape, torch.device(device_type))


class WeightCounts:
    """The totals of the `whole` model, and `by_module` those of each top-level module."""

    def __init__(self, model: Decoder, plan: Plan, config: Config) -> None:
        self._model = model
        self._groups = _groups_of_trained_weights(model, plan)
        counts = {weight: _count(weight, self._groups.get(weight)) for weight in model.parameters()}
        if config.ema.decay:
            for weight in self._groups:
                counts[weight] = replace(counts[weight], ema_bytes=weight.numel() * torch.float32.itemsize)
        for experts in model.experts().values():
            for weight in experts.parameters():
                count = counts[weight]
                counts[weight] = replace(count, in_experts=count.parameters, trained_in_experts=count.trained)
        self.whole = total(counts.values())
        # A tied weight counts in both modules that hold it.
        self.by_module = {
            name: total(counts[weight] for weight in model.weights_with(name)) for name in model.shape.module_names()
        }
        # A checkpoint stores a tied weight under both names.
        model_bytes = sum(weight.nbytes for weight in model.state_dict().values())
        self.checkpoint_bytes = model_bytes + int(self.whole.state_bytes + self.whole.ema_bytes)

    def update_memory(self) -> dict[str, set[UpdateMemory]]:
        """The distinct updates in each top-level module. A fused elementwise rule is assumed to need no temporaries."""
        measure = cache(_measure_update)
        updates = {}
        for name in self.by_module:
            weights = [weight for weight in self._model.weights_with(name) if weight in self._groups]
            distinct = {(self._groups[weight], weight.shape, weight.dtype) for weight in weights}
            updates[name] = {
                measure(group, shape, dtype) for group, shape, dtype in distinct if not group.rule.has_batched_kernels
            }
            if batch_bytes := sum(weight.nbytes for weight in weights if _batches_matrices(self._groups[weight].rule)):
                # A block's matrices are stacked and updated together. In backward, their gradients wait for the last.
                updates[name].add(UpdateMemory(2 * batch_bytes, batch_bytes, batch_bytes, needs_whole_matrix=False))
        return updates


def _batches_matrices(rule: UpdateRule) -> bool:
    return rule.needs_whole_matrix and rule.has_batched_kernels


def _groups_of_trained_weights(model: Decoder, plan: Plan) -> dict[torch.nn.Parameter, ParamGroup]:
    plan.groups.refuse_empty(model)
    groups = plan.groups.assign(model)
    return {weight: groups[name] for name, weight in model.named_weights() if weight.requires_grad}


class _Sharded(torch.Tensor):
    """Stands in for a DTensor, to find the state that is sharded: what `zeros_like(weight)` returns has this type.

    Comparing shapes would not work, because other state can have the shape of a square weight.
    """


def _count(weight: torch.Tensor, group: ParamGroup | None) -> Weights:
    """`group` is None for a frozen weight."""
    if group is None:
        return Weights(weight.numel())
    rule = group.rule
    replicated_state_bytes = 0
    if rule.needs_whole_matrix:
        state = rule.make_state(weight.detach().as_subclass(_Sharded), group.options).values()
        replicated_state_bytes = sum(each.nbytes for each in state if each.ndim and not isinstance(each, _Sharded))
    return Weights(
        parameters=weight.numel(),
        trained=weight.numel(),
        state_bytes=rule.state_bytes(weight.detach(), group.options),
        update_flops=rule.flops(weight),
        updated_whole=weight.numel() if rule.needs_whole_matrix else 0,
        replicated_state_bytes=replicated_state_bytes,
    )


def _measure_update(group: ParamGroup, shape: torch.Size, dtype: torch.dtype) -> UpdateMemory:
    """Runs one update on fake tensors. If the update needs real values, only the memory up to that point counts."""
    with fake_tensors(), fake_item_as_one(), track_memory() as memory:
        weight = torch.empty(shape, dtype=dtype)
        state = {"step": torch.ones(()), **group.rule.make_state(weight, group.options)}
        weight_and_state = memory.live_bytes
        memory.peak_bytes = weight_and_state
        values, state_values = weight, state
        if any(tensor.ndim and tensor.dtype != dtype for tensor in state.values()):
            # A rule need not handle mixed dtypes, because training passes it float32 copies of bfloat16 tensors.
            values = weight.float()
            state_values = {key: each.float() if each.dtype == torch.bfloat16 else each for key, each in state.items()}
        with suppress(*DATA_DEPENDENT_ERRORS):
            # The gradient counts as a temporary, because the rule gets a clipped copy of it.
            group.rule.update(values, torch.empty_like(values), state_values, group.options)
    temporaries = memory.peak_bytes - weight_and_state
    return UpdateMemory(temporaries, weight_and_state, weight.nbytes, group.rule.needs_whole_matrix)
