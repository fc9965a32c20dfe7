"""Expert parallelism. Ranks divide the experts, and each token goes to its experts' ranks and back by all-to-all."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from torchtitan._compat.process_groups import is_fake
from torchtitan.models.decoder import Decoder
from torchtitan.models.experts import Experts
from torchtitan.models.routing import Permutation
from torchtitan.parallel.all_to_all import all_to_all


def apply_expert_parallel(part: Decoder, mesh: DeviceMesh) -> None:
    for experts in part.experts().values():
        for name, weight in experts.named_parameters():
            shard = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            setattr(experts, name, nn.Parameter(shard, weight.requires_grad))
        if mesh.size() > 1:
            experts.dispatch = partial(_dispatch, mesh.get_group())


def expected_ranks_per_token(n_experts: int, n_active: int, ranks: int) -> float:
    """How many ranks hold one or more of a token's experts, on average, if the router chooses uniformly."""
    elsewhere, misses_a_rank = n_experts - n_experts // ranks, 1.0
    for chosen in range(n_active):
        misses_a_rank *= max(0, elsewhere - chosen) / (n_experts - chosen)
    return ranks * (1 - misses_a_rank)


def _dispatch(group: dist.ProcessGroup, experts: Experts, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Experts.compute over all ranks' experts. A token goes to a rank once, however many of its experts are there."""
    ranks = group.size()
    experts_per_rank = experts.n_experts // ranks
    owners = choices // experts_per_rank  # [tokens, k]
    is_repeat = (owners[:, :, None] == owners[:, None, :]).tril(-1).any(-1)
    destinations = owners.masked_fill(is_repeat, ranks)

    # For each rank: the tokens that it gets, and their assignments to its experts.
    outgoing = torch.stack([_count(destinations, ranks), _count(owners, ranks)], dim=1)
    counts = torch.cat([outgoing, all_to_all(outgoing, group)], dim=1).T.cpu()  # the layer's one host sync
    if is_fake(counts):  # a dry run has no values
        share = expected_ranks_per_token(experts.n_experts, choices.shape[1], ranks) / ranks
        sent = received = [round(share * len(tokens))] * ranks
        assignments = [min(choices.numel(), sum(received) * choices.shape[1])]
    else:
        sent, _, received, assignments = counts.tolist()

    by_rank = Permutation(destinations, ranks, sum(sent), experts.sum_rows)
    # A row carries all k of its token's choices. Those of other ranks' experts are marked as unused.
    is_elsewhere = owners[by_rank.token_of_row] != by_rank.destination_of_row[:, None]
    local_choices = (choices % experts_per_rank)[by_rank.token_of_row].masked_fill(is_elsewhere, experts_per_rank)
    payload = by_rank.permute(tokens), local_choices, by_rank.permute(weights)
    tokens, choices, weights = (all_to_all(each, group, sent, received) for each in payload)
    outputs = experts.compute(tokens, choices, weights, sum(assignments))
    return by_rank.unpermute(all_to_all(outputs, group, received, sent))


def _count(indices: Tensor, size: int) -> Tensor:
    """How often each value under `size` occurs. torch.bincount would wait for the device."""
    indices = indices.flatten()
    return indices.new_zeros(size + 1).index_add_(0, indices, torch.ones_like(indices))[:size]
