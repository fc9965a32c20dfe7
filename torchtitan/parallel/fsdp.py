"""FSDP2, which also serves for replication, HSDP and CPU offload."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from torchtitan._compat import gloo
from torchtitan._compat.fsdp import allow_two_reduce_scatters
from torchtitan.config.layout import Layout
from torchtitan.config.schema import TrainingConfig
from torchtitan.distributed.world import World
from torchtitan.models.decoder import Decoder
from torchtitan.models.experts import Experts


def apply_fsdp(part: Decoder, world: World, training: TrainingConfig, policy: str) -> None:
    reduce_dtype = getattr(torch, training.mixed_precision_reduce)
    # RoPE's table is an input of each block, and must stay float32.
    options: dict[str, Any] = {
        "mp_policy": MixedPrecisionPolicy(part.compute_dtype, reduce_dtype, cast_forward_inputs=False)
    }
    if training.enable_cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    reshard = world.layout.reshards_after_forward(policy)

    def shard(module: Any, mesh: DeviceMesh, reshard: bool, **more: Any) -> FSDPModule:
        mesh = mesh["replicate", "shard"] if world.layout.replicate > 1 else mesh["shard"]
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard, **options, **more)
        # The loss is already divided by the token count. Both calls are needed, on every module.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        if dist.get_backend() == "gloo" and mesh.shape[-1] <= gloo.MOST_RANKS:
            gloo.exchange_directly(module)
        return module

    # Making this mesh is collective, so a stage of only dense layers takes part too.
    expert_mesh = world.expert_mesh if part.shape.experts_in_a_layer else world.mesh
    # A weight that both ends use has to be in one group, the root's.
    ends_share = part.shape.tie_embeddings and part.tok_embeddings is not None and part.output is not None
    units: list[list[Any]] = []  # in the order that they run; those of one list are gathered together
    if part.tok_embeddings is not None and not ends_share:
        units.append([shard(part.tok_embeddings, world.mesh, reshard)])
    for block in part.layers.values():
        of_experts = []
        for experts in (module for module in block.modules() if isinstance(module, Experts)):
            _hook_around_block(experts, block)
            placement = partial(_expert_placement, world.layout)
            of_experts.append(shard(experts, expert_mesh, reshard, shard_placement_fn=placement))
        units.append([shard(block, world.mesh, reshard), *of_experts])
    if part.output is not None and not ends_share:
        # Its backward comes next, so freeing it would only mean gathering it again.
        units.append([shard(part.output, world.mesh, policy == "always")])
    root = shard(part, world.mesh, policy == "always")
    if part.experts() and dist.get_backend() != "gloo":  # a block and its experts finish backward together
        allow_two_reduce_scatters(root)

    # Start each gather one module ahead, even where the host is not ahead of the device.
    for unit, following in pairwise(units):
        unit[-1].set_modules_to_forward_prefetch(following)
        if len(unit) > 1 or len(following) > 1:  # by itself, backward would look only one of them ahead
            for module in following:
                module.set_modules_to_backward_prefetch(unit)


def _hook_around_block(experts: Experts, block: nn.Module) -> None:
    """Experts have a mesh of their own, and so hooks of their own. This puts those around the whole block.

    Within it, they would be recomputed with it, and gather the weights a third time.
    """
    experts.forward = block.forward
    block.forward = lambda *inputs: experts(*inputs)


def _expert_placement(layout: Layout, weight: nn.Parameter) -> Shard:
    """Whole experts where they divide evenly. FSDP would pad 8 experts to 64 for 64 ranks, so then it cuts each."""
    experts, rows, _ = weight.shape
    is_even = experts // layout.expert % layout.expert_shards == 0
    return Shard(0 if is_even or rows % layout.expert_shards else 1)
