"""A plug-in's state in a checkpoint: JSON values and tensors, nested at will, whose types and sizes may change.

A value is stored under its key. If it is or holds tensors, `KEY#tensors` lists their places and devices, and a nested
one is stored under `KEY#0`, `KEY#1` and so on, with null in its place.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan.checkpoint.state import SavedTensors
from torchtitan.distributed.shards import local_shard
from torchtitan.errors import UserError

Place = tuple[str | int, ...]  # the indices that lead to a tensor
_MAX_DEPTH, _SAMPLED_ELEMENTS = 32, 4096


def flatten_value(key: str, value: Any) -> dict[str, Any]:
    tensors: dict[Place, Tensor] = {}
    skeleton = _without_tensors(key, value, (), tensors)
    index = [[place, tensor.device.type] for place, tensor in tensors.items()]
    stored = {_tensor_key(key, place, number): tensor for number, (place, tensor) in enumerate(tensors.items())}
    return {key: skeleton, f"{key}#tensors": index, **stored}


def _tensor_key(key: str, place: Place, number: int) -> str:
    return f"{key}#{number}" if place else key


def _without_tensors(key: str, value: Any, place: Place, tensors: dict[Place, Tensor]) -> Any:
    if len(place) > _MAX_DEPTH:
        raise UserError(f"The callback state {key} is nested more than {_MAX_DEPTH} deep.")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, DTensor) and any(placement.is_partial() for placement in value.placements):
        raise UserError(f"The callback state {key} holds a DTensor that is not yet summed. Call full_tensor() on it.")
    if isinstance(value, Tensor):
        tensors[place] = value
        return None
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return {name: _without_tensors(key, item, (*place, name), tensors) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_tensors(key, item, (*place, index), tensors) for index, item in enumerate(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UserError(
        f"The callback state {key} holds a {type(value).__name__}, which cannot be saved. Use tensors, numbers, "
        "strings, None, lists, and dictionaries whose keys are strings."
    )


def checksum(value: Any) -> int:
    """Of one entry of `flatten_value`. Of a sharded tensor, it covers a sample of this rank's shard."""
    if not isinstance(value, Tensor):
        return zlib.crc32(json.dumps(value).encode())
    elements = local_shard(value.detach()).flatten()
    if isinstance(value, DTensor):
        elements = elements[:: 1 + len(elements) // _SAMPLED_ELEMENTS]
    return zlib.crc32(elements.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)


def read_values(saved: SavedTensors, prefix: str, current: Mapping[str, Any]) -> dict[str, Any]:
    """The saved value of each key. A current tensor that fits is filled in place, and a sharded one must fit."""
    # Checkpoints without the lists of tensors have only values of the types that the keys have now.
    unlisted = {key: value for key, value in current.items() if f"{prefix}{key}#tensors" not in saved.entries}
    values = saved.read(unlisted, prefix) if unlisted else {}
    listed = [key for key in current if key not in unlisted]
    indices = saved.read(dict.fromkeys(f"{key}#tensors" for key in listed), prefix) if listed else {}

    targets: dict[str, Any] = {}
    taken: set[int] = set()
    for key in listed:
        live: dict[Place, Tensor] = {}
        _without_tensors(key, current[key], (), live)
        targets[key] = None
        for number, (place, device) in enumerate(indices[f"{key}#tensors"]):
            name = _tensor_key(key, place, number)
            target = _target(saved, prefix + name, live.get(tuple(place)), device)
            targets[name] = target.clone() if id(target) in taken else target  # one tensor may stand in two places
            taken.add(id(target))
    loaded = saved.read(targets, prefix) if targets else {}

    for key in listed:
        values[key] = loaded[key]
        for number, (place, _) in enumerate(indices[f"{key}#tensors"]):
            container, path = values, (key, *place)
            for step in path[:-1]:
                container = container[step]
            container[path[-1]] = loaded[_tensor_key(key, place, number)]
    return values


def _target(saved: SavedTensors, name: str, live: Tensor | None, device_type: str) -> Tensor:
    entry = saved.entries[name]
    if live is not None and (live.shape, live.dtype) == (entry.size, entry.properties.dtype):
        return live
    if isinstance(live, DTensor):
        raise UserError(f"{saved.folder} has {name} with another size or type than the callback's sharded tensor.")
    on_gpu = device_type == "cuda" and torch.cuda.is_available()
    return saved.empty_like(name).to(live.device if live is not None else "cuda" if on_gpu else "cpu")
