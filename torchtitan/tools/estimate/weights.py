"""A model's weights and their optimizer state, counted on the meta device."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import torch

from torchtitan._compat.memory_tracker import tracking_memory
from torchtitan._compat.process_groups import fake_tensors
from torchtitan._compat.tracing import NEEDS_VALUES, reading_ones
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
    parameters: float = 0
    trained: float = 0  # the parameters that are not frozen
    state_bytes: float = 0
    update_flops: float = 0
    updated_whole: float = 0  # the parameters whose rule needs the whole matrix
    in_experts: float = 0
    trained_in_experts: float = 0
    replicated_state_bytes: float = 0  # of state_bytes: what is not weight-shaped, and so whole on each rank

    def unsharded(self, layout: Layout) -> "Weights":
        """The parameters that a rank computes with, and their gradients before FSDP has reduced them."""
        more = 1 / layout.expert - 1 / layout.tensor
        return Weights(
            self.parameters / layout.tensor + more * self.in_experts,
            self.trained / layout.tensor + more * self.trained_in_experts,
        )

    def __truediv__(self, ranks: int) -> "Weights":
        return Weights(*(count / ranks for count in vars(self).values()))


def total(weights: Iterable[Weights]) -> Weights:
    return Weights(*map(sum, zip(*(vars(each).values() for each in weights), strict=True)))


@dataclass(frozen=True)
class Update:
    """The temporary bytes of updating one whole weight."""

    temporaries: int
    weight_and_state: int
    weight: int
    needs_whole_matrix: bool

    def on_one_of(self, ranks: int, in_backward: bool) -> float:
        held = self.temporaries + in_backward * self.weight_and_state  # copied, in case the update is declined
        if self.needs_whole_matrix and ranks > 1:
            return held + self.weight_and_state + self.weight  # gathered, with the gradient
        return held / ranks


def meta_model(config: Config, shape: Shape, device_type: str) -> Decoder:
    """Without float8, which needs the hardware and changes no weight."""
    plain = config.with_values({"model.converters": [], "model.print_after_conversion": False})
    return build_model(plain, shape, torch.device(device_type))


class WeightCounts:
    def __init__(self, model: Decoder, plan: Plan) -> None:
        self._model, self._groups = model, _groups_of_trained(model, plan)
        counts = {weight: _count(weight, self._groups.get(weight)) for weight in model.parameters()}
        for weight in (weight for experts in model.experts().values() for weight in experts.parameters()):
            counts[weight] = replace(
                counts[weight], in_experts=weight.numel(), trained_in_experts=counts[weight].trained
            )
        self.whole = total(counts.values())
        # A tied weight counts in both modules that hold it.
        self.of_module = {
            name: total(counts[weight] for weight in model.get_submodule(name).parameters())
            for name in model.shape.module_names()
        }
        # A tied weight is saved under both names.
        saved = sum(weight.nbytes for weight in model.state_dict().values())
        self.checkpoint_bytes = saved + int(self.whole.state_bytes)

    def updates(self) -> dict[str, set[Update]]:
        """For each top-level module. An elementwise rule with a kernel of its own is taken to need no temporaries."""
        measure, found = cache(_measure_update), {}
        for name in self.of_module:
            weights = [weight for weight in self._model.get_submodule(name).parameters() if weight in self._groups]
            kinds = {(self._groups[weight], weight.shape, weight.dtype) for weight in weights}
            found[name] = {measure(*kind) for kind in kinds if type(kind[0].rule).apply is UpdateRule.apply}
            if batched := sum(weight.nbytes for weight in weights if _is_batched(self._groups[weight].rule)):
                # A block's matrices at once: stacked and worked on, and in backward held until they are all there.
                found[name].add(Update(2 * batched, batched, batched, needs_whole_matrix=False))
        return found


def _is_batched(rule: UpdateRule) -> bool:
    return rule.needs_whole_matrix and type(rule).apply is not UpdateRule.apply


def _groups_of_trained(model: Decoder, plan: Plan) -> dict[torch.nn.Parameter, ParamGroup]:
    plan.groups.refuse_empty(model)
    groups = plan.groups.assign(model)
    return {weight: groups[name] for name, weight in model.named_weights() if weight.requires_grad}


class _Sharded(torch.Tensor):
    """Stands for a DTensor: state made by `zeros_like` has its type. Shapes cannot tell, as a weight may be square."""


def _count(weight: torch.Tensor, group: ParamGroup | None) -> Weights:
    if group is None:
        return Weights(weight.numel())
    count, rule = weight.numel(), group.rule
    state_bytes = rule.state_bytes(weight.detach(), group.options)
    sharded = weight.detach().as_subclass(_Sharded)
    state = rule.make_state(sharded, group.options).values() if rule.needs_whole_matrix else ()
    replicated = sum(tensor.nbytes for tensor in state if tensor.ndim and not isinstance(tensor, _Sharded))
    updated_whole = count if rule.needs_whole_matrix else 0
    return Weights(count, count, state_bytes, rule.flops(weight), updated_whole, replicated_state_bytes=replicated)


def _measure_update(group: ParamGroup, shape: torch.Size, dtype: torch.dtype) -> Update:
    """An update that needs real values is counted up to that point."""
    with fake_tensors(), reading_ones(), tracking_memory() as memory:
        weight = torch.empty(shape, dtype=dtype)
        state = {"step": torch.ones(()), **group.rule.make_state(weight, group.options)}
        held = memory.peak_bytes = memory.live_bytes
        with suppress(*NEEDS_VALUES):
            group.rule.update(weight, torch.empty_like(weight), state, group.options)  # it gets a clipped copy
    return Update(memory.peak_bytes - held, held, weight.nbytes, group.rule.needs_whole_matrix)
