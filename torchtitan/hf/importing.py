"""Loads weights from a Hugging Face folder. Each rank reads only its own shards."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from torchtitan.checkpoint.state import ModelState, size_problems
from torchtitan.config.schema import Config
from torchtitan.distributed.shards import local_ranges, local_shard
from torchtitan.errors import UserError
from torchtitan.hf.base_model import BASE_FILES
from torchtitan.models.decoder import EMBEDDING_WEIGHT, OUTPUT_WEIGHT
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.portability import mapping_problems
from torchtitan.models.registry import architecture, read_folder
from torchtitan.models.shape import ADJUSTABLE, Shape
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.tokenizers.hugging_face import HuggingFaceTokenizer
from torchtitan.tokenizers.loading import find_tokenizer
from torchtitan.utils.files import read_json_object, refuse_lfs_pointer
from torchtitan.utils.hub import local_folder
from torchtitan.utils.log import logger

INDEX_FILE, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
HUB_FILES = ["*.json", "model*.safetensors", *BASE_FILES]
_COMPARED_ROWS = 4096


def hf_refusals(folder: Path, config: Config, shape: Shape, tokenizer: Tokenizer | None) -> Iterator[str]:
    """What the weights' sizes would not show: head counts, RoPE, and what the tokens mean."""
    family = architecture(config.model.name)
    yield from (
        f"{config.model.name} cannot load {folder}: {why}" for why in mapping_problems(config.model.name, shape)
    )
    if family.hugging_face is None:
        return
    described_in = folder
    if not (folder / "config.json").exists():  # as in upstream's exports
        if not config.model.hf_assets_path:
            yield f"{folder} has no config.json. Point model.hf_assets_path at a folder with this model's."
            return
        described_in = local_folder(config.model.hf_assets_path, "model.hf_assets_path", ["config.json"])
    described, sizes = read_folder(described_in, config.model.name)
    if described != config.model.name:
        yield f'{folder} holds a {described}, and model.name is {config.model.name}. Use model.flavor = "auto".'
        return
    for name, theirs in family.shape_type(**sizes).defining_values().items():
        ours = getattr(shape, name)
        change = f"model.{name} is {ours}, but {theirs} in {described_in / 'config.json'}"
        can_differ = name in ADJUSTABLE or (name == "tie_embeddings" and theirs)
        key = "sliding_window" if name == "full_attention_layers" else name
        if ours != theirs and can_differ and getattr(config.model, key) is not None:
            logger.warning(f"{change}; yours is used.")
        elif ours != theirs:
            yield f'{change}. Use model.flavor = "auto", with model.hf_assets_path at that folder.'
    if shape.tie_embeddings and has_own_head(folder, family.hugging_face):
        yield (
            f"{folder} has an lm_head.weight that differs from its embedding, but the model ties the two. "
            "Add --model.no-tie_embeddings to load both, as transformers does."
        )
    if isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.unknown_class:
        yield (
            f"{tokenizer.name} names the class {tokenizer.unknown_class}, under which transformers may give other "
            f"tokens than its tokenizer.json. To take that file as it is, set model.tokenizer_path to {tokenizer.path}."
        )
    if tokenizer and not config.checkpoint.allow_tokenizer_change:
        try:
            own = find_tokenizer(str(folder), "checkpoint.initial_load_path")
        except UserError:
            own = None  # one that we cannot read is why the user named another
        if own and not own.agrees_with(tokenizer):
            yield (
                f"{folder} has another tokenizer than this run ({tokenizer.name}). Point model.hf_assets_path "
                "at it, or add --checkpoint.allow_tokenizer_change."
            )


def has_own_head(folder: Path, hugging_face: type[HuggingFaceFormat]) -> bool:
    """Whether the folder stores an output weight that is not a copy of the embedding."""
    with ExitStack() as files:
        stored = _open_tensors(folder, files)
        head, embedding = (stored.get(hugging_face.top_level_names[name]) for name in (OUTPUT_WEIGHT, EMBEDDING_WEIGHT))
        if head is None or embedding is None:
            return False
        rows = head.get_shape()[0]
        spans = (slice(start, min(rows, start + _COMPARED_ROWS)) for start in range(0, rows, _COMPARED_ROWS))
        return head.get_shape() != embedding.get_shape() or not all(head[at].equal(embedding[at]) for at in spans)


@torch.no_grad()
def load_hf_weights(folder: Path, model: ModelState, sizes: Mapping[str, torch.Size]) -> None:
    assert model.hugging_face is not None
    mapping = model.hugging_face(model.shape)
    embedding, head = mapping.names[EMBEDDING_WEIGHT], mapping.names[OUTPUT_WEIGHT]
    with ExitStack() as files:
        stored = mapping.as_exported(_open_tensors(folder, files))
        if model.shape.tie_embeddings:
            if head in stored:  # some writers store a tied weight under both names, or the head's
                stored.setdefault(embedding, stored.pop(head))
        elif embedding in stored and _says_tied(folder):
            stored.setdefault(head, stored[embedding])
        found = {name: torch.Size(tensor.get_shape()) for name, tensor in stored.items() if "rotary_emb" not in name}
        wanted = {theirs: size for name in sizes for theirs, size in their_sizes(mapping, name, sizes[name]).items()}
        if problem := next(size_problems(found, wanted), None):
            raise UserError(f"{folder} does not fit the configured model: {problem}.")
        for name, tensor in model.tensors():
            if local_shard(tensor).numel():
                local_shard(tensor).copy_(mapping.import_shard(name, local_ranges(tensor), stored))
    logger.info(f"Loaded the weights of {folder}")


def their_sizes(mapping: HuggingFaceFormat, name: str, size: torch.Size) -> dict[str, torch.Size]:
    """The tensors that transformers stores for one of our weights."""
    exported = mapping.export_weight(name, torch.empty(size, device="meta"))
    return {theirs: tensor.shape for theirs, tensor in exported.items()}


def _says_tied(folder: Path) -> bool:
    path = folder / "config.json"
    return path.exists() and bool(read_json_object(path).get("tie_word_embeddings"))


def _open_tensors(folder: Path, files: ExitStack) -> dict[str, Any]:
    if (folder / SINGLE_FILE).exists():
        names = [SINGLE_FILE]
    elif (folder / INDEX_FILE).exists():
        listed = read_json_object(folder / INDEX_FILE).get("weight_map")
        if not isinstance(listed, dict):
            raise UserError(f"{folder / INDEX_FILE} has no weight_map.")
        names = sorted({Path(str(name)).name for name in listed.values()})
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
