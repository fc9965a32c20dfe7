"""The compiler's settings, and the names of operations."""

import warnings
from typing import Any

import torch
from torch.distributed import ProcessGroup

from torchtitan._compat.settings import override


def is_backend(name: str) -> bool:
    return name in torch.compiler.list_backends(())


def can_compile_checkpointed_dtensors() -> bool:
    """torch 2.13 takes the device mesh that such a graph saves for a tensor, and fails on it."""
    return not torch.__version__.startswith("2.13.")


def set_activation_budget(share: float) -> None:
    from torch._functorch import config

    override(config, "activation_memory_budget", share)
    if hasattr(config, "unsafe_treat_script_objects_as_zero_size"):
        override(config, "unsafe_treat_script_objects_as_zero_size", True)  # our only such objects are device meshes


def allow_backward_twice() -> None:
    """A split backward goes through a compiled node twice, so that node must not reuse its saved tensors' memory."""
    from torch._functorch import config

    override(config, "donated_buffer", False)


def keep_precision_casts() -> None:
    """Makes Inductor round between fused operations, as eager code does."""
    from torch._inductor import config

    override(config, "emulate_precision_casts", True)


def enable_async_tensor_parallel(group: ProcessGroup) -> None:
    """Makes Inductor split each collective and its matrix product into overlapping pieces."""
    from torch._inductor import config
    from torch.distributed._symmetric_memory import enable_symm_mem_for_group

    override(config, "_micro_pipeline_tp", True)
    with warnings.catch_warnings():
        # torch calls this needless from 2.12, but without it Inductor leaves the group's collectives alone.
        warnings.filterwarnings("ignore", ".*enable_symm_mem_for_group.*")
        enable_symm_mem_for_group(group.group_name)


def is_attention(operation: Any) -> bool:
    return operation.name().startswith(("aten::_scaled_dot_product_", "flex_attention"))


def is_matrix_product(operation: Any) -> bool:
    return operation is torch.ops.aten.mm.default
