"""All that parallelism needs to know about experts: expert parallelism, their FSDP sharding, and their costs.

With expert parallelism (EP), each rank holds some of the experts. Tokens travel to the ranks of their experts and back
by all-to-all. EP adds no ranks: it regroups those of FSDP × CP × TP, and FSDP shards the experts over what is left.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from torchtitan._compat.process_groups import is_fake
from torchtitan.config.layout import Layout
from torchtitan.distributed.world import World
from torchtitan.models.decoder import Decoder
from torchtitan.models.experts import Experts, Permutation
from torchtitan.parallel.all_to_all import all_to_all
from torchtitan.parallel.fsdp import SeparateUnit


def apply_expert_parallel(part: Decoder, world: World) -> None:
    """Divides the experts among the EP ranks. Does nothing for a dense model, or if each stage has only one rank."""
    if not part.shape.experts_in_a_layer or world.size == world.layout.pipeline:
        return
    mesh = _expert_mesh(world)["expert"]
    for experts in part.experts().values():
        for name, weight in experts.named_parameters():
            shard = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            setattr(experts, name, nn.Parameter(shard, weight.requires_grad))
        if mesh.size() > 1:
            experts.dispatch = partial(_dispatch, mesh.get_group())


def expert_fsdp_units(part: Decoder, world: World) -> dict[str, list[SeparateUnit]]:
    """For each layer, the experts that FSDP shards separately from the rest of the block."""
    mesh = _expert_mesh(world) if part.shape.experts_in_a_layer else world.mesh
    placement = partial(_fsdp_placement, world.layout)
    return {
        layer: [SeparateUnit(module, mesh, placement) for module in block.modules() if isinstance(module, Experts)]
        for layer, block in part.layers.items()
    }


def _expert_mesh(world: World) -> DeviceMesh:
    """Creating this mesh is collective, so pipeline stages that have only dense layers must call this too."""
    layout = world.layout
    return world.mesh_with(
        pipeline=layout.pipeline, replicate=layout.replicate, shard=layout.expert_shards, expert=layout.expert
    )


def _fsdp_placement(layout: Layout, weight: nn.Parameter) -> Shard:
    """Shards by expert if that is even. Otherwise shards each expert's rows, or 64 ranks would pad 8 experts to 64."""
    n_experts, rows, _ = weight.shape
    experts_divide_evenly = n_experts // layout.expert % layout.expert_shards == 0
    rows_divide_evenly = rows % layout.expert_shards == 0
    return Shard(1 if rows_divide_evenly and not experts_divide_evenly else 0)


def _dispatch(group: dist.ProcessGroup, experts: Experts, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """`Experts.compute` over the experts of all ranks, for tokens [tokens, dim], and choices and weights [tokens, k].

    A token is sent to a rank only once, even if several of its experts are there.
    """
    ranks = group.size()
    experts_per_rank = experts.n_experts // ranks
    owners = choices // experts_per_rank  # [tokens, k]
    is_duplicate = (owners[:, :, None] == owners[:, None, :]).tril(-1).any(-1)
    destinations = owners.masked_fill(is_duplicate, ranks)  # `ranks` marks a slot as unused

    # Tell each rank how many tokens it will get, and how many assignments to its experts they have.
    outgoing = torch.stack([_bincount(destinations, ranks), _bincount(owners, ranks)], dim=1)  # [ranks, 2]
    counts = torch.cat([outgoing, all_to_all(outgoing, group)], dim=1).T.cpu()  # the layer's only host sync
    if is_fake(counts):  # the dry run's tensors have no values, so assume uniform routing
        share = _expected_ranks_per_token(experts.n_experts, choices.shape[1], ranks) / ranks
        sent = received = [round(share * len(tokens))] * ranks
        assignments = [min(choices.numel(), sum(received) * choices.shape[1])]
    else:
        sent, _, received, assignments = counts.tolist()

    # Each row carries all k choices of its token. The choices of other ranks' experts are marked as unused.
    by_rank = Permutation(destinations, ranks, sum(sent), experts.sum_rows)
    is_remote = owners[by_rank.token_of_row] != by_rank.destination_of_row[:, None]  # [rows, k]
    local_choices = (choices % experts_per_rank)[by_rank.token_of_row].masked_fill(is_remote, experts_per_rank)
    payload = by_rank.permute(tokens), local_choices, by_rank.permute(weights)
    tokens, choices, weights = (all_to_all(tensor, group, sent, received) for tensor in payload)
    outputs = experts.compute(tokens, choices, weights, sum(assignments))
    return by_rank.unpermute(all_to_all(outputs, group, received, sent))


def _bincount(indices: Tensor, size: int) -> Tensor:
    """Counts the values below `size`, and ignores `size` itself. torch.bincount would need a host sync."""
    indices = indices.flatten()
    return indices.new_zeros(size + 1).index_add_(0, indices, torch.ones_like(indices))[:size]


def _expected_ranks_per_token(n_experts: int, n_active: int, ranks: int) -> float:
    """The mean number of ranks that hold at least one of a token's experts, if the router chooses uniformly."""
    on_other_ranks = n_experts - n_experts // ranks
    probability_of_none = 1.0  # that a given rank holds none of the token's experts
    for chosen in range(n_active):
        probability_of_none *= max(0, on_other_ranks - chosen) / (n_experts - chosen)
    return ranks * (1 - probability_of_none)


@dataclass
class ExpertCost:
    """What a block's experts cost for each token, for `torchtitan estimate`. The defaults describe a dense block."""

    n_experts: int = 0
    n_active: int = 0
    dispatched_bytes: int = 0  # of the token's copies, one for each of its experts
    forward_flops: int = 0

    def all_to_all_bytes(self, layout: Layout) -> float:
        """What `_dispatch` sends for a token in one all-to-all, including to the token's own rank."""
        if not self.n_active or layout.expert == 1:
            return 0.0
        ranks_per_token = _expected_ranks_per_token(self.n_experts, self.n_active, layout.expert)
        return self.dispatched_bytes / self.n_active * ranks_per_token

    def rows_per_expert(self, layout: Layout, microbatch_tokens: int, token_bytes: int) -> float:
        """The mean number of rows in an expert's GEMM. With EP, an expert gets the tokens of several ranks."""
        assignments = self.dispatched_bytes / token_bytes
        return microbatch_tokens / layout.tensor * assignments * layout.expert / self.n_experts

    @staticmethod
    def all_to_all_count(*, has_backward: bool, is_checkpointed: bool, early_stop: bool) -> int:
        """Forward and backward each dispatch and combine. Recomputation that stops early skips the combine."""
        if not has_backward:
            return 2
        if not is_checkpointed:
            return 4
        return 5 if early_stop else 6
