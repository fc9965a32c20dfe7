"""Sets up a rank's device and memory management, and hides the differences between a CPU and a GPU."""

import ctypes
import gc
import os
import platform
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from torchtitan._compat.settings import call_on_restore
from torchtitan.config.schema import DebugConfig
from torchtitan.distributed.ranks import Ranks
from torchtitan.utils.files import GIB
from torchtitan.utils.log import logger

# Parameters of glibc's mallopt, from malloc.h.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def available_device_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def select_device(ranks: Ranks) -> torch.device:
    """Returns this rank's device, and makes it the current one."""
    if available_device_type() == "cpu":
        _keep_freed_memory()
        return torch.device("cpu")
    device = torch.device("cuda", ranks.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, since every step would then page them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_MXFAST, 0)  # small blocks cached between freed tensors would keep those from being merged
        libc.mallopt(_M_TRIM_THRESHOLD, GIB)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"


def gpu_uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def collective_backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def emulates_bfloat16(device: torch.device) -> bool:
    """Whether this is a GPU without native bfloat16, such as a V100 or a T4."""
    return device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)


def has_float32_output_gemm(device: torch.device) -> bool:
    """Whether a matmul of bfloat16 inputs supports `out_dtype=torch.float32`. It needs cuBLAS and an A100 or newer."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8


def has_grouped_gemm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether F.grouped_mm runs as one kernel on this GPU. Otherwise it loops over the groups."""
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def set_determinism(debug: DebugConfig) -> None:
    if debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        was_enabled = torch.are_deterministic_algorithms_enabled()
        was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        call_on_restore(torch.use_deterministic_algorithms, was_enabled, warn_only=was_warn_only)
        torch.use_deterministic_algorithms(True, warn_only=debug.deterministic_warn_only)


def seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def record_stream_event(device: torch.device) -> Callable[[], None]:
    """Returns a function that any thread can call to wait for the work queued on the current stream so far."""
    if device.type != "cuda":
        return lambda: None
    return torch.cuda.current_stream(device).record_event().synchronize


def peak_memory_gib(device: torch.device) -> float:
    """Returns the peak of allocated GPU memory or, on a CPU, the process's peak resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / GIB


def allocator_stats(device: torch.device) -> dict[str, float]:
    """Returns the statistics of this rank's CUDA allocator, under upstream torchtitan's metric names."""
    if device.type != "cuda":
        return {}
    stats = torch.cuda.memory_stats(device)
    capacity = torch.cuda.get_device_properties(device).total_memory
    metrics = {"memory/num_alloc_retries": stats["num_alloc_retries"], "memory/num_ooms": stats["num_ooms"]}
    for kind in ("active", "reserved"):
        peak = stats[f"{kind}_bytes.all.peak"]
        metrics[f"memory/max_{kind}(GiB)"] = peak / GIB
        metrics[f"memory/max_{kind}(%)"] = 100 * peak / capacity
    return metrics


@contextmanager
def manual_garbage_collection(interval: int, *, debug: bool) -> Iterator[Callable[[int], None]]:
    """Collects Python's garbage only every `interval` steps. Yields the function to call after each step.

    With automatic collection, each rank would pause at a different step, and every pause stalls all ranks.
    """

    def after_step(step: int) -> None:
        if debug:
            _collect_and_report_cycles()
        elif step % interval == 0:
            gc.collect()

    with ExitStack() as restore:
        restore.callback(gc.enable if gc.isenabled() else gc.disable)
        restore.callback(gc.unfreeze)
        gc.freeze()  # the objects that exist by now live for the whole run, so collections need not scan them
        gc.disable()
        yield after_step


def _collect_and_report_cycles() -> None:
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    if num_tensors := sum(issubclass(type(item), torch.Tensor) for item in gc.garbage):
        logger.warning(f"{num_tensors} tensors were kept alive by reference cycles.")
    gc.garbage.clear()
    gc.collect()
