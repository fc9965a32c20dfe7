"""Writes a Hugging Face model folder from a checkpoint, holding one shard in memory at a time."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from torchtitan.checkpoint.hf_import import INDEX_FILE, SINGLE_FILE
from torchtitan.checkpoint.manifest import TOKENIZER_FOLDER, Manifest
from torchtitan.checkpoint.state import SavedTensors
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.data.tokenizers.conversion import hugging_face_files
from torchtitan.data.tokenizers.loading import find_tokenizer
from torchtitan.models.decoder import OUTPUT_WEIGHT
from torchtitan.models.llama.hugging_face import is_rotated, their_config, their_name
from torchtitan.models.shape import Shape

SHARD_BYTES = 4 * 10**9


def export_checkpoint(
    checkpoint: Path, out: Path, dtype_name: str | None = None, shard_bytes: int = SHARD_BYTES
) -> list[str]:
    """Export a committed step folder, from its own files alone. Returns the names of the files added to `out`."""
    manifest = Manifest.read(checkpoint)
    tokenizer = find_tokenizer(str(checkpoint / TOKENIZER_FOLDER), "FOLDER") if manifest.run.tokenizer else None
    shape, seq_len = Shape(**manifest.run.shape), manifest.config["training"]["seq_len"]
    dtype_name = dtype_name or manifest.config["checkpoint"]["export_dtype"]
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as draft:
        export_model(checkpoint, Path(draft), shape, tokenizer, seq_len, dtype_name, shard_bytes)
        # The config goes last, so that a folder that opens is whole.
        paths = sorted(Path(draft).iterdir(), key=lambda path: path.name == "config.json")
        for path in paths:
            path.rename(out / path.name)
    return [path.name for path in paths]


def export_model(
    checkpoint: Path,
    out: Path,
    shape: Shape,
    tokenizer: Tokenizer | None,
    seq_len: int,
    dtype_name: str,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    saved, dtype = SavedTensors(checkpoint), getattr(torch, dtype_name)
    modules = tuple(f"{module}." for module in shape.module_names())
    names = [name for module in modules for name in sorted(saved.entries) if name.startswith(module)]
    if shape.tie_embeddings:
        names.remove(OUTPUT_WEIGHT)
    sizes = {name: math.prod(saved.entries[name].size) * dtype.itemsize for name in names}
    shards = _shards(sizes, shard_bytes)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_shard(saved, shard, dtype, shape.head_dim, out / file_name)
        weight_map |= {their_name(name): file_name for name in shard}
    _write_json(out / INDEX_FILE, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map})

    markers = {"bos_token_id": tokenizer and tokenizer.bos_id, "eos_token_id": tokenizer and tokenizer.eos_id}
    _write_json(out / "config.json", {**their_config(shape, seq_len), **markers, "torch_dtype": dtype_name})
    for name, content in hugging_face_files(tokenizer).items() if tokenizer else ():
        (out / name).write_bytes(content)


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


def _write_shard(saved: SavedTensors, names: list[str], dtype: torch.dtype, head_dim: int, path: Path) -> None:
    tensors = saved.read({name: torch.empty(saved.entries[name].size, dtype=dtype) for name in names})
    for name in filter(is_rotated, names):
        tensors[name] = tensors[name].unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    renamed = {their_name(name): tensor.contiguous() for name, tensor in tensors.items()}
    try:
        save_file(renamed, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
