"""Checks a Hugging Face folder against a run, and loads its weights. Each rank reads only its own shards."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from torchtitan.checkpoint.missing import MissingWeights
from torchtitan.checkpoint.state import ModelState, size_problems
from torchtitan.config.schema import Config, ModelConfig
from torchtitan.distributed.shards import local_ranges, local_shard
from torchtitan.errors import UserError
from torchtitan.hf.base_model import BASE_FILES
from torchtitan.models.decoder import EMBEDDING_WEIGHT, OUTPUT_WEIGHT
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.registry import architecture, mapping_problems, read_folder
from torchtitan.models.shape import Shape
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.tokenizers.loading import find_tokenizer
from torchtitan.tokenizers.settings import MODEL_CONFIG_FILE, json_if_present
from torchtitan.utils.files import read_json_object, refuse_lfs_pointer
from torchtitan.utils.hub import local_folder
from torchtitan.utils.log import logger

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
HUB_FILES = ["*.json", "model*.safetensors", *BASE_FILES]  # what to download of a model on the hub
_ROWS_PER_COMPARISON = 4096
# Fields of a shape that are derived from another config key. Setting that key counts as setting the field.
_FOLLOWS = {"full_attention_layers": "sliding_window", "rope_original_context": "rope_type"}


def hf_import_problems(folder: Path, config: Config, shape: Shape, tokenizer: Tokenizer | None) -> Iterator[str]:
    """Yields the mismatches that tensor shapes would not reveal, such as head counts, RoPE and the tokenizer."""
    model = config.model
    family = architecture(model.name)
    for problem in mapping_problems(model.name, shape, MissingWeights(config.checkpoint.initialize_missing).allows):
        yield f"{model.name} cannot load {folder}: {problem}"
    if family.hugging_face is None:
        return

    config_folder = folder
    if not (folder / MODEL_CONFIG_FILE).exists():  # upstream's exports hold only weights
        if not model.hf_assets_path:
            yield f"{folder} has no config.json. Point model.hf_assets_path at a folder with this model's config.json."
            return
        config_folder = local_folder(model.hf_assets_path, "model.hf_assets_path", [MODEL_CONFIG_FILE])
    hf_family, hf_sizes = read_folder(config_folder, model.name)
    if hf_family != model.name:
        yield f'{folder} holds a {hf_family}, and model.name is {model.name}. Use model.flavor = "auto".'
        return

    # A plugin may share the format of the folder's own family. The folder says nothing about the fields that it adds.
    own_family, _ = read_folder(config_folder)
    described = {*hf_sizes, *(field.name for field in fields(architecture(own_family).shape_type))}
    hf_values = family.shape_type(**hf_sizes).defining_values()
    hf_values = {name: value for name, value in hf_values.items() if name in described}
    yield from _size_mismatches(model, shape, hf_values, config_folder / MODEL_CONFIG_FILE)
    if shape.tie_embeddings and has_untied_head(folder, family.hugging_face):
        yield (
            f"{folder} has an lm_head.weight that differs from its embedding, but the model ties the two. "
            "Add --model.no-tie_embeddings to load both, as transformers does."
        )
    if tokenizer and (mismatch := tokenizer.transformers_mismatch()):
        yield mismatch
    if tokenizer and not config.checkpoint.allow_tokenizer_change and _has_other_tokenizer(folder, tokenizer):
        yield (
            f"{folder} has another tokenizer than this run ({tokenizer.name}). Point model.hf_assets_path "
            "at that folder, or add --checkpoint.allow_tokenizer_change."
        )


def _size_mismatches(model: ModelConfig, shape: Shape, hf_values: dict[str, Any], path: Path) -> Iterator[str]:
    """A value that the weights do not depend on may differ, with a warning, if the user set it explicitly."""
    values = shape.defining_values()
    for name, hf_value in hf_values.items():
        value = values[name]
        if value == hf_value:
            continue
        difference = f"model.{name} is {value}, but {hf_value} in {path}"
        may_differ = shape.change_of(name) == "adjustable" or (name == "tie_embeddings" and hf_value)
        key = _FOLLOWS.get(name, name)
        if may_differ and any(getattr(model, each, None) is not None for each in (name, key)):
            logger.warning(f"{difference}; yours is used.")
        else:
            yield f'{difference}. Use model.flavor = "auto", with model.hf_assets_path at that folder.'


def _has_other_tokenizer(folder: Path, tokenizer: Tokenizer) -> bool:
    try:
        in_folder = find_tokenizer(str(folder), "checkpoint.initial_load_path")
    except UserError:
        return False  # we cannot read it, which is why the user named another
    return in_folder is not None and not in_folder.has_same_vocabulary(tokenizer)


def has_untied_head(folder: Path, hugging_face: type[HuggingFaceFormat]) -> bool:
    """Whether the folder stores an output weight that is not a copy of the embedding."""
    with ExitStack() as files:
        stored = _open_tensors(folder, files)
        head = stored.get(hugging_face.top_level_names[OUTPUT_WEIGHT])  # [vocab_size, dim]
        embedding = stored.get(hugging_face.top_level_names[EMBEDDING_WEIGHT])
        if head is None or embedding is None:
            return False
        if head.get_shape() != embedding.get_shape():
            return True
        vocab_size = head.get_shape()[0]
        for start in range(0, vocab_size, _ROWS_PER_COMPARISON):
            rows = slice(start, min(vocab_size, start + _ROWS_PER_COMPARISON))
            if not head[rows].equal(embedding[rows]):
                return True
        return False


@torch.no_grad()
def load_hf_weights(folder: Path, model: ModelState, sizes: Mapping[str, torch.Size], missing: MissingWeights) -> None:
    """Loads this rank's shards in place. `sizes` has the shape of every weight of the whole model."""
    assert model.hugging_face is not None
    mapping = model.hugging_face(model.shape)
    embedding, head = mapping.names[EMBEDDING_WEIGHT], mapping.names[OUTPUT_WEIGHT]
    with ExitStack() as files:
        stored = mapping.as_exported(_open_tensors(folder, files))
        if model.shape.tie_embeddings:
            if head in stored:  # some writers store a tied weight under both names, or only under the head's
                stored.setdefault(embedding, stored.pop(head))
        elif embedding in stored and json_if_present(folder / MODEL_CONFIG_FILE).get("tie_word_embeddings"):
            stored.setdefault(head, stored[embedding])  # the run unties them, so both start from the one weight

        found = {name: torch.Size(tensor.get_shape()) for name, tensor in stored.items() if "rotary_emb" not in name}
        if ignored := [name for name in found if mapping.is_ignored(name)]:
            logger.info(
                f"Ignoring {len(ignored):,} tensors of {folder} that the model does not use, such as {ignored[0]}"
            )
            for name in ignored:
                del found[name]
        expected: dict[str, torch.Size] = {}
        lacking = []
        for name, size in sizes.items():
            hf_sizes = hf_tensor_sizes(mapping, name, size) if name in mapping.names else None
            is_lacking = hf_sizes is None or (bool(hf_sizes) and found.keys().isdisjoint(hf_sizes))
            if is_lacking:
                lacking.append(name)
            if not (is_lacking and missing.allows(name)):
                expected |= {name: size} if hf_sizes is None else hf_sizes
        if problem := next(size_problems(found, expected), None):
            hint = missing.hint(name for name in lacking if not missing.allows(name))
            raise UserError(f"{folder} does not fit the configured model: {problem}.{hint}")

        missing.initialize(model, lacking)
        for name, tensor in model.without(lacking).tensors():
            if local_shard(tensor).numel():
                local_shard(tensor).copy_(mapping.import_shard(name, local_ranges(tensor), stored))
    logger.info(f"Loaded the weights of {folder}")


