"""A model's weights and their optimizer state, counted on the meta device."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from torchtitan.build import build_model
from torchtitan.config.schema import Config
from torchtitan.models.decoder import Decoder
from torchtitan.models.shape import Shape
from torchtitan.plan import Plan


@dataclass(frozen=True)
class Weights:
    parameters: float = 0
    trained: float = 0  # the parameters that are not frozen
    state_bytes: float = 0

    def __truediv__(self, ranks: int) -> "Weights":
        return Weights(self.parameters / ranks, self.trained / ranks, self.state_bytes / ranks)


def total(weights: Iterable[Weights]) -> Weights:
    return Weights(
        *map(sum, zip(*((each.parameters, each.trained, each.state_bytes) for each in weights), strict=True))
    )


def meta_model(config: Config, shape: Shape, device_type: str) -> Decoder:
    """Without float8, which needs the hardware and changes no weight."""
    plain = config.with_values({"model.converters": [], "model.print_after_conversion": False})
    return build_model(plain, shape, torch.device(device_type))


class WeightCounts:
    def __init__(self, model: Decoder, plan: Plan) -> None:
        counts = _count_each(model, plan)
        self.whole = total(counts.values())
        # A tied weight counts in both modules that hold it.
        self.of_module = {
            name: total(counts[weight] for weight in model.get_submodule(name).parameters())
            for name in model.shape.module_names()
        }
        # A tied weight is saved under both names.
        saved = sum(weight.nbytes for weight in model.state_dict().values())
        self.checkpoint_bytes = saved + int(self.whole.state_bytes)


def _count_each(model: Decoder, plan: Plan) -> dict[torch.nn.Parameter, Weights]:
    plan.groups.refuse_empty(model)
    counts = {}
    for name, weight in model.named_weights():
        counts[weight] = Weights(weight.numel())
        if weight.requires_grad:
            group = plan.groups.of(name)
            state_bytes = group.rule.state_bytes(weight.detach(), group.options)
            counts[weight] = Weights(weight.numel(), weight.numel(), state_bytes)
    return counts
