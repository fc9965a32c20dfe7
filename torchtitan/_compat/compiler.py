"""The private settings of torch.compile, and predicates that recognize ATen operators."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves, tree_map

from torchtitan._compat.settings import override

_RECOMPILE_LIMIT = 128  # each distinct width and dtype among a model's weights gets a graph of its own


def is_backend(name: str) -> bool:
    return name in torch.compiler.list_backends(())


def raise_recompile_limit() -> None:
    override(torch._dynamo.config, "recompile_limit", _RECOMPILE_LIMIT)


@cache
def compile_with_dynamic_rows(function: Callable[..., Any], backend: str | None) -> Callable[..., Any]:
    """Compiles an elementwise function so that a new first dimension or float argument does not recompile it.

    The other dimensions stay static, so that the kernels can use vectorized loads. Keyword arguments are static too.
    """
    if backend is None:
        return function
    compiled = torch.compile(function, backend=backend, dynamic=False)

    def make_dynamic(argument: Any) -> Any:
        if isinstance(argument, float):  # a CPU scalar tensor becomes a launch argument of the kernel
            return torch.tensor(argument, dtype=torch.float64, device="cpu")
        if isinstance(argument, torch.Tensor) and argument.ndim:
            # The mark is stored on the tensor object, so put it on an alias where autograd allows that.
            argument = argument if torch.is_grad_enabled() else argument.detach()
            torch._dynamo.maybe_mark_dynamic(argument, 0)
        return argument

    def call(*arguments: Any, **static: Any) -> Any:
        if any(isinstance(each, torch.Tensor) and not each.numel() for each in tree_leaves(arguments)):
            return function(*arguments, **static)
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
            return compiled(*tree_map(make_dynamic, arguments), **static)

    return call


def fuse_cat_into_producers() -> AbstractContextManager[object]:
    """Makes the kernels that compute torch.cat's inputs write straight into its output, which saves a kernel."""
    from torch._inductor import config

    limits = ("max_pointwise_cat_inputs", "max_complex_pointwise_cat_inputs")  # torch 2.11 has only the first
    return config.patch({name: 0 for name in limits if hasattr(config, name)})


def repair_checkpointed_dtensors() -> None:
    """Works around a bug in torch 2.13, in compiled activation checkpointing of DTensors.

    The partitioner saves the RNG states for backward after the device meshes, and then mistakes a mesh for a tensor.
    """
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


def set_activation_budget(fraction: float) -> None:
    """Sets the fraction of activation memory that the compiler may keep for backward. It recomputes the rest."""
    from torch._functorch import config

    override(config, "activation_memory_budget", fraction)
    if hasattr(config, "unsafe_treat_script_objects_as_zero_size"):
        override(config, "unsafe_treat_script_objects_as_zero_size", True)  # our only such objects are device meshes


def allow_backward_twice() -> None:
    """A zero-bubble schedule runs a compiled node's backward twice, so it must not overwrite its saved tensors."""
    from torch._functorch import config

    override(config, "donated_buffer", False)


def keep_precision_casts() -> None:
    """Makes Inductor round between fused operations, as eager code does."""
    from torch._inductor import config

    override(config, "emulate_precision_casts", True)


def enable_async_tensor_parallel(group: ProcessGroup) -> None:
    """Makes Inductor split each collective and its matmul into chunks that overlap."""
    from torch._inductor import config
    from torch.distributed._symmetric_memory import enable_symm_mem_for_group

    override(config, "_micro_pipeline_tp", True)
    with warnings.catch_warnings():
        # torch 2.12 warns that this call is unnecessary, but without it Inductor does not fuse the collectives.
        warnings.filterwarnings("ignore", ".*enable_symm_mem_for_group.*")
        enable_symm_mem_for_group(group.group_name)


def is_attention(operation: Any) -> bool:
    return operation.name().startswith(("aten::_scaled_dot_product_", "flex_attention"))


def is_matmul(operation: Any) -> bool:
    """Whether this is a linear layer's matmul, with or without a bias. The weight is its last argument."""
    return operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
