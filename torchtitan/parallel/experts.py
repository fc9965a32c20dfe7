"""Expert parallelism. Ranks divide the experts, and each token goes to its experts and back by all-to-all."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from torchtitan.models.decoder import Decoder
from torchtitan.models.experts import Experts
from torchtitan.models.routing import ByExpert
from torchtitan.parallel.all_to_all import all_to_all


def apply_expert_parallel(part: Decoder, mesh: DeviceMesh) -> None:
    for experts in part.experts().values():
        for name, weight in experts.named_parameters():
            shard = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            setattr(experts, name, nn.Parameter(shard, weight.requires_grad))
        if mesh.size() > 1:
            experts.dispatch = partial(_on_their_ranks, mesh.get_group())


def _on_their_ranks(group: dist.ProcessGroup, experts: Experts, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Experts.compute, for rows that are sorted by all ranks' experts."""
    ranks = group.size()
    own_experts = experts.n_experts // ranks
    outgoing = ends.diff(prepend=ends.new_zeros(1)).view(ranks, own_experts)
    incoming = all_to_all(outgoing, group)
    if dist.get_backend(group) == "fake":  # a dry run has no values, and takes the routing to be even
        sent = received = [len(part) for part in rows.tensor_split(ranks)]
    else:
        sent, received = torch.stack([outgoing, incoming]).sum(2).tolist()  # the layer's one wait for the device

    # Rows arrive sorted by their sender first.
    choices = torch.arange(own_experts, device=rows.device).repeat(ranks)
    by_expert = ByExpert(choices.repeat_interleave(incoming.flatten(), output_size=sum(received))[:, None], own_experts)
    rows, weights = (by_expert.spread(all_to_all(each, group, sent, received)) for each in (rows, weights))
    return all_to_all(by_expert.collect(experts.compute(rows, weights, by_expert.ends)), group, received, sent)
