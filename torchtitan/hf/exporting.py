"""Writes a checkpoint as a Hugging Face model folder, holding one safetensors shard in memory at a time.

The output folder may already exist: with checkpoint.last_save_in_hf, it is the step folder itself. So the files are
written to a hidden staging folder inside it, and then committed one by one, with config.json last. A journal in the
staging folder lets the next export roll back one that was killed during the commit.
"""

import fcntl
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from torchtitan.checkpoint.manifest import BASE_FOLDER, TOKENIZER_FOLDER, Manifest
from torchtitan.checkpoint.state import CheckpointReader, EmaReader, size_problems
from torchtitan.checkpoint.storage import open_checkpoint
from torchtitan.distributed.host import HostGroup
from torchtitan.errors import JobError, UserError
from torchtitan.hf.averaging import distinct_checkpoints
from torchtitan.hf.base_model import BASE_FILES, parse_json_file
from torchtitan.hf.importing import INDEX_FILE, SINGLE_FILE, hf_tensor_sizes
from torchtitan.models.decoder import OUTPUT_WEIGHT
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.registry import hugging_face_format, is_registered, saved_shape
from torchtitan.tokenizers.loading import find_tokenizer
from torchtitan.tokenizers.settings import GENERATION_FILE, MODEL_CONFIG_FILE
from torchtitan.utils.files import commit, flush_to_disk, write_atomically
from torchtitan.utils.hub import json_bytes, read_files
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Location

SHARD_BYTES = 4 * 10**9
_STAGING_PREFIX = ".export-"
_JOURNAL_FILE = ".moving.json"  # exists during the commit, and lists the names that it moves


def export_checkpoint(
    checkpoint: Location,
    out: Path,
    dtype_name: str | None = None,
    shard_bytes: int | None = None,
    host: HostGroup | None = None,
    *,
    ema: bool = False,
    average_with: Sequence[Location] = (),
) -> list[str]:
    """Exports a committed step folder, using only its own files. Overwrites nothing, and leaves nothing if it fails.

    With `ema`, it exports the EMA instead of the weights. With `average_with`, it exports the mean of all checkpoints.
    The ranks of `host` divide the shards among them. Returns the files that this rank wrote, relative to `out`.
    """
    host = host or HostGroup.single_process()
    manifest = host.on_rank_zero(lambda: Manifest.read(checkpoint))
    family = manifest.run.architecture
    mapping = hugging_face_format(family, saved_shape(family, manifest.run.shape))
    if is_registered(family):
        logger.warning(f"{family} is exported as a {mapping.class_name}: its weights carry over, but not its code.")
    dtype_name = dtype_name or manifest.config["checkpoint"]["export_dtype"]
    dtype = getattr(torch, dtype_name)
    reader_type = EmaReader if ema else CheckpointReader
    others = distinct_checkpoints([checkpoint, *average_with])[1:] if average_with else []

    def write_own_files() -> list[str]:
        saved = reader_type(checkpoint)
        shards, index = _plan_shards(saved, mapping, dtype, shard_bytes or SHARD_BYTES)
        for other in others:
            _check_same_sizes(reader_type(other), saved, mapping)
        written: list[str] = []
        if host.rank == 0:
            files = _config_and_tokenizer_files(checkpoint, manifest, mapping, dtype_name)
            files[INDEX_FILE] = json_bytes(index)
            for name, content in files.items():
                (staging / name).parent.mkdir(exist_ok=True)
                (staging / name).write_bytes(content)
            written += files
            if manifest.tokenizer_fingerprint:
                _warn_if_tokens_differ(staging, manifest.tokenizer_fingerprint, mapping)
        for name in list(shards)[host.rank :: host.size]:
            dtypes = {weight: _export_dtype(mapping, weight, dtype) for weight in shards[name]}
            tensors = _read_mean(saved, others, mapping, dtypes) if others else _read(saved, mapping, dtypes)
            _write_shard(tensors, mapping, staging / name)
            written.append(name)
        for name in written:
            flush_to_disk(staging / name)  # the commit runs on rank 0, which cannot sync another host's writes
        return written

    with ExitStack() as stack:
        staging = host.on_rank_zero(lambda: stack.enter_context(staging_folder(out)))
        written_by_rank = host.on_all_ranks(write_own_files)
        host.on_rank_zero(lambda: commit_export(staging))
    return written_by_rank[host.rank]


# The config and the tokenizer


