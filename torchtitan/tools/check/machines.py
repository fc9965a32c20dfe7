"""Checks each rank's device, software, configuration, limits and speed, and the network between the ranks."""

import platform
import statistics
import time
import zlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist

from torchtitan.config.render import to_toml
from torchtitan.config.schema import Config
from torchtitan.distributed.device import collective_backend, device_name, select_device
from torchtitan.distributed.startup import (
    RankInfo,
    cluster_problems,
    configure_shared_gpus,
    descriptor_problem,
    descriptors_needed,
    raise_descriptor_limit,
)
from torchtitan.tools.check.probes import Finding, Prober, group_ranks_by_value
from torchtitan.utils.files import MEBIBYTE

_PACKAGES = ("torchtitan-toml", "torchdata", "numpy")

# A rank is slow below this fraction of a healthy rank's speed. Healthy CPU ranks vary far more than GPUs do.
_SLOW_FRACTION = {"cuda": 0.85, "cpu": 0.6}
_MATMUL_SIZE = {"cuda": 8192, "cpu": 256}
_ROUND_SECONDS = 0.15
_MIN_ROUNDS = 3
_MAX_ROUNDS = 15
_MAX_TIME_SLOTS = 8

_ALL_REDUCE_BYTES = {"cuda": 128 * MEBIBYTE, "cpu": 4 * MEBIBYTE}
_ALL_REDUCE_REPEATS = 3
_MIN_NCCL_BANDWIDTH = 5e9  # in bytes per second: slower than PCIe or InfiniBand, but faster than most TCP
_GLOO_FIX = "Set GLOO_SOCKET_IFNAME to the interface that connects the machines, and open the firewall between them."
_NCCL_FIX = "Run again with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME and NCCL_IB_HCA."


def check_devices(prober: Prober) -> Iterator[Finding]:
    """Also sets `prober.device`, which the speed and network checks then use."""

    def use_device() -> tuple[str, str]:
        device = select_device(prober.ranks)
        torch.ones(1, device=device).item()
        return str(device), device_name(device)

    results = prober.run(use_device, "Check the driver there with nvidia-smi, or leave that machine out.")
    devices = [torch.device(device) for device, _ in results]
    names = [name for _, name in results]
    listing = _list_by_value(prober, names)
    if len({device.type for device in devices}) > 1:
        fix = "Check their driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
        yield Finding("ERROR", f"{listing}\nSome ranks have no GPU, which would make the others hang. {fix}")
        return
    prober.device = devices[prober.ranks.rank]
    if len(set(names)) > 1:
        yield Finding("warning", f"{listing}\nEvery step waits for the slowest device. Use machines of one kind.")
    else:
        yield Finding("ok", listing)


def check_versions(prober: Prober) -> Iterator[Finding]:
    versions = prober.run(_versions, "Reinstall the environment there.")
    if len(set(versions)) > 1:
        fix = "Use the same environment on all machines."
        yield Finding("ERROR", f"{_list_by_value(prober, versions)}\nThe versions differ. {fix}")
    else:
        yield Finding("ok", versions[0])


def _versions() -> str:
    versions: dict[str, Any] = {"Python": ".".join(platform.python_version_tuple()[:2]), "torch": torch.__version__}
    for name in _PACKAGES:
        # A checkout that is not installed has no distribution, and so no version.
        if distribution := next(iter(metadata.distributions(name=name)), None):
            versions[name] = distribution.version
    if torch.cuda.is_available():
        nccl: Any = torch.cuda.nccl
        versions |= {"CUDA": torch.version.cuda, "NCCL": ".".join(map(str, nccl.version()))}
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def check_configuration(prober: Prober, config: Config) -> Iterator[Finding]:
    checksum = f"checksum {zlib.crc32(to_toml(config).encode()):08x}"
    checksums = prober.run(lambda: checksum, fix="")
    if len(set(checksums)) > 1:
        fix = "Compare what `torchtitan config` prints on each machine, and give all of them the same file and flags."
        yield Finding("ERROR", f"{_list_by_value(prober, checksums)}\nThe ranks' configurations differ. {fix}")
    else:
        yield Finding("ok", "The same on all ranks.")


def check_descriptors(prober: Prober) -> Iterator[Finding]:
    size = prober.ranks.world_size
    results = prober.run(lambda: (raise_descriptor_limit(size), descriptor_problem(size)), "Raise `ulimit -n`.")
    if problems := dict.fromkeys(problem for _, problem in results if problem):
        yield Finding("ERROR", "\n".join(problems))
    else:
        lowest = min(limit for limit, _ in results)
        yield Finding("ok", f"Each rank may open {lowest:,} files, and needs up to {descriptors_needed(size):,}.")


def _list_by_value(prober: Prober, values: Sequence[str]) -> str:
    """Returns a line for each distinct value, with the ranks that have it."""
    return "\n".join(f"{prober.describe(ranks)}: {value}" for value, ranks in group_ranks_by_value(values).items())


