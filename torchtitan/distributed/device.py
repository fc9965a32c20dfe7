"""All that differs between a CPU and a GPU."""

import ctypes
import os
import platform
import resource
import socket
import sys
from collections.abc import Callable

import torch

from torchtitan._compat.settings import undo_later
from torchtitan.config.schema import DebugConfig
from torchtitan.distributed.ranks import Ranks
from torchtitan.utils.files import GIB
from torchtitan.utils.log import logger


def available_device_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def claim_device(ranks: Ranks) -> torch.device:
    if available_device_type() == "cpu":
        _keep_freed_memory()
        return torch.device("cpu")
    device = torch.device("cuda", ranks.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def gpu_identity(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def allow_shared_gpus(rank: int) -> None:
    """Let ranks share a GPU, which NCCL allows only if it takes them for different hosts."""
    logger.warning("Several ranks share a GPU. That is slow, and meant for tests.")
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{rank}"
    os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_IB_DISABLE="1")


def emulates_bfloat16(device: torch.device) -> bool:
    """Whether the GPU lacks native bfloat16, as a V100 or a T4 does."""
    return device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)


def _keep_freed_memory() -> None:
    """Keep glibc from handing large blocks back to the system, as every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        fastbin_limit, trim_threshold, most_mappings = 1, -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(most_mappings, 0)
        libc.mallopt(fastbin_limit, 0)  # small blocks left between freed tensors would keep those from merging
        libc.mallopt(trim_threshold, GIB)


def collective_backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"


def has_float32_output_gemm(device: torch.device) -> bool:
    """Whether `out_dtype=torch.float32` works on bfloat16 operands: with cuBLAS, from the A100 on."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8


def has_grouped_gemm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether F.grouped_mm is one kernel on this GPU. Elsewhere it loops over the groups."""
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def set_determinism(debug: DebugConfig) -> None:
    if debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        was_on = torch.are_deterministic_algorithms_enabled()
        undo_later(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
        torch.use_deterministic_algorithms(True, warn_only=debug.deterministic_warn_only)


def seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def mark_queued_work(device: torch.device) -> Callable[[], None]:
    """A function that any thread can call to wait for all that is queued on the current stream by now."""
    if device.type != "cuda":
        return lambda: None
    return torch.cuda.current_stream(device).record_event().synchronize


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / GIB


def allocator_figures(device: torch.device) -> dict[str, float]:
    """This rank's CUDA allocator, under upstream's tag names."""
    if device.type != "cuda":
        return {}
    stats, capacity = torch.cuda.memory_stats(device), torch.cuda.get_device_properties(device).total_memory
    figures = {"memory/num_alloc_retries": stats["num_alloc_retries"], "memory/num_ooms": stats["num_ooms"]}
    for kind in ("active", "reserved"):
        peak = stats[f"{kind}_bytes.all.peak"]
        figures |= {f"memory/max_{kind}(GiB)": peak / GIB, f"memory/max_{kind}(%)": 100 * peak / capacity}
    return figures