def _config_and_tokenizer_files(
    checkpoint: Location, manifest: Manifest, mapping: HuggingFaceFormat, dtype_name: str
) -> dict[str, bytes]:
    files = read_files(open_checkpoint(checkpoint).local_path(BASE_FOLDER), BASE_FILES)
    base_config = parse_json_file(files, MODEL_CONFIG_FILE)
    if base_config.get("model_type") == mapping.model_type:
        config = mapping.write_config(0, base_config)  # the checkpoint's copy already has the run's context length
    else:
        token_ids = {"bos_token_id": None, "eos_token_id": None}
        if not manifest.run.tokenizer:
            files = {}
        elif files:
            settings = base_config | parse_json_file(files, GENERATION_FILE)
            if base_config:  # a base model of another family supplies only its token ids
                settings = {key: value for key, value in settings.items() if key.endswith("_token_id")}
            token_ids |= settings
        elif tokenizer := find_tokenizer(str(open_checkpoint(checkpoint).local_path(TOKENIZER_FOLDER)), "FOLDER"):
            files = tokenizer.hugging_face_files()
            token_ids = tokenizer.config_token_ids()
        config = mapping.write_config(manifest.config["training"]["seq_len"]) | token_ids
    config["torch_dtype"] = dtype_name  # transformers 4 needs this key, and transformers 5 reads it too
    if "dtype" in config:
        config["dtype"] = dtype_name
    return files | {MODEL_CONFIG_FILE: json_bytes(config)}


def _warn_if_tokens_differ(folder: Path, run_fingerprint: str, mapping: HuggingFaceFormat) -> None:
    """For some model types, transformers overrides the tokenizer class that a folder names."""
    with suppress(UserError):  # the files may be the base model's, which we need not be able to read
        exported = find_tokenizer(str(folder), "FOLDER")
        if exported and exported.rebuilt_by_class and exported.fingerprint != run_fingerprint:
            logger.warning(
                f"For a {mapping.class_name}, AutoTokenizer loads the run's tokenizer as a "
                f"{exported.rebuilt_by_class}, which may split text differently. To get the run's tokens, use "
                "PreTrainedTokenizerFast.from_pretrained."
            )


# The weights


def _saved_sizes(saved: CheckpointReader, mapping: HuggingFaceFormat) -> dict[str, torch.Size]:
    """The size of every weight that the export reads."""
    needed = [each for name in mapping.names for each in (name, *mapping.merged_weights(name))]
    if missing := [name for name in needed if name not in saved.entries]:
        raise UserError(f"{saved.folder} has no {missing[0]}. Has the model's code changed since it was saved?")
    return {name: saved.entries[name].size for name in needed}


def _check_same_sizes(other: CheckpointReader, saved: CheckpointReader, mapping: HuggingFaceFormat) -> None:
    if problem := next(size_problems(_saved_sizes(other, mapping), _saved_sizes(saved, mapping)), None):
        raise UserError(f"{other.folder} cannot be averaged with {saved.folder}: {problem}.")


def _plan_shards(
    saved: CheckpointReader, mapping: HuggingFaceFormat, dtype: torch.dtype, shard_bytes: int
) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Returns the names of our weights for each safetensors file, and the content of the index file."""
    saved_sizes = _saved_sizes(saved, mapping)
    hf_names = {name: list(hf_tensor_sizes(mapping, name, saved_sizes[name])) for name in mapping.names}
    if mapping.shape.tie_embeddings:
        del hf_names[OUTPUT_WEIGHT]
    sizes = {
        name: math.prod(saved_sizes[name]) * _export_dtype(mapping, name, dtype).itemsize
        for name in hf_names
        if hf_names[name]
    }

    shards: list[list[str]] = []
    free_bytes = 0
    for name, size in sizes.items():
        if size > free_bytes:
            shards.append([])
            free_bytes = shard_bytes
        shards[-1].append(name)
        free_bytes -= size

    if len(shards) == 1:
        files = {SINGLE_FILE: shards[0]}
    else:
        files = {f"model-{number:05}-of-{len(shards):05}.safetensors": names for number, names in enumerate(shards, 1)}
    weight_map = {hf_name: file for file, names in files.items() for name in names for hf_name in hf_names[name]}
    return files, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}


def _read(saved: CheckpointReader, mapping: HuggingFaceFormat, dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
    """Reads the weights that `dtypes` names, directly into those dtypes if it can."""
    unmerged = [name for name in dtypes if not mapping.merged_weights(name)]
    tensors = saved.read({name: torch.empty(saved.entries[name].size, dtype=dtypes[name]) for name in unmerged})
    for name, dtype in dtypes.items():
        if name not in tensors or not _is_finite(tensors[name]):  # reading it in float32 shows what is wrong
            tensors[name] = _cast(name, _read_merged(saved, mapping, name), dtype)
    return tensors


def _read_mean(
    saved: CheckpointReader, others: Sequence[Location], mapping: HuggingFaceFormat, dtypes: dict[str, torch.dtype]
) -> dict[str, Tensor]:
    """The mean of what each checkpoint would export. So LoRA's adapters are merged first, as merging is not linear."""
    sums = {name: _read_merged(saved, mapping, name) for name in dtypes}
    for folder in others:
        other = type(saved)(folder)  # opened again for each shard, because a large model's metadata takes gigabytes
        for name in dtypes:
            sums[name] += _read_merged(other, mapping, name)
    return {name: _cast(name, sums.pop(name).div_(1 + len(others)), dtype) for name, dtype in dtypes.items()}