def check_speed(prober: Prober, dtype: torch.dtype) -> Iterator[Finding]:
    """Finds stragglers. One bad round proves nothing, so measuring continues while any rank's median looks slow."""
    device = prober.device
    # The CPU ranks of a machine run one after another. Together, they would measure how the OS divides the cores.
    time_slot = prober.ranks.local_rank % _MAX_TIME_SLOTS if device.type == "cpu" else 0
    fix = "Check that device, or leave its machine out."
    rounds: list[list[float]] = []  # FLOP/s, [round][rank]
    while len(rounds) < _MAX_ROUNDS:
        rounds.append(prober.run(lambda: _matmul_flops(device, dtype, time_slot), fix))
        speeds = _relative_speeds(rounds)
        slow_ranks = [rank for rank, speed in enumerate(speeds) if speed < _SLOW_FRACTION[device.type]]
        if len(rounds) >= _MIN_ROUNDS and not slow_ranks:
            break
    healthy = f"{statistics.median(map(_healthy_flops, rounds)) / 1e12:,.3g} TFLOP/s"
    if slow_ranks:
        lines = [
            f"{prober.describe([rank])} is slow: {speeds[rank]:.0%} of the others' {healthy}." for rank in slow_ranks
        ]
        fix = "Every step waits for the slowest rank. Look for other processes or throttling there, or leave it out."
        yield Finding("ERROR", "\n".join([*lines, fix]))
    else:
        yield Finding("ok", f"Matmuls run at {healthy} per rank. The slowest rank reaches {min(speeds):.0%} of that.")


def _healthy_flops(flops_by_rank: Sequence[float]) -> float:
    """Returns the upper quartile, which is still a healthy rank's speed when half of the machines are slow."""
    return sorted(flops_by_rank)[3 * len(flops_by_rank) // 4]


def _relative_speeds(rounds: Sequence[Sequence[float]]) -> list[float]:
    """Returns each rank's speed as a fraction of a healthy rank's, as the median over the rounds."""
    fractions = []  # [round][rank]
    for flops_by_rank in rounds:
        healthy = _healthy_flops(flops_by_rank)
        fractions.append([flops / healthy for flops in flops_by_rank])
    return [statistics.median(of_rank) for of_rank in zip(*fractions, strict=True)]


def _matmul_flops(device: torch.device, dtype: torch.dtype, time_slot: int) -> float:
    """Returns the average FLOP/s of a round. The best single matmul would miss a rank that is paused now and then."""
    time.sleep(time_slot * _ROUND_SECONDS)
    size = _MATMUL_SIZE[device.type]
    with torch.accelerator.device_index(device.index):
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        (matrix @ matrix)[0, 0].item()  # warm-up
        num_matmuls = 0
        started = time.perf_counter()
        while (seconds := time.perf_counter() - started) < _ROUND_SECONDS or not num_matmuls:
            (matrix @ matrix)[0, 0].item()
            num_matmuls += 1
    return num_matmuls * 2 * size**3 / seconds


def check_network(prober: Prober) -> Iterator[Finding]:
    """Checks that the ranks can reach each other with gloo and with NCCL, and measures the bandwidth."""
    device = prober.device
    size = prober.ranks.world_size
    if size == 1:
        yield Finding("ok", "A single rank needs no network. Set NGPU, or start under torchrun, to check more ranks.")
        return
    infos = prober.run(lambda: RankInfo.of_this_rank(device), "Check that every machine can resolve its own host name.")
    if problems := list(cluster_problems(infos)):
        yield Finding("ERROR", "\n".join([*problems, "The backends cannot be tested until that is fixed."]))
        return
    configure_shared_gpus(infos, prober.ranks.rank)

    prober.run(lambda: _connect_all_pairs(prober), _GLOO_FIX)
    bandwidth = min(prober.run(lambda: _all_reduce_bandwidth(torch.device("cpu")), _GLOO_FIX))
    yield Finding("ok", f"gloo connects every pair of the {size} ranks, and {_describe_bandwidth(bandwidth)}.")
    if device.type == "cuda":
        bandwidth = min(prober.run(lambda: _all_reduce_bandwidth(device), _NCCL_FIX))
        text = f"NCCL connects the {size} ranks, and {_describe_bandwidth(bandwidth)}."
        if bandwidth < _MIN_NCCL_BANDWIDTH:
            yield Finding("warning", f"{text} That is slow: NCCL may have fallen back to TCP. {_NCCL_FIX}")
        else:
            yield Finding("ok", text)


def _describe_bandwidth(bandwidth: float) -> str:
    return f"an all-reduce has a bus bandwidth of {bandwidth / 1e9:,.3g} GB/s"


def _connect_all_pairs(prober: Prober) -> None:
    rank = prober.ranks.rank
    size = prober.ranks.world_size
    # The backends get their own connection to the store. If they hung on the prober's, they would block it too.
    store = dist.PrefixStore("group", prober.store.clone())  # type: ignore[attr-defined]
    # This is longer than the prober waits, because on a timeout NCCL kills the process before the finding is printed.
    timeout = timedelta(seconds=prober.timeout + 60)
    with torch.accelerator.device_index(prober.device.index):
        backend = collective_backend(prober.device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    # An all-reduce would use only the links between neighbouring ranks.
    dist.all_to_all_single(torch.empty(size), torch.zeros(size))


def _all_reduce_bandwidth(device: torch.device) -> float:
    """Returns the bytes per second that each rank sends, which nccl-tests calls the bus bandwidth."""
    size = dist.get_world_size()
    num_bytes = _ALL_REDUCE_BYTES[device.type]
    seconds = []
    with torch.accelerator.device_index(device.index):
        values = torch.empty(num_bytes // 4, device=device)
        for _ in range(1 + _ALL_REDUCE_REPEATS):  # the first one also connects and synchronizes the ranks
            values.fill_(1)[0].item()
            started = time.perf_counter()
            dist.all_reduce(values)
            values[0].item()
            seconds.append(time.perf_counter() - started)
        if not values.eq(size).all():
            raise ArithmeticError("an all-reduce gave a wrong sum")
    return 2 * (size - 1) / size * num_bytes / min(seconds[1:])
