"""The compiler's settings, and the names of operations."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves, tree_map

from torchtitan._compat.settings import override

_MAX_WIDTHS = 128  # each width and type of a model's weights has a graph of its own


def is_backend(name: str) -> bool:
    return name in torch.compiler.list_backends(())


@cache
def compile_for_any_rows(function: Callable[..., Any], backend: str | None) -> Callable[..., Any]:
    """Compiles an elementwise function once for all numbers of rows, and for all values of its float arguments.

    The other dimensions stay static, so that the kernels use vector loads. Keyword arguments are static too.
    """
    if backend is None:
        return function
    compiled = torch.compile(function, backend=backend, dynamic=False)

    def as_variable(argument: Any) -> Any:
        if isinstance(argument, float):  # a kernel takes a scalar on the CPU as a launch argument
            return torch.tensor(argument, dtype=torch.float64, device="cpu")
        if isinstance(argument, torch.Tensor) and argument.ndim:
            argument = argument if torch.is_grad_enabled() else argument.detach()  # the mark stays on the object
            torch._dynamo.maybe_mark_dynamic(argument, 0)
        return argument

    def call(*arguments: Any, **static: Any) -> Any:
        if any(isinstance(each, torch.Tensor) and not each.numel() for each in tree_leaves(arguments)):
            return function(*arguments, **static)
        with torch._dynamo.config.patch(recompile_limit=_MAX_WIDTHS):
            return compiled(*tree_map(as_variable, arguments), **static)

    return call


def concatenating_in_place() -> AbstractContextManager[object]:
    """Inside, the kernel that computes torch.cat's inputs writes them into its result. Otherwise cat is a kernel."""
    from torch._inductor import config

    limits = ("max_pointwise_cat_inputs", "max_complex_pointwise_cat_inputs")  # torch 2.11 has only the first
    return config.patch({name: 0 for name in limits if hasattr(config, name)})


def repair_checkpointed_dtensors() -> None:
    """torch 2.13 saves a compiled checkpoint's RNG states after its device meshes, then takes a mesh for a tensor."""
    if not torch.__version__.startswith("2.13."):
        return
    from torch._functorch import partitioners

    add_rng_states = partitioners.functionalize_rng_ops

    def add_before_meshes(joint: Any, forward: Any, backward: Any, n_symbols: int) -> Any:
        inputs = backward.graph.find_nodes(op="placeholder")
        first_gradient = next(node for node in inputs if "tangent" in node.name)
        meshes = list(filter(partitioners.is_opaque_node, inputs[: inputs.index(first_gradient)]))
        forward, backward = add_rng_states(joint, forward, backward, n_symbols + len(meshes))
        for mesh in meshes:
            first_gradient.prepend(mesh)
        backward.recompile()
        return forward, backward

    override(partitioners, "functionalize_rng_ops", add_before_meshes)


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


def is_matmul(operation: Any) -> bool:
    """Of a linear layer, with a bias or without. The weight is its last argument."""
    return operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
