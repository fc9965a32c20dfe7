"""Saved state as DCP sees it: tensors only, under names that do not depend on the layout."""

import gc
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from torchtitan._compat.checkpoint import placed_at
from torchtitan.distributed.shards import local_ranges, local_shard
from torchtitan.errors import UserError
from torchtitan.models.decoder import EMBEDDING_WEIGHT, OUTPUT_WEIGHT, Decoder


class ModelState:
    """The weights and saved buffers of this rank's parts. A tied weight is saved under both names."""

    def __init__(self, parts: Sequence[Decoder]) -> None:
        self.parts, self.shape, self.hugging_face = parts, parts[0].shape, parts[0].hugging_face
        # Collected once, while FSDP has its shards in place.
        self.weights = [pair for part in parts for pair in part.named_weights()]

    def buffers(self) -> dict[str, Tensor]:
        """Looked up each time, as a module may assign a new one."""
        return {name: buffer for part in self.parts for name, buffer in part.saved_buffers().items()}

    def tensors(self) -> list[tuple[str, Tensor]]:
        return [*self.weights, *self.buffers().items()]

    def state_dict(self) -> dict[str, Tensor]:
        state = {name: tensor.detach() for name, tensor in self.tensors()}
        if self.shape.tie_embeddings and EMBEDDING_WEIGHT in state:
            state[OUTPUT_WEIGHT] = state[EMBEDDING_WEIGHT]
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors():
            local_shard(tensor).copy_(local_shard(state[name]))


def as_tensor(value: Any) -> Tensor:
    """A whole number as int64, and other JSON as its UTF-8 bytes, so that nothing is pickled."""
    if isinstance(value, int) and abs(value) < 2**63:
        return torch.tensor(value)
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


@contextmanager
def _explaining_failures(folder: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*assuming the intent is to.*")  # that is our intent
            yield
    except dcp.CheckpointException as failure:
        ((error, _),) = failure.failures.values()
        while isinstance(error.__context__, OSError):
            error = error.__context__
        raise UserError(f"Reading {folder} failed: {error}") from None


class _Reader(dcp.FileSystemReader):
    """Unpickles `.metadata` once, where DCP does so at every load."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        was_collecting = gc.isenabled()
        gc.disable()  # it would scan millions of new objects again and again, and find no garbage
        try:
            self.metadata = super().read_metadata()
        finally:
            if was_collecting:
                gc.enable()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata


class SavedTensors:
    """A DCP folder. Each rank reads its own shards, and needs no word with the others."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._reader = _Reader(folder)
            entries = self._reader.metadata.state_dict_metadata
        except Exception as error:  # unpickling can raise anything
            raise UserError(f"{folder} is not a readable DCP checkpoint: {error}") from None
        self.entries = {name: entry for name, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}

    def keys_under(self, prefix: str) -> set[str]:
        return {name.removeprefix(prefix) for name in self.entries if name.startswith(prefix)}

    def empty_like(self, name: str) -> Tensor:
        return torch.empty(self.entries[name].size, dtype=self.entries[name].properties.dtype)

    def read(self, template: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """Fill the template's tensors in place, and return it with the saved values for the rest."""
        targets = {
            prefix + key: value if isinstance(value, Tensor) else self.empty_like(prefix + key)
            for key, value in template.items()
        }
        placed = {name: placed_at(tensor, local_ranges(tensor)) for name, tensor in targets.items()}
        with _explaining_failures(self.folder):
            dcp.load(placed, storage_reader=self._reader, no_dist=True)
        return {key: _like(value, targets[prefix + key]) for key, value in template.items()}


def _like(template: Any, saved: Tensor) -> Any:
    if isinstance(template, Tensor):
        return saved
    return json.loads(saved.numpy().tobytes()) if saved.dtype == torch.uint8 else saved.item()


def size_problems(found: Mapping[str, torch.Size], wanted: Mapping[str, torch.Size]) -> Iterator[str]:
    for name in dict.fromkeys([*wanted, *found]):
        if name not in found:
            yield f"it has no {name}"
        elif name not in wanted:
            yield f"it has {name}, which the model lacks"
        elif found[name] != wanted[name]:
            yield f"its {name} is {list(found[name])}, and the model's is {list(wanted[name])}"
