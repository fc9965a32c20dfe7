"""FSDP's own references to gradients."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule


def parameter_groups(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None)  # one group at most before torch 2.12
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def release_all_reduced_gradients(groups: list[Any]) -> None:
    """With replicas, FSDP holds each reduced gradient until backward ends, so freeing ours saves nothing.

    It does so to keep the allocator off memory that the all-reduce stream still uses. Gradient hooks run
    on that stream, so from a hook we can tell the allocator the same and let go.
    """
    for group in groups:
        if group._all_reduce_state is not None:
            held = group._all_reduce_state.all_reduce_input
            if held.is_cuda:
                held.record_stream(torch.cuda.current_stream())
            group._all_reduce_state = None


def allow_two_reduce_scatters(module: FSDPModule) -> None:
    """Lets compute continue while two units' gradients are being reduced. Releases before 2.13 allow one."""
    if hasattr(module, "set_reduce_scatter_max_input_buffers"):
        module.set_reduce_scatter_max_input_buffers(2)
