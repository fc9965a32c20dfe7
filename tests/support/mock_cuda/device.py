"""The Python side of the mock: `torch.cuda` for an H100, and the kernels that only CUDA has. hook.py imports it."""

import ctypes
import os
import sys
from collections import defaultdict
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support import mock_cuda
from tests.support.mock_cuda import streams

H100 = {
    **{"name": "Mock H100", "gcnArchName": "", "major": 9, "minor": 0, "total_memory": 85 * 10**9},
    **{"multi_processor_count": 132, "regs_per_multiprocessor": 65536, "warp_size": 32, "L2_cache_size": 50 << 20},
    **{"max_threads_per_multi_processor": 2048, "max_threads_per_block": 1024, "shared_memory_per_block": 49152},
    **{"shared_memory_per_block_optin": 232448, "shared_memory_per_multiprocessor": 233472},
}
initialized_in = None  # the process that first asked for CUDA


def _initialize():
    """As with the real driver, a child that is forked after the first use of CUDA cannot use it."""
    global initialized_in
    if initialized_in not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    initialized_in = os.getpid()


def _is_available():
    global initialized_in
    if not sys._getframe(1).f_globals["__name__"].startswith("torch."):  # torch's own modules ask on being imported
        initialized_in = initialized_in or os.getpid()
    return os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def _returning(value):
    return lambda *args, **kwargs: value


def _install_torch_cuda():
    vars(torch.cuda).update(
        _initialized=True,
        _is_in_bad_fork=_returning(False),
        _exchange_device=_returning(0),
        _maybe_exchange_device=_returning(0),
        is_available=_is_available,
        set_device=lambda device: _initialize(),
        device_count=lambda: int(os.environ.get("CUDA_VISIBLE_DEVICES") != ""),
        current_device=_returning(0),
        # Each process has a card of its own.
        get_device_properties=lambda device=None: SimpleNamespace(**H100, uuid=f"GPU-{os.getpid()}"),
        get_device_capability=lambda device=None: (H100["major"], H100["minor"]),
        get_device_name=_returning(H100["name"]),
        is_bf16_supported=_returning(True),
        is_current_stream_capturing=_returning(False),
        # The CPU's generator serves both devices.
        manual_seed=_returning(None),
        manual_seed_all=_returning(None),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=_returning(None),
        # No memory is counted.
        max_memory_allocated=_returning(0),
        memory_stats=_returning(defaultdict(int)),
        reset_peak_memory_stats=_returning(None),
        empty_cache=_returning(None),
        synchronize=_returning(None),
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.use_stream,
        current_stream=streams.current_stream,
        default_stream=_returning(streams.COMPUTE_STREAM),
    )
    torch.Tensor.record_stream = _returning(None)
    # A kernel relabels its tensors while it runs, so threads cannot share one. The initializer's would.
    torch.get_num_threads = _returning(1)


def _install_storage_resize():
    resize_on_host, library = torch.UntypedStorage.resize_, ctypes.CDLL(str(mock_cuda.library()))

    def resize_(storage, size):
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    torch.UntypedStorage.resize_ = resize_


def _install_float32_output_gemms():
    """The CPU has no kernel for `out_dtype`. A product of two bfloat16 values is exact in float32."""

    def mm(left, right, out_dtype):
        assert left.dtype == right.dtype and out_dtype in (left.dtype, torch.float32)
        return left.to(out_dtype) @ right.to(out_dtype)

    def addmm_out(total, left, right, out_dtype, *, beta=1, alpha=1, out):
        assert out.dtype == out_dtype and total.dtype in (out_dtype, left.dtype)
        product = alpha * mm(left, right, out_dtype)
        return out.copy_(product + beta * total if beta else product)

    torch.library.impl("aten::mm.dtype", "CUDA", mm)
    torch.library.impl("aten::addmm.dtype_out", "CUDA", addmm_out)


def _use_gloo_for_nccl():
    """The backend is "cpu:gloo,cuda:gloo" and not "gloo", so the product leaves out its shortcuts for CPU ranks."""
    init_process_group, make_group = dist.init_process_group, dist.distributed_c10d._new_process_group_helper

    def init_with_gloo(backend=None, *args, **kwargs):
        return init_process_group(backend and backend.replace("nccl", "gloo"), *args, **kwargs)

    def make_group_with_default_backend(*args, **kwargs):
        group, store = make_group(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup) and "gloo" in dist.get_backend(group):
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)  # or torch warns at the end
        return group, store

    dist.init_process_group = init_with_gloo
    dist.distributed_c10d._new_process_group_helper = make_group_with_default_backend


def _reroute_inductor():
    """Inductor's kernels cannot run, so its graphs run operation by operation. Importing sm90 also compiles them."""
    compile = torch.compile

    def compile_for_mock(function=None, *, backend="inductor", **options):
        if backend == "inductor":
            backend = "sm90" if f"{mock_cuda.__name__}.sm90" in sys.modules else "aot_eager_decomp_partition"
        return compile(function, backend=backend, **options)

    torch.compile = compile_for_mock


_install_torch_cuda()
_install_storage_resize()
_install_float32_output_gemms()
_use_gloo_for_nccl()
_reroute_inductor()