def hf_tensor_sizes(mapping: HuggingFaceFormat, name: str, size: torch.Size) -> dict[str, torch.Size]:
    """The names and shapes of the tensors that transformers stores for one of our weights."""
    exported = mapping.export_weight(name, torch.empty(size, device="meta"))
    return {hf_name: tensor.shape for hf_name, tensor in exported.items()}


def _open_tensors(folder: Path, files: ExitStack) -> dict[str, Any]:
    """Returns a lazy safetensors slice for each tensor. They can be read until `files` is closed."""
    if (folder / SINGLE_FILE).exists():
        names = [SINGLE_FILE]
    elif (folder / INDEX_FILE).exists():
        weight_map = read_json_object(folder / INDEX_FILE).get("weight_map")
        if not isinstance(weight_map, dict):
            raise UserError(f"{folder / INDEX_FILE} has no weight_map.")
        names = sorted({Path(str(name)).name for name in weight_map.values()})
    else:
        hint = " Its .bin files are pickles; save it again with transformers." if any(folder.glob("*.bin")) else ""
        raise UserError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}.{hint}")
    stored: dict[str, Any] = {}
    for name in names:
        try:
            refuse_lfs_pointer(folder / name)
            file = files.enter_context(safe_open(folder / name, "pt"))
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {folder / name}: {error}") from None
        stored |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    for key, tensor in stored.items():
        if tensor.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise UserError(f"{folder}: {key} is quantized ({tensor.get_dtype()}), which cannot be trained.")
    return stored
