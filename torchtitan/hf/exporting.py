"""Writes a Hugging Face model folder from a checkpoint, holding one shard in memory at a time."""

import math
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from torchtitan.checkpoint.exchange import Alone
from torchtitan.checkpoint.manifest import BASE_FOLDER, TOKENIZER_FOLDER, Manifest
from torchtitan.checkpoint.state import SavedTensors
from torchtitan.distributed.host import HostGroup
from torchtitan.errors import JobError, UserError
from torchtitan.hf.base_model import BASE_FILES, settings_in
from torchtitan.hf.export_draft import drafting, publish
from torchtitan.hf.importing import INDEX_FILE, SINGLE_FILE, their_sizes
from torchtitan.models.decoder import OUTPUT_WEIGHT
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.portability import hugging_face_format
from torchtitan.models.registry import is_registered, saved_shape
from torchtitan.tokenizers.conversion import hugging_face_files, token_ids_by_role
from torchtitan.tokenizers.hugging_face import HuggingFaceTokenizer
from torchtitan.tokenizers.loading import find_tokenizer
from torchtitan.tokenizers.settings import GENERATION_FILE, MODEL_CONFIG_FILE
from torchtitan.utils.files import flush_to_disk
from torchtitan.utils.hub import json_bytes, read_files
from torchtitan.utils.log import logger

SHARD_BYTES = 4 * 10**9


def export_checkpoint(
    checkpoint: Path,
    out: Path,
    dtype_name: str | None = None,
    shard_bytes: int | None = None,
    host: HostGroup | None = None,
) -> list[str]:
    """Export a committed step folder, from its own files alone. It overwrites nothing, and leaves nothing if it fails.

    The ranks of `host` divide the shards among them. Returns the paths in `out` of the files that this rank wrote.
    """
    host = host or Alone()
    manifest = host.on_first(lambda: Manifest.read(checkpoint))
    family = manifest.run.architecture
    mapping = hugging_face_format(family, saved_shape(family, manifest.run.shape))
    if is_registered(family):
        logger.warning(f"{family} is exported as a {mapping.class_name}: its weights carry over, but not its code.")
    dtype_name = dtype_name or manifest.config["checkpoint"]["export_dtype"]
    dtype = getattr(torch, dtype_name)

    def write_share() -> list[str]:
        saved = SavedTensors(checkpoint)
        shards, index = _divide_weights(saved, mapping, dtype, shard_bytes or SHARD_BYTES)
        files = {} if host.rank else _descriptions(checkpoint, manifest, mapping, dtype_name) | {INDEX_FILE: index}
        for name, content in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)
        if files and manifest.run.tokenizer:
            _warn_of_other_tokens(draft, manifest.run.tokenizer["fingerprint"], mapping)
        own = list(shards)[host.rank :: host.size]
        for name in own:
            _write_shard(saved, shards[name], dtype, mapping, draft / name)
        for name in (*files, *own):
            flush_to_disk(draft / name)
        return [*files, *own]

    with ExitStack() as stack:
        draft = host.on_first(lambda: stack.enter_context(drafting(out)))
        written = host.on_all(write_share)
        host.on_first(lambda: publish(draft, last=MODEL_CONFIG_FILE))  # so that a folder that opens is whole
    return written[host.rank]


def _descriptions(
    checkpoint: Path, manifest: Manifest, mapping: HuggingFaceFormat, dtype_name: str
) -> dict[str, bytes]:
    """All files but the weights."""
    files = read_files(checkpoint / BASE_FOLDER, BASE_FILES)
    base = settings_in(files, MODEL_CONFIG_FILE)
    if base.get("model_type") == mapping.model_type:
        config = mapping.write_config(0, base)  # its context is the run's already
    else:
        ids = {"bos_token_id": None, "eos_token_id": None}
        if not manifest.run.tokenizer:
            files = {}
        elif files:
            stated = base | settings_in(files, GENERATION_FILE)  # a base of another family gives only its ids
            ids |= {key: stated[key] for key in stated if not base or key.endswith("_token_id")}
        elif tokenizer := find_tokenizer(str(checkpoint / TOKENIZER_FOLDER), "FOLDER"):
            files, ids = hugging_face_files(tokenizer), token_ids_by_role(tokenizer)
        config = mapping.write_config(manifest.config["training"]["seq_len"]) | ids
    # transformers 4 names the key torch_dtype, and 5 reads that too.
    config |= {key: dtype_name for key in ("dtype", "torch_dtype") if key in config or key == "torch_dtype"}
    return files | {MODEL_CONFIG_FILE: json_bytes(config)}


def _warn_of_other_tokens(folder: Path, fingerprint: str, mapping: HuggingFaceFormat) -> None:
    """For some model types, transformers overrules the tokenizer class that a folder names."""
    with suppress(UserError):  # a base's own files, which we need not be able to read
        read = find_tokenizer(str(folder), "FOLDER")
        if isinstance(read, HuggingFaceTokenizer) and read.is_rebuilt and read.fingerprint != fingerprint:
            logger.warning(
                f"Beside a {mapping.class_name}, AutoTokenizer reads the run's tokenizer as a {read.tokenizer_class}, "
                "which may split text differently. PreTrainedTokenizerFast.from_pretrained gives the run's tokens."
            )


def _divide_weights(
    saved: SavedTensors, mapping: HuggingFaceFormat, dtype: torch.dtype, shard_bytes: int
) -> tuple[dict[str, list[str]], bytes]:
    """The weights of each file, and the index that lists them."""
    names = list(mapping.names)
    if missing := [name for name in names if name not in saved.entries]:
        raise UserError(f"{saved.folder} has no {missing[0]}. Has the model's code changed since it was saved?")
    names = [name for name in names if their_sizes(mapping, name, saved.entries[name].size)]
    if mapping.shape.tie_embeddings:
        names.remove(OUTPUT_WEIGHT)
    sizes = {name: math.prod(saved.entries[name].size) * dtype.itemsize for name in names}
    shards = _shards(sizes, shard_bytes)
    numbered = {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    files = {SINGLE_FILE: shards[0]} if len(shards) == 1 else numbered
    weight_map = {
        theirs: file_name
        for file_name, shard in files.items()
        for name in shard
        for theirs in their_sizes(mapping, name, saved.entries[name].size)
    }
    return files, json_bytes({"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map})


def _shards(sizes: dict[str, int], limit: int) -> list[list[str]]:
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = limit
        shards[-1].append(name)
        room -= size
    return shards


def _write_shard(
    saved: SavedTensors, names: list[str], dtype: torch.dtype, mapping: HuggingFaceFormat, path: Path
) -> None:
    tensors = saved.read({name: torch.empty(saved.entries[name].size, dtype=dtype) for name in names})
    for name in names:
        if not _is_finite(tensors[name]):
            if _is_finite(saved.read({name: saved.empty_like(name)})[name]):
                raise UserError(f"{name} has values too large for {dtype}. Export in bfloat16 or float32.")
            raise JobError(f"{name} in {saved.folder} is not finite, so it is not exported. Use an earlier step.")
    renamed = {
        theirs: tensor.contiguous()
        for name in names
        for theirs, tensor in mapping.export_weight(name, tensors.pop(name)).items()
    }
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(renamed, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(usual_mode)  # safetensors makes a file that only its owner can read, whatever the umask


def _is_finite(tensor: torch.Tensor) -> bool:
    return all(bound.isfinite() for bound in tensor.aminmax())  # NaN spreads to both, and no copy is made
