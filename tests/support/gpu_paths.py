"""Sends a CPU rank through the code that a GPU runs. Only the kernels differ: torch's plain forms stand in for them.

Each function changes its process for good, so it is for a job's ranks. It also makes the CPU's own path fail.
"""

from functools import partial

import torch


def _forbidden(*args, **kwargs):
    raise AssertionError("This rank took the CPU's path.")


def use_flex_attention():
    """Block masks and FlexAttention, backward too. A graph break, or too many recompilations, is an error."""
    from torch.nn.attention import flex_attention

    from torchtitan._compat.settings import override
    from torchtitan.models import attention

    override(flex_attention, "_validate_device", lambda *tensors: None)
    override(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    override(attention, "_takes_gpu_path", lambda tensor: True)
    override(attention, "_fused", _forbidden)


def forbid_direct_exchange():
    from torchtitan._compat import fsdp
    from torchtitan._compat.settings import override

    override(fsdp, "_exchange", _forbidden)


def use_default_collectives():
    from torchtitan._compat import fsdp

    fsdp.MAX_P2P_COLLECTIVE_RANKS = 0
    forbid_direct_exchange()


def use_async_tensor_parallel():
    """Inductor rewrites each graph and prints what it fused. The graph then runs as it is, with no code generated."""
    from torch._functorch import config as autograd_config
    from torch._inductor import compile_fx
    from torch.distributed import _symmetric_memory

    from torchtitan._compat.settings import override
    from torchtitan.parallel import tensor

    override(tensor, "_has_symmetric_memory", lambda mesh: True)
    override(torch.distributed, "is_nccl_available", lambda: True)
    # By 2.16, torch looks for a GPU here, and no longer at the groups that were enabled.
    enabled_groups = _symmetric_memory._group_name_to_store
    override(_symmetric_memory, "is_symm_mem_enabled_for_group", lambda name: name in enabled_groups)
    override(autograd_config, "enable_autograd_cache", False)
    override(compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=_rewrite_only))
    for name in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):
        torch.library.impl(f"symm_mem::{name}", "CPU", getattr(_symmetric_memory, f"_{name}_fallback"))


def _rewrite_only(module, inputs, **options):
    from functorch.compile import make_boxed_func
    from torch._inductor import compile_fx

    compile_fx.view_to_reshape(module)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(module, inputs)
    with compile_fx.V.set_fake_mode(fake_mode):
        compile_fx.post_grad_passes(module, is_inference=False)
    module.recompile()
    names = [str(node.target) for node in module.graph.nodes]
    fused = sum(name.startswith("symm_mem.fused_") for name in names)
    plain = sum(name.startswith("_c10d_functional.") and "wait" not in name for name in names)
    print(f"{fused} collectives fused, {plain} plain", flush=True)
    return make_boxed_func(module.forward)
