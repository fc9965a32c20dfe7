"""muP: the class of each weight, which says how its initial value and its learning rate change with the width.

A weight is classed by comparing it with the same weight in a model of twice the width, so a family declares nothing.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchtitan.config.schema import ModelConfig
from torchtitan.errors import UserError
from torchtitan.models.experts import Router
from torchtitan.models.init import InitialValue, Normal
from torchtitan.models.shape import Shape, derived_ffn_hidden_dim, derives_ffn, given_sizes

if TYPE_CHECKING:
    from torchtitan.models.decoder import Decoder

_FFN_TOLERANCE = 1.25  # a derived FFN may be out of proportion by this factor without a warning


@dataclass(frozen=True)
class WeightClass:
    """Each quantity is its value in the model of width base_dim, times (dim / base_dim) to these powers."""

    name: str
    init_power: float
    adamw_lr_power: float
    muon_lr_power: float


# Muon's update has a spectral norm of lr × 0.2 × √max(fan-in, fan-out), and muP needs √(fan-out / fan-in).
INPUT = WeightClass("input", 0, 0, 0)
HIDDEN = WeightClass("hidden", -0.5, -1, -0.5)
BOTTLENECK = WeightClass("bottleneck", -0.5, -1, -1)
OUTPUT = WeightClass("output", -1, -1, -1)


@dataclass(frozen=True)
class Scaling:
    """What muP does to one weight."""

    weight_class: WeightClass
    width_ratio: float  # dim / base_dim
    init_factor: float  # on the initial value that the model gives at its own width

    def lr_factor(self, optimizer: str) -> float:
        powers = {"AdamW": self.weight_class.adamw_lr_power, "Muon": self.weight_class.muon_lr_power}
        return self.width_ratio ** powers[optimizer]

    def initial_value(self, value: InitialValue) -> InitialValue:
        if isinstance(value, Normal):
            return Normal(value.std * self.init_factor, value.limit * self.init_factor)
        return value * self.init_factor


def classify(model: "Decoder", build: Callable[[Shape], "Decoder"], base_dim: int) -> dict[str, Scaling]:
    """The scaling of each weight of a whole model, by name. `build` makes a model of the same family."""
    shape = model.shape
    doubled: dict[str, Any] = {name: 2 * getattr(shape, name) for name in shape.width_fields()}
    with torch.device("meta"):
        wider = build(replace(shape, **doubled))
    wider.tie_weights()
    if different := sorted(dict(model.named_weights()).keys() ^ dict(wider.named_weights()).keys()):
        raise UserError(f"model.base_dim needs the same weights at every width, but only some have {different[0]}.")
    if shape.tie_embeddings:
        _check_final_norm(model)

    width_ratio = shape.dim / base_dim
    scalings = {}
    for name, _ in model.named_weights():
        weight_class = model.mup_class(name, _default_class(name, model, wider))
        if not isinstance(weight_class, WeightClass):
            raise UserError(f"{type(model).__name__}.mup_class must return a WeightClass, also for {name}.")
        init_factor = 1.0
        size, wider_size = _size(model.initial_value(name)), _size(wider.initial_value(name))
        if size and wider_size:
            own_power = math.log2(wider_size / size)  # -0.5 for a std of 1/√dim, which must not be applied twice
            init_factor = width_ratio ** (weight_class.init_power - own_power)
        scalings[name] = Scaling(weight_class, width_ratio, init_factor)
    return scalings


def _default_class(name: str, model: "Decoder", wider: "Decoder") -> WeightClass:
    module_name = name.rpartition(".")[0]
    module = model.get_submodule(module_name)
    if model.shape.tie_embeddings and name.startswith("norm."):
        return OUTPUT  # the head is the embedding, so the norm before it takes the head's factors
    size, wider_size = model.get_parameter(name).shape, wider.get_parameter(name).shape  # [..., fan-out, fan-in]
    if len(size) < 2 or isinstance(module, nn.Embedding) or size[-1] == wider_size[-1]:
        return INPUT
    if size[-2] != wider_size[-2]:
        return HIDDEN
    return OUTPUT if module_name == "output" or isinstance(module, Router) else BOTTLENECK


def _size(value: InitialValue) -> float:
    """The std or the magnitude of an initial value. It is 0 for those that muP leaves alone: zero, and a tensor."""
    if isinstance(value, Normal):
        return value.std
    return abs(value) if isinstance(value, int | float) else 0.0


def _check_final_norm(model: "Decoder") -> None:
    if not any(_size(model.initial_value(name)) for name, _ in model.named_weights() if name.startswith("norm.")):
        raise UserError(
            "With tied embeddings, model.base_dim scales the logits through the final norm's weight, which must start "
            f"at a number other than 0. {type(model).__name__} has no such weight. Turn model.tie_embeddings off."
        )


def size_notices(shape: Shape, flavor: Mapping[str, Any], model: ModelConfig) -> Iterator[str]:
    """Warnings about sizes that cannot be in proportion to those of a model of width base_dim."""
    base_dim = model.base_dim
    if base_dim is None:
        return
    given = given_sizes(flavor, model)
    kept = [name for name in shape.width_fields() if name in flavor and getattr(model, name, None) is None]
    kept = [name for name in kept if name != "ffn_hidden_dim" or shape.uses_ffn_hidden_dim(given)]
    if kept and shape.dim != flavor["dim"]:
        yield (
            "muP needs these sizes to grow in proportion to model.dim, but they keep the flavor's values: "
            f"{', '.join(f'model.{name} = {getattr(shape, name)}' for name in kept)}. Set them at every width."
        )
    for name in ("n_heads", "n_kv_heads"):
        heads = getattr(shape, name)
        if heads * base_dim % shape.dim:
            yield (
                f"muP needs heads of one size, and their number in proportion to model.dim. But model.{name} = {heads} "
                f"corresponds to {heads * base_dim / shape.dim:.3g} at model.base_dim = {base_dim}."
            )
            break
    if derives_ffn(shape, flavor, model):
        base_ffn = derived_ffn_hidden_dim(base_dim)
        disproportion = (shape.ffn_hidden_dim / base_ffn) / (shape.dim / base_dim)
        if max(disproportion, 1 / disproportion) > _FFN_TOLERANCE:
            yield (
                f"muP needs the FFN to grow in proportion to model.dim, but rounding makes it {base_ffn} at width "
                f"{base_dim} and {shape.ffn_hidden_dim} at width {shape.dim}. Set model.ffn_hidden_dim at every width."
            )
