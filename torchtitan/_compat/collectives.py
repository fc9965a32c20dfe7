"""Collectives whose names differ between releases."""

import torch.distributed as dist
from torch import Tensor

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in 2.13


def gather_stacked(values: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's values, [ranks, ...]. The list form of all_gather would copy once for each rank."""
    ranks = dist.get_world_size(group)
    if ranks == 1:
        return values[None]
    gathered = values.new_empty(ranks * values.numel())
    _all_gather(gathered, values.contiguous().view(-1), group)
    return gathered.view(ranks, *values.shape)
