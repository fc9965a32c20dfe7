"""Finds a model's family and sizes from a config, a checkpoint or a Hugging Face folder. Imports no torch."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchtitan.config.schema import ModelConfig
from torchtitan.errors import UserError, did_you_mean, refuse
from torchtitan.models.families import Family, deepseek_v3, llama, mistral, mixtral, qwen2, qwen3, qwen3_moe
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.shape import Shape, complete_shape
from torchtitan.utils.files import read_json_object
from torchtitan.utils.hub import local_folder
from torchtitan.utils.log import logger
from torchtitan.utils.plugins import Registry

if TYPE_CHECKING:
    from torchtitan.models.decoder import Decoder

# Checkpoints record these names, so they must not change.
BUILT_IN = {
    "llama3": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "mixtral": mixtral.FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
}
FAMILIES = Registry("model", BUILT_IN)


def register_model(name: str, build: Callable[[Shape], "Decoder"], flavors: Mapping[str, Mapping[str, Any]]) -> None:
    """Adds a family. `build` is its Decoder subclass, and each flavor gives dim, n_layers, n_heads and other sizes."""
    family = Family(build, flavors, getattr(build, "shape_type", Shape), getattr(build, "hugging_face", None))
    # A plugin may be older than the built-in family of the same name, and its checkpoints record that name.
    # Only llama3 has always been built in.
    FAMILIES.register(name, family, may_replace_built_in=name != "llama3")
    if name in BUILT_IN:
        logger.warning(f"The registered model {name} takes the place of the built-in one.")


def model_classes() -> dict[str, tuple[Any, Mapping[str, Mapping[str, Any]]]]:
    """The `build` and the `flavors` that each family was registered with, by its name. This imports torch."""
    classes = {}
    for name, family in FAMILIES.items():
        build = family.model_class
        classes[name] = pkgutil.resolve_name(build) if isinstance(build, str) else build, family.flavors
    return classes


def is_registered(name: str) -> bool:
    """Whether the family comes from a plugin."""
    return name in FAMILIES and not FAMILIES.is_built_in(name)


def is_variant_of(name: str, other: str) -> bool:
    """Whether the family is the `other` one, or a plugin whose class is a subclass of the other's."""
    if name == other or not is_registered(name) or other not in FAMILIES:
        return name == other
    classes = model_classes()
    (variant, _), (base, _) = classes[name], classes[other]
    return base in getattr(variant, "__mro__", ())


def architecture(name: str) -> Family:
    return FAMILIES.lookup(name, "model.name")


def resolve_family(model: ModelConfig) -> tuple[str, Mapping[str, Any]]:
    """Returns the family's name and the flavor's sizes. With the flavor `auto`, both come from config.json."""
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
    if reason := architecture(model.name).refused_flavors.get(model.flavor):
        raise UserError(f"{model.name} has no flavor {model.flavor}. {reason}")
    if model.flavor not in flavors:
        hint = did_you_mean(model.flavor, flavors)
        raise UserError(f"model.flavor takes {', '.join(flavors)} or auto, not {model.flavor!r}.{hint}")
    return model.name, flavors[model.flavor]


def resolve_shape(model: ModelConfig, tokenizer_size: int | None) -> Shape:
    name, sizes = resolve_family(model)
    return complete_shape(sizes, model, tokenizer_size, architecture(name).shape_type)


def saved_shape(name: str, sizes: Mapping[str, Any]) -> Shape:
    """Builds the shape that a checkpoint's manifest records. Sizes that an older manifest lacks get their defaults."""
    if name not in FAMILIES:
        raise UserError(f"The model {name} is not built in. Name the module that registers it with --custom_import.")
    return FAMILIES[name].shape_type(**sizes)


def formats() -> dict[str, type[HuggingFaceFormat]]:
    """The Hugging Face format of each family that has one, with the built-in families first."""
    return {name: family.hugging_face for name, family in FAMILIES.items() if family.hugging_face}


def read_folder(folder: Path, preferred: str = "") -> tuple[str, dict[str, Any]]:
    """Returns the family and the sizes that a Hugging Face folder's config.json describes.

    Several families may share a model_type. The `preferred` one is then chosen if it is among them.
    """
    path = folder / "config.json"
    config = read_json_object(path)
    known = formats()
    for name in (preferred, *known):
        if name in known and known[name].model_type == config.get("model_type"):
            return name, known[name].read_sizes(config, path)
    described = f"model_type {config.get('model_type')!r} {config.get('architectures') or ''}".strip()
    supported = ", ".join(dict.fromkeys(format_type.model_type for format_type in known.values()))
    raise UserError(f"{path} describes {described}; only {supported} can be loaded.")


def context_of(config: Mapping[str, Any]) -> int:
    """The context length that a config.json states, or else the default of its model_type."""
    matching = (format_type for format_type in formats().values() if format_type.model_type == config.get("model_type"))
    return next(matching, HuggingFaceFormat).context_of(config)


def hugging_face_format(name: str, shape: Shape) -> HuggingFaceFormat:
    """Returns the format to export a model with, or raises an error that says why it cannot be exported."""
    refuse(f"{name} cannot be exported: {problem}" for problem in export_problems(name, shape))
    format_type = architecture(name).hugging_face
    assert format_type is not None
    return format_type(shape)


def export_problems(name: str, shape: Shape) -> Iterator[str]:
    yield from mapping_problems(name, shape)
    if format_type := architecture(name).hugging_face:
        yield from format_type(shape).problems()


def mapping_problems(name: str, shape: Shape, may_be_missing: Callable[[str], bool] | None = None) -> Iterator[str]:
    """Reports a model whose weights differ from those that its Hugging Face format maps.

    An import passes `may_be_missing`, for the weights that it can initialize. An export can merge weights instead.
    Only a plugin's model can differ, so only then is the model built and torch imported.
    """
    family = architecture(name)
    if family.hugging_face is None:
        yield "Its class has no Hugging Face format. Set its `hugging_face` to a subclass of HuggingFaceFormat."
        return
    if not is_registered(name):
        return
    sizes = _checkpoint_sizes(family, shape)
    mapping = family.hugging_face(shape)
    mapped = list(mapping.names)
    if may_be_missing is None:
        mapped += [merged for weight in mapping.names for merged in mapping.merged_weights(weight)]
    else:
        mapped += filter(may_be_missing, sizes)
    # A model that inherits a built-in format must also keep the sizes of that family's weights.
    built_in = next((other for other in BUILT_IN.values() if other.hugging_face is family.hugging_face), None)
    expected = _checkpoint_sizes(built_in, shape) if built_in else sizes
    tied = {"output.weight"} if shape.tie_embeddings else set()
    differences = [
        *(f"has {weight}" for weight in sizes if weight not in mapped),
        *(f"lacks {weight}" for weight in mapped if weight not in sizes and weight not in tied),
        *(f"has a {weight} of another size" for weight, size in sizes.items() if expected.get(weight, size) != size),
    ]
    if differences:
        can_initialize = may_be_missing is not None and differences[0].startswith("has ")
        yield (
            f"Unlike {family.hugging_face.class_name}, it {differences[0]}. Override its class's `hugging_face` with "
            f"a subclass of {family.hugging_face.__name__} whose block_names and top_level_names map its weights."
            + (" If the folder lacks a weight, name it in checkpoint.initialize_missing." if can_initialize else "")
        )


def _checkpoint_sizes(family: Family, shape: Shape) -> dict[str, tuple[int, ...]]:
    import torch

    with torch.device("meta"):
        return dict(family.build(shape).saved_sizes())
