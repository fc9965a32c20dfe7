"""FSDP2, which also provides replication, HSDP and CPU offload."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from torchtitan._compat import fsdp as fsdp_compat
from torchtitan.config.schema import TrainingConfig
from torchtitan.distributed.world import World
from torchtitan.models.decoder import Decoder


class SeparateUnit(NamedTuple):
    """A submodule of a block that FSDP shards over a mesh of its own."""

    module: nn.Module
    mesh: DeviceMesh
    placement: Callable[[nn.Parameter], Shard]


def apply_fsdp(
    part: Decoder,
    world: World,
    training: TrainingConfig,
    reshard_policy: str,
    separate_units: Mapping[str, Sequence[SeparateUnit]],
) -> None:
    """Makes the embedding, each block and the head an FSDP unit. `separate_units` is keyed like `part.layers`."""
    reduce_dtype = getattr(torch, training.mixed_precision_reduce)
    # Inputs are not cast, because RoPE's table is an input of each block and must stay float32.
    options: dict[str, Any] = {
        "mp_policy": MixedPrecisionPolicy(part.compute_dtype, reduce_dtype, cast_forward_inputs=False)
    }
    if training.enable_cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    reshard = world.layout.reshards_after_forward(reshard_policy)

    def shard(module: Any, mesh: DeviceMesh, reshard_after_forward: bool, **more: Any) -> FSDPModule:
        mesh = mesh["replicate", "shard"] if world.layout.replicate > 1 else mesh["shard"]
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard_after_forward, **options, **more)
        # Sum gradients instead of averaging them, since the loss is already divided by the global token count.
        # Both calls are needed, on every module.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        if dist.get_backend() == "gloo" and mesh.shape[-1] <= fsdp_compat.MAX_P2P_COLLECTIVE_RANKS:
            fsdp_compat.use_p2p_collectives(module)
        return module

    # A weight that the embedding and the head share has to be in one unit, so it is left to the root.
    holds_tied_pair = part.shape.tie_embeddings and part.tok_embeddings is not None and part.output is not None
    # In forward order. The units of one inner list are all-gathered together.
    prefetch_groups: list[list[FSDPModule]] = []
    if part.tok_embeddings is not None and not holds_tied_pair:
        prefetch_groups.append([shard(part.tok_embeddings, world.mesh, reshard)])
    for layer, block in part.layers.items():
        inner_units = []
        for unit in separate_units.get(layer, ()):
            _move_hooks_around_block(unit.module, block)
            inner_units.append(shard(unit.module, unit.mesh, reshard, shard_placement_fn=unit.placement))
        prefetch_groups.append([shard(block, world.mesh, reshard), *inner_units])
    # Backward starts with the head and the root, so resharding them would only mean all-gathering them again at once.
    reshard_last = reshard_policy == "always"
    if part.output is not None and not holds_tied_pair:
        prefetch_groups.append([shard(part.output, world.mesh, reshard_last)])
    root = shard(part, world.mesh, reshard_last)

    if any(separate_units.values()) and dist.get_backend() != "gloo":
        fsdp_compat.allow_two_reduce_scatters(root)  # a block and its separate unit finish backward together
    _set_prefetching(prefetch_groups)


def _set_prefetching(groups: list[list[FSDPModule]]) -> None:
    """Starts each all-gather one group ahead. FSDP's implicit prefetch needs the host to run ahead of the device."""
    for group, next_group in pairwise(groups):
        group[-1].set_modules_to_forward_prefetch(next_group)
        if len(group) > 1 or len(next_group) > 1:  # by default, backward would prefetch only one unit of a group
            for unit in next_group:
                unit.set_modules_to_backward_prefetch(group)


def _move_hooks_around_block(inner: nn.Module, block: nn.Module) -> None:
    """Makes the FSDP hooks of a block's submodule fire around the whole block, by calling the block through it.

    Inside the block, activation checkpointing would rerun the hooks, and all-gather the weights a third time. The block
    must therefore use the submodule through another method than `forward`.
    """
    inner.forward = block.forward
    block.forward = lambda *inputs, **named: inner(*inputs, **named)
