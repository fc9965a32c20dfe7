"""The compiler's settings, and the names of operations."""

from typing import Any

import torch


def is_backend(name: str) -> bool:
    return name in torch.compiler.list_backends(())


def can_compile_checkpointed_dtensors() -> bool:
    """torch 2.13 takes the device mesh that such a graph saves for a tensor, and fails on it."""
    return not torch.__version__.startswith("2.13.")


def set_activation_budget(share: float) -> None:
    from torch._functorch import config

    config.activation_memory_budget = share
    if hasattr(config, "unsafe_treat_script_objects_as_zero_size"):
        config.unsafe_treat_script_objects_as_zero_size = True  # our only such objects are device meshes


def allow_backward_twice() -> None:
    """A split backward goes through a compiled node twice, so that node must not reuse its saved tensors' memory."""
    from torch._functorch import config

    config.donated_buffer = False


def is_attention(operation: Any) -> bool:
    return operation.name().startswith(("aten::_scaled_dot_product_", "flex_attention"))


def is_matrix_product(operation: Any) -> bool:
    return operation is torch.ops.aten.mm.default
