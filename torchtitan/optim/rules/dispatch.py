"""Calls a rule's method for each weight, in float32: on this rank's shard, or on the whole tensor at an owner rank."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.distributed.shards import local_ranges
from torchtitan.optim.rounding import drawn, store

if TYPE_CHECKING:
    from torchtitan.optim.weight import Weight

_VALUES = ""  # the key of the weight itself, beside those of its state
# Gets the weight, its values, its state and its gradients. It changes the values and the state in place.
Work = Callable[["Weight", Tensor, Mapping[str, Tensor], list[Tensor]], None]


def for_each_weight(gradients: Mapping["Weight", Sequence[Tensor]], work: Work) -> None:
    """Collective within the stage, if the weights' rule needs whole matrices.

    Then each rank owns one weight of a round. All ranks get the results, so an owner keeps nothing between rounds.
    """
    group = next(iter(gradients)).stage_group
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    # Weights of similar size share a round, so that its owners finish together.
    weights = sorted(gradients, key=lambda weight: (-weight.parameter.numel(), weight.index))
    for start in range(0, len(weights), ranks):
        in_round, owned = weights[start : start + ranks], {}
        for owner, weight in enumerate(in_round):
            tensors = {key: _gather(weight, shard, key, owner) for key, shard in _stored(weight).items()}
            whole_gradients = [_gather(weight, gradient, _VALUES, owner) for gradient in gradients[weight]]
            if owner == rank:
                owned, owned_gradients = tensors, whole_gradients
        if owned:
            state = MappingProxyType({key: tensor for key, tensor in owned.items() if key != _VALUES})
            work(in_round[rank], owned[_VALUES], state, owned_gradients)
        for owner, weight in enumerate(in_round):
            # The step count comes first, as stochastic rounding draws its bits from it.
            for key in sorted(_stored(weight), key=lambda key: key != "step"):
                _scatter(weight, owned[key] if owner == rank else None, key, owner)


def _stored(weight: "Weight") -> dict[str, Tensor]:
    return {_VALUES: weight.values, **weight.local_state}


def _is_sharded(weight: "Weight", key: str) -> bool:
    """Other state is whole on every rank."""
    return weight.stage_group is not None and (key == _VALUES or type(weight.state[key]) is not Tensor)


def _own_part(weight: "Weight") -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in local_ranges(weight.parameter))


def _compute_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype


def _gather(weight: "Weight", shard: Tensor, key: str, owner: int) -> Tensor:
    """On the owner, the whole tensor."""
    shard = shard.to(_compute_dtype(shard))
    if not _is_sharded(weight, key):
        return shard
    # A sum of shards padded with zeros, as DTensor misplaces those that FSDP and TP both cut unevenly.
    whole = shard.new_zeros(weight.parameter.shape)
    if weight.is_first_replica:
        whole[_own_part(weight)] = shard
    dist.reduce(whole, group=weight.stage_group, group_dst=owner)
    return whole


def _scatter(weight: "Weight", result: Tensor | None, key: str, owner: int) -> None:
    """Stores the owner's result on every rank. Replicas therefore get the same bits."""
    stored, is_sharded = _stored(weight)[key], _is_sharded(weight, key)
    if result is None:
        result = stored.new_empty(weight.parameter.shape if is_sharded else stored.shape, dtype=_compute_dtype(stored))
    if weight.stage_group is not None:
        result = result.contiguous()
        dist.broadcast(result, group=weight.stage_group, group_src=owner)
    store(stored, result[_own_part(weight)].contiguous() if is_sharded else result, drawn(weight.random_bits(key)))
