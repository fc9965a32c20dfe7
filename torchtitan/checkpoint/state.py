"""The state in a checkpoint as DCP sees it: only tensors, under names that do not depend on the layout."""

import copy
import gc
import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.futures import Future

from torchtitan._compat.checkpoint import with_shard_position
from torchtitan.checkpoint.manifest import explaining_read_errors
from torchtitan.checkpoint.storage import DCP_METADATA_FILE, CheckpointFiles, open_checkpoint
from torchtitan.distributed.shards import local_ranges, local_shard
from torchtitan.errors import JobError, UserError
from torchtitan.models.decoder import EMBEDDING_WEIGHT, OUTPUT_WEIGHT, Decoder
from torchtitan.utils.remote import Location

EMA_ENTRY = "ema"  # the average of the weight NAME is saved as ema.NAME


class ModelState:
    """The weights and persistent buffers of this rank's stage modules. A tied weight is saved under both names."""

    def __init__(self, parts: Sequence[Decoder]) -> None:
        self.parts = parts
        self.shape = parts[0].shape
        self.hugging_face = parts[0].hugging_face
        # Collected once, while FSDP exposes the sharded parameters. It swaps in unsharded ones during a step.
        self.weights = [pair for part in parts for pair in part.named_weights()]
        self._excluded: Collection[str] = ()

    def without(self, names: Collection[str]) -> "ModelState":
        """The same state, except for these weights and buffers."""
        state = copy.copy(self)
        state._excluded = set(names)
        return state

    def buffers(self) -> dict[str, Tensor]:
        """Looked up on every call, because a module may replace a buffer by assigning to it."""
        return {name: buffer for part in self.parts for name, buffer in part.saved_buffers().items()}

    def tensors(self) -> list[tuple[str, Tensor]]:
        return [pair for pair in (*self.weights, *self.buffers().items()) if pair[0] not in self._excluded]

    def state_dict(self) -> dict[str, Tensor]:
        state = {name: tensor.detach() for name, tensor in self.tensors()}
        if self.shape.tie_embeddings and EMBEDDING_WEIGHT in state:
            state[OUTPUT_WEIGHT] = state[EMBEDDING_WEIGHT]
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors():
            local_shard(tensor).copy_(local_shard(state[name]))


class CheckpointReader:
    """Reads a DCP checkpoint. Each rank reads only its own shards, and uses no collectives."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        with explaining_read_errors(folder / DCP_METADATA_FILE):
            try:
                self._reader = _StorageReader(open_checkpoint(folder))
                entries = self._reader.metadata.state_dict_metadata
            except (OSError, JobError):
                raise  # an I/O error is no sign of corruption
            except Exception as error:  # unpickling can raise anything
                raise UserError(f"{folder} is not a readable DCP checkpoint: {error}") from None
        self.entries = {name: entry for name, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}

    def keys_under(self, prefix: str) -> set[str]:
        """The saved names that start with the prefix, with the prefix removed."""
        return {name.removeprefix(prefix) for name in self.entries if name.startswith(prefix)}

    def empty_like(self, name: str) -> Tensor:
        return torch.empty(self.entries[name].size, dtype=self.entries[name].properties.dtype)

    def read(self, template: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """Load `prefix + key` for each key of the template, and return the values by key.

        A tensor in the template is filled in place. Any other value is only a placeholder for one that was encoded.
        """
        if not template:
            return {}
        targets = {
            key: value if isinstance(value, Tensor) else self.empty_like(prefix + key)
            for key, value in template.items()
        }
        state_dict = {
            prefix + key: with_shard_position(tensor, local_ranges(tensor)) for key, tensor in targets.items()
        }
        with _explaining_dcp_errors(self.folder), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*assuming the intent is to.*")  # no_dist is deliberate
            dcp.load(state_dict, storage_reader=self._reader, no_dist=True)
        return {
            key: tensor if isinstance(template[key], Tensor) else _decode_value(tensor)
            for key, tensor in targets.items()
        }


class EmaReader(CheckpointReader):
    """Reads each weight's EMA in place of the weight. A frozen weight or an integer buffer is read as it is."""

    def __init__(self, folder: Location) -> None:
        super().__init__(folder)
        self._averaged = self.keys_under(f"{EMA_ENTRY}.")
        if not self._averaged:
            raise UserError(f"{folder} has no EMA, which only training with ema.decay saves. Leave out --ema.")

    def read(self, template: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        saved_keys = {key: f"{EMA_ENTRY}.{key}" if key in self._averaged else key for key in template}
        values = super().read({saved_keys[key]: value for key, value in template.items()}, prefix)
        return {key: values[saved_keys[key]] for key in template}


class _StorageReader(dcp.FileSystemReader):
    """DCP's reader, but it opens files through our storage interface, and unpickles `.metadata` only once."""

    def __init__(self, checkpoint: CheckpointFiles) -> None:
        super().__init__(str(checkpoint.path))
        self.checkpoint = checkpoint
        self.fs = _FileSystemAdapter(checkpoint.open)
        gc_was_enabled = gc.isenabled()
        gc.disable()  # it would scan millions of new objects again and again, and find no garbage
        try:
            self.metadata = super().read_metadata()
        finally:
            if gc_was_enabled:
                gc.enable()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Announce the byte ranges and read them in file order, so that a bucket can fetch many in one request."""
        items = sorted(plan.items, key=lambda item: self.storage_data[item.storage_index].offset)
        ranges = defaultdict(list)
        for stored in (self.storage_data[item.storage_index] for item in items):
            ranges[stored.relative_path].append(range(stored.offset, stored.offset + stored.length))
        self.fs = _FileSystemAdapter(lambda name: self.checkpoint.open(name, ranges[name]))
        return super().read_data(replace(plan, items=items), planner)


class _FileSystemAdapter(FileSystem):
    """Replaces the two methods through which FileSystemReader opens a file."""

    def __init__(self, open_file: Callable[[str], BinaryIO]) -> None:
        self.open_file = open_file

    def concat_path(self, path: Any, suffix: str) -> str:
        return suffix

    def create_stream(self, path: Any, mode: str) -> Any:
        return self.open_file(path)


@contextmanager
def _explaining_dcp_errors(folder: Location) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as wrapper:
        ((error, _traceback),) = wrapper.failures.values()
        while isinstance(error.__context__, OSError):
            error = error.__context__
        error_type = JobError if isinstance(error, OSError) else UserError
        raise error_type(f"Reading {folder} failed: {error}") from None


def encode_value(value: Any) -> Tensor:
    """Store an integer as an int64, and any other JSON value as its UTF-8 bytes, so that DCP pickles nothing."""
    if isinstance(value, int) and abs(value) < 2**63:
        return torch.tensor(value)
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _decode_value(tensor: Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes()) if tensor.dtype == torch.uint8 else tensor.item()


def size_problems(found: Mapping[str, torch.Size], wanted: Mapping[str, torch.Size]) -> Iterator[str]:
    """A message for each weight that is missing from the saved ones, unexpected, or of another shape."""
    for name in dict.fromkeys([*wanted, *found]):
        if name not in found:
            yield f"it has no {name}"
        elif name not in wanted:
            yield f"it has {name}, which the model lacks"
        elif found[name] != wanted[name]:
            yield f"its {name} is {list(found[name])}, and the model's is {list(wanted[name])}"
