"""The families that `model.name` can name. Imports no torch, so that a configuration is checked without it."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchtitan.config.schema import ModelConfig
from torchtitan.errors import UserError, did_you_mean
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.llama import family as llama
from torchtitan.models.mistral import family as mistral
from torchtitan.models.mixtral import family as mixtral
from torchtitan.models.qwen2 import family as qwen2
from torchtitan.models.qwen3 import family as qwen3
from torchtitan.models.qwen3_moe import family as qwen3_moe
from torchtitan.models.shape import Shape, complete_shape
from torchtitan.utils.files import read_json_object
from torchtitan.utils.hub import local_folder
from torchtitan.utils.log import logger

if TYPE_CHECKING:
    from torchtitan.models.decoder import Decoder


@dataclass(frozen=True)
class Architecture:
    """A model family."""

    build: Callable[[Shape], "Decoder"]
    flavors: Mapping[str, Mapping[str, Any]]
    shape_type: type[Shape] = Shape
    hugging_face: type[HuggingFaceFormat] | None = None


def _on_first_use(model_class: str) -> Callable[[Shape], "Decoder"]:
    return lambda shape: pkgutil.resolve_name(f"torchtitan.models.{model_class}")(shape)


BUILT_IN = {
    "llama3": Architecture(_on_first_use("llama.model:Llama"), llama.FLAVORS, Shape, llama.LlamaFormat),
    "mistral": Architecture(
        _on_first_use("mistral.model:Mistral"), mistral.FLAVORS, mistral.MistralShape, mistral.MistralFormat
    ),
    "qwen2": Architecture(_on_first_use("qwen2.model:Qwen2"), qwen2.FLAVORS, qwen2.QwenShape, qwen2.Qwen2Format),
    "qwen3": Architecture(_on_first_use("qwen3.model:Qwen3"), qwen3.FLAVORS, qwen2.QwenShape, qwen3.Qwen3Format),
    "qwen3_moe": Architecture(
        _on_first_use("qwen3_moe.model:Qwen3Moe"), qwen3_moe.FLAVORS, qwen3_moe.Qwen3MoeShape, qwen3_moe.Qwen3MoeFormat
    ),
    "mixtral": Architecture(
        _on_first_use("mixtral.model:Mixtral"), mixtral.FLAVORS, mixtral.MixtralShape, mixtral.MixtralFormat
    ),
}
_REGISTERED: dict[str, Architecture] = {}


def register_model(name: str, build: Callable[[Shape], "Decoder"], flavors: Mapping[str, Mapping[str, Any]]) -> None:
    """Adds a family. `build` is its Decoder subclass; a flavor gives dim, n_layers, n_heads and any other size."""
    if name in _REGISTERED or name == "llama3":
        raise UserError(f"There is a model named {name} already.")
    if name in BUILT_IN:  # a user's own came first, and their checkpoints carry its name
        logger.warning(f"The registered model {name} takes the place of the built-in one.")
    shape_type, hugging_face = getattr(build, "shape_type", Shape), getattr(build, "hugging_face", None)
    _REGISTERED[name] = Architecture(build, flavors, shape_type, hugging_face)


def is_registered(name: str) -> bool:
    """Whether the family is a user's own."""
    return name in _REGISTERED


def architecture(name: str) -> Architecture:
    known = BUILT_IN | _REGISTERED
    if name not in known:
        raise UserError(f"model.name takes {', '.join(known)}, not {name!r}.{did_you_mean(name, known)}")
    return known[name]


def formats() -> dict[str, type[HuggingFaceFormat]]:
    """By family, the built-in ones first."""
    return {name: family.hugging_face for name, family in (BUILT_IN | _REGISTERED).items() if family.hugging_face}


def read_folder(folder: Path, preferred: str = "") -> tuple[str, dict[str, Any]]:
    """The family and the sizes that a folder's config.json describes. Several families may share its model_type."""
    path, known = folder / "config.json", formats()
    config = read_json_object(path)
    for name in (preferred, *known):
        if name in known and known[name].model_type == config.get("model_type"):
            return name, known[name].read_sizes(config, path)
    described = f"model_type {config.get('model_type')!r} {config.get('architectures') or ''}".strip()
    types = ", ".join(dict.fromkeys(each.model_type for each in known.values()))
    raise UserError(f"{path} describes {described}; only {types} can be loaded.")


def context_of(config: Mapping[str, Any]) -> int:
    """The longest sequence that a config.json allows."""
    matching = (each for each in formats().values() if each.model_type == config.get("model_type"))
    return next(matching, HuggingFaceFormat).context_of(config)


def resolve_family(model: ModelConfig) -> tuple[str, Mapping[str, Any]]:
    """The family's name and the flavor's sizes. With the flavor auto, both come from config.json."""
    flavors = architecture(model.name).flavors
    if model.flavor == "auto" and model.hf_assets_path:
        folder = local_folder(model.hf_assets_path, "model.hf_assets_path", ["config.json"])
        name, sizes = read_folder(folder, model.name)
        if is_registered(model.name):
            return model.name, sizes
        if name != model.name and "name" in model.model_fields_set:
            raise UserError(
                f"model.name is {model.name}, but {folder / 'config.json'} describes {name}. "
                f"Set model.name to {name}, or leave it out."
            )
        return name, sizes
    if model.flavor not in flavors:
        hint = did_you_mean(model.flavor, flavors)
        raise UserError(f"model.flavor takes {', '.join(flavors)} or auto, not {model.flavor!r}.{hint}")
    return model.name, flavors[model.flavor]


def resolve_shape(model: ModelConfig, tokenizer_size: int | None) -> Shape:
    name, sizes = resolve_family(model)
    return complete_shape(sizes, model, tokenizer_size, architecture(name).shape_type)


def saved_shape(name: str, sizes: Mapping[str, Any]) -> Shape:
    """The shape in a checkpoint's manifest. A size that it lacks has its default."""
    if name not in BUILT_IN | _REGISTERED:
        raise UserError(f"The model {name} is not built in. Name the module that registers it with --custom_import.")
    return architecture(name).shape_type(**sizes)