def _write_shard(tensors: dict[str, Tensor], mapping: HuggingFaceFormat, path: Path) -> None:
    """Empties `tensors`, so that each is freed once it is converted."""
    hf_tensors = {
        hf_name: tensor.contiguous()
        for name in list(tensors)
        for hf_name, tensor in mapping.export_weight(name, tensors.pop(name)).items()
    }
    # safetensors creates a file that only its owner can read, so note the mode that the umask gives.
    path.touch()
    default_mode = path.stat().st_mode
    try:
        save_file(hf_tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(default_mode)


def _export_dtype(mapping: HuggingFaceFormat, name: str, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if name.endswith(mapping.float32_names) else dtype


def _read_merged(saved: CheckpointReader, mapping: HuggingFaceFormat, name: str) -> Tensor:
    """Reads a weight in float32, and merges into it the weights that the format names, such as LoRA's adapters."""
    names = (name, *mapping.merged_weights(name))
    tensors = saved.read({each: torch.empty(saved.entries[each].size, dtype=torch.float32) for each in names})
    weight = mapping.merge(name, *tensors.values()) if len(names) > 1 else tensors[name]
    if not _is_finite(weight):
        raise JobError(f"{name} in {saved.folder} is not finite, so it is not exported. Use an earlier step.")
    return weight


def _cast(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    cast = weight.to(dtype)
    if not _is_finite(cast):
        raise UserError(f"{name} has values too large for {dtype}. Export in bfloat16 or float32.")
    return cast


def _is_finite(tensor: Tensor) -> bool:
    return all(bound.isfinite() for bound in tensor.aminmax())  # aminmax propagates NaN, and allocates no mask


# Staging and committing


@contextmanager
def staging_folder(out: Path) -> Iterator[Path]:
    """Locks `out` and yields a hidden folder inside it. Files that are not committed are deleted on exit."""
    roll_back_killed_exports(out)
    with _locked(out):
        staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=out))
        try:
            yield staging
        finally:
            _roll_back(staging)


def commit_export(staging: Path) -> None:
    """Moves the staged files into the output folder. config.json goes last, so a folder that loads is complete."""
    out = staging.parent
    names = sorted((path.name for path in staging.iterdir()), key=lambda name: (name == MODEL_CONFIG_FILE, name))
    if existing := [name for name in names if os.path.lexists(out / name)]:
        raise UserError(f"{out} already contains {', '.join(existing)}, and nothing is overwritten.")
    write_atomically(staging / _JOURNAL_FILE, json.dumps(names).encode())
    commit({staging / name: out / name for name in names})
    (staging / _JOURNAL_FILE).unlink()


def roll_back_killed_exports(out: Path) -> None:
    """Removes the staging folders of exports that were killed, and any files that they had already committed."""
    with _locked(out):
        for staging in [path for path in out.glob(f"{_STAGING_PREFIX}*") if path.is_dir()]:
            _roll_back(staging)


def _roll_back(staging: Path) -> None:
    journal = staging / _JOURNAL_FILE
    if journal.exists():
        for name in reversed(json.loads(journal.read_bytes())):
            if not (staging / name).exists():
                with suppress(FileNotFoundError):
                    (staging.parent / name).rename(staging / name)
        journal.unlink()
    shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    """Locks the folder itself, because a lock file would be left behind in the exported model."""
    descriptor = os.open(out, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another export is writing to {out}.") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield
    finally:
        os.close(descriptor)
