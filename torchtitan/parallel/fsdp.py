"""FSDP2, which also serves for replication, HSDP and CPU offload."""

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from torchtitan._compat import gloo
from torchtitan.config.schema import TrainingConfig
from torchtitan.distributed.world import World
from torchtitan.models.decoder import Decoder


def apply_fsdp(part: Decoder, world: World, training: TrainingConfig, policy: str) -> None:
    reduce_dtype = getattr(torch, training.mixed_precision_reduce)
    options: dict[str, Any] = {
        "mesh": world.mesh["replicate", "shard"] if world.layout.replicate > 1 else world.mesh["shard"],
        # RoPE's table is an input of each block, and must stay float32.
        "mp_policy": MixedPrecisionPolicy(part.compute_dtype, reduce_dtype, cast_forward_inputs=False),
    }
    if training.enable_cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    reshard = world.layout.reshards_after_forward(policy)

    # A weight that both ends use has to be in one group, the root's.
    ends_share = part.shape.tie_embeddings and part.tok_embeddings is not None and part.output is not None
    units: list[Any] = list(part.layers.values())
    if part.tok_embeddings is not None and not ends_share:
        units.insert(0, part.tok_embeddings)
    for unit in units:
        fully_shard(unit, **options, reshard_after_forward=reshard)
    if part.output is not None and not ends_share:
        # Its backward comes next, so freeing it would only mean gathering it again.
        fully_shard(part.output, **options, reshard_after_forward=policy == "always")
        units.append(part.output)
    fully_shard(part, **options, reshard_after_forward=policy == "always")

    # Start each gather one module ahead, even where the host is not ahead of the device.
    for unit, following in pairwise(units):
        unit.set_modules_to_forward_prefetch([following])
    for module in part.modules():
        if isinstance(module, FSDPModule):
            # The loss is already divided by the token count. Both calls are needed, on every module.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            if dist.get_backend() == "gloo" and world.layout.weight_shards <= gloo.MOST_RANKS:
                gloo.exchange_directly(module)
