"""The architectures that `model.name` can name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchtitan.config.schema import ModelConfig
from torchtitan.errors import UserError, did_you_mean
from torchtitan.models.llama.flavors import FLAVORS
from torchtitan.models.llama.hugging_face import read_sizes
from torchtitan.models.shape import Shape, complete_shape
from torchtitan.utils.hub import local_folder

if TYPE_CHECKING:
    from torchtitan.models.decoder import Decoder


@dataclass(frozen=True)
class Architecture:
    build: Callable[[Shape], "Decoder"]
    flavors: Mapping[str, Mapping[str, Any]]


def _build_llama(shape: Shape) -> "Decoder":
    from torchtitan.models.llama.model import Llama  # a configuration is checked without importing torch

    return Llama(shape)


_ARCHITECTURES = {"llama3": Architecture(_build_llama, FLAVORS)}


def register_model(name: str, build: Callable[[Shape], "Decoder"], flavors: Mapping[str, Mapping[str, Any]]) -> None:
    """A flavor gives dim, n_layers and n_heads, and any other field of a Shape."""
    if name in _ARCHITECTURES:
        raise UserError(f"There is a model named {name} already.")
    _ARCHITECTURES[name] = Architecture(build, flavors)


def architecture(name: str) -> Architecture:
    if name not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise UserError(f"model.name takes {known}, not {name!r}.{did_you_mean(name, _ARCHITECTURES)}")
    return _ARCHITECTURES[name]


def resolve_shape(model: ModelConfig, tokenizer_size: int | None) -> Shape:
    flavors = architecture(model.name).flavors
    if model.flavor == "auto" and model.hf_assets_path:
        folder = local_folder(model.hf_assets_path, "model.hf_assets_path", ["config.json"])
        return complete_shape(read_sizes(folder), model, tokenizer_size)
    if model.flavor not in flavors:
        hint = did_you_mean(model.flavor, flavors)
        raise UserError(f"model.flavor takes {', '.join(flavors)} or auto, not {model.flavor!r}.{hint}")
    return complete_shape(flavors[model.flavor], model, tokenizer_size)
