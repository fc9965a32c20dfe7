"""Stores a callback's state: JSON values and tensors, nested in any way, whose types and sizes may change.

For example, the value {"count": 3, "mean": tensor} under the key "stats" is stored as three entries:
    stats          {"count": 3, "mean": null}     the value, with null in place of each tensor
    stats#tensors  [[["mean"], "cpu"]]            each tensor's path within the value, and its device type
    stats#0        the tensor
A value that is itself a tensor has the empty path, and is stored directly under its key.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan.checkpoint.state import CheckpointReader
from torchtitan.distributed.shards import local_shard
from torchtitan.errors import UserError

TensorPath = tuple[str | int, ...]  # the keys and indices that lead to a tensor within a value
_MAX_DEPTH = 32
_CHECKSUM_SAMPLE_SIZE = 4096  # elements


def flatten_value(key: str, value: Any) -> dict[str, Any]:
    """The checkpoint entries for one value of a callback's state dict."""
    tensors: dict[TensorPath, Tensor] = {}
    without_tensors = _extract_tensors(key, value, (), tensors)
    index = [[path, tensor.device.type] for path, tensor in tensors.items()]
    tensor_entries = {_tensor_key(key, path, number): tensor for number, (path, tensor) in enumerate(tensors.items())}
    return {key: without_tensors, f"{key}#tensors": index, **tensor_entries}


def _tensor_key(key: str, path: TensorPath, number: int) -> str:
    return f"{key}#{number}" if path else key


def _extract_tensors(key: str, value: Any, path: TensorPath, tensors: dict[TensorPath, Tensor]) -> Any:
    """Add the value's tensors to `tensors`, and return the value with None in their places."""
    if len(path) > _MAX_DEPTH:
        raise UserError(f"The callback state {key} is nested more than {_MAX_DEPTH} deep.")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, DTensor) and any(placement.is_partial() for placement in value.placements):
        raise UserError(f"The callback state {key} holds a DTensor that is not yet summed. Call full_tensor() on it.")
    if isinstance(value, Tensor):
        tensors[path] = value
        return None
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return {name: _extract_tensors(key, item, (*path, name), tensors) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_extract_tensors(key, item, (*path, index), tensors) for index, item in enumerate(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UserError(
        f"The callback state {key} holds a {type(value).__name__}, which cannot be saved. Use tensors, numbers, "
        "strings, None, lists, and dictionaries whose keys are strings."
    )


def checksum(value: Any) -> int:
    """The CRC-32 of one entry from `flatten_value`. For a DTensor, it covers only a sample of this rank's shard."""
    if not isinstance(value, Tensor):
        return zlib.crc32(json.dumps(value).encode())
    elements = local_shard(value.detach()).flatten()
    if isinstance(value, DTensor):
        stride = 1 + len(elements) // _CHECKSUM_SAMPLE_SIZE
        elements = elements[::stride]
    packed = elements.cpu().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(packed.view(torch.uint8).numpy().data)


def read_values(reader: CheckpointReader, prefix: str, current: Mapping[str, Any]) -> dict[str, Any]:
    """The saved value for each key of `current`, which is the callback's state dict.

    A current tensor with the saved shape and dtype is filled in place. A DTensor must have them.
    """
    # Older checkpoints have no index of tensors. Their values are flat, and of the same types as the current ones.
    unindexed = {key: value for key, value in current.items() if f"{prefix}{key}#tensors" not in reader.entries}
    values = reader.read(unindexed, prefix)
    indexed = [key for key in current if key not in unindexed]
    indexes = reader.read(dict.fromkeys(f"{key}#tensors" for key in indexed), prefix)

    template: dict[str, Any] = {}
    used_ids: set[int] = set()
    for key in indexed:
        current_tensors: dict[TensorPath, Tensor] = {}
        _extract_tensors(key, current[key], (), current_tensors)
        template[key] = None
        for number, (path, device_type) in enumerate(indexes[f"{key}#tensors"]):
            name = _tensor_key(key, path, number)
            target = _load_target(reader, prefix + name, current_tensors.get(tuple(path)), device_type)
            # The current state may hold one tensor in two places, where the saved state had two different ones.
            template[name] = target.clone() if id(target) in used_ids else target
            used_ids.add(id(target))
    loaded = reader.read(template, prefix)

    for key in indexed:
        values[key] = loaded[key]
        for number, (path, _) in enumerate(indexes[f"{key}#tensors"]):
            _set_nested(values, (key, *path), loaded[_tensor_key(key, path, number)])
    return values


def _load_target(reader: CheckpointReader, name: str, current: Tensor | None, saved_device_type: str) -> Tensor:
    """The tensor to load into: the current one if it matches the saved one, or else a new one."""
    entry = reader.entries[name]
    if current is None:
        on_gpu = saved_device_type == "cuda" and torch.cuda.is_available()
        return reader.empty_like(name).to("cuda" if on_gpu else "cpu")
    if (current.shape, current.dtype) == (entry.size, entry.properties.dtype):
        return current
    if isinstance(current, DTensor):
        raise UserError(f"{reader.folder} has {name} with another size or type than the callback's sharded tensor.")
    return reader.empty_like(name).to(current.device)


def _set_nested(container: Any, path: TensorPath, value: Tensor) -> None:
    for index in path[:-1]:
        container = container[index]
    container[path[-1]] = value
