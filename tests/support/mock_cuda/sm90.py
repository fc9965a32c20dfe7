"""After this import, torch.compile runs Inductor and Triton for an H100. It needs the mock device and Triton.

The kernels cannot run. On real tensors the graph that Inductor was given runs in their place, operation by operation.
On fake tensors the code that Inductor generated runs, and reports each launch to `on_launch`.
"""

import copy
from types import SimpleNamespace

import torch
import triton
from torch._functorch import config as autograd_config
from torch._inductor import compile_fx, config, graph, utils
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._subclasses.fake_tensor import FakeTensor
from triton.backends.compiler import GPUTarget

from tests.support.mock_cuda.device import H100

builds_binaries = True  # generating the code alone is several times faster
binaries = []  # each kernel's name, and what Triton compiled
sources = []  # each graph's generated Python and Triton


def on_launch(name, arguments):
    """Gets a kernel's name and its arguments by name. An observer replaces it."""


def _precompile(kernel, *args, **kwargs):
    if builds_binaries:
        name, binary = kernel.inductor_meta["kernel_name"], kernel._precompile_config(kernel.configs[0]).kernel
        assert binary.metadata.shared <= H100["shared_memory_per_block_optin"], f"{name} needs too much shared memory"
        binaries.append((name, binary))


def _launch(kernel, *args, **kwargs):
    on_launch(kernel.inductor_meta["kernel_name"], dict(zip(kernel.fn.arg_names, args, strict=False)))


def _empty_on_gpu(sizes, strides, dtype):
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")


def _reinterpret(tensor, sizes, strides, offset=0):
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)


def _compile_graph(module, example_inputs, **options):
    plain = torch.fx.GraphModule(module, copy.deepcopy(module.graph))  # Inductor rewrites the graph in place
    generated = compile_fx.compile_fx_inner(module, example_inputs, **options)
    call = getattr(generated, "current_callable", None)  # none where the graph has no operation
    # The generated code's helpers are C++ functions, which know neither the mock nor fake tensors.
    for code in PyCodeCache.modules:
        vars(code).update(empty_strided_cuda=_empty_on_gpu, reinterpret_tensor=_reinterpret)
        vars(code).update(dict.fromkeys(("copy_if_misaligned", "copy_misaligned"), lambda tensor: tensor))

    def run(inputs):
        if call is None or not any(isinstance(each, FakeTensor) for each in inputs):
            with torch.no_grad():
                return plain(*inputs)
        with torch.no_grad():
            return call(inputs)

    run._boxed_call = True
    return run


@torch._dynamo.register_backend
def sm90(module, example_inputs):
    return compile_fx.compile_fx(module, example_inputs, inner_compile=_compile_graph)


def _set_defaults(settings, **values):
    """An assignment would reach only this thread, and not the one that runs backward."""
    for name, value in values.items():
        settings._config[name].default = value


_TARGET = GPUTarget("cuda", 10 * H100["major"] + H100["minor"], H100["warp_size"])
triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: _TARGET, get_current_device=lambda: 0))
triton_helpers.set_driver_to_gpu = lambda: None
torch._C._cuda_getCurrentRawStream = lambda index: 0
triton_heuristics.CachingAutotuner.precompile = _precompile
triton_heuristics.CachingAutotuner.run = _launch
graph.GraphLowering.save_output_code = staticmethod(sources.append)
utils.copy_misaligned_inputs = lambda inputs, indices, mutated=None: ([], [])  # it reads addresses
_set_defaults(config, compile_threads=1, fx_graph_cache=False, use_static_cuda_launcher=False)
_set_defaults(config, size_asserts=False, alignment_asserts=False)
_set_defaults(autograd_config, enable_autograd_cache=False, graphsafe_rng_functionalization=False)
