"""Initializes the default process group, after checking for problems that would otherwise make the job hang."""

import ipaddress
import itertools
import os
import resource
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from torchtitan.config.schema import CommConfig
from torchtitan.distributed.device import collective_backend, gpu_uuid, select_device
from torchtitan.distributed.failures import timeout_error
from torchtitan.distributed.ranks import LAUNCH_FOLDER, Ranks, format_ranks
from torchtitan.errors import refuse
from torchtitan.utils.log import logger
from torchtitan.utils.store import JobStore, MissingRanksError

_BOOT_ID_FILE = Path("/proc/sys/kernel/random/boot_id")
_MAX_HOSTS_SHOWN = 8

# Gloo keeps a socket to each peer in the default group, the host group and the checkpoint group. NCCL opens some too.
_DESCRIPTORS_PER_PEER = 4
_OTHER_DESCRIPTORS = 512
_REQUESTED_DESCRIPTORS = 1 << 16

_job_store: dist.Store | None = None  # kept until the process exits, because rank 0 may be its server
_run_numbers = itertools.count()


@contextmanager
def process_group(ranks: Ranks, comm: CommConfig, dump_folder: Path) -> Iterator[torch.device]:
    """Initializes the default process group, unless the caller already has, and yields this rank's device."""
    device = select_device(ranks)
    if dist.is_initialized():
        yield device
        return
    if device.type == "cuda" and ranks.world_size > 1:
        enable_flight_recorder(comm, dump_folder)
    if problem := descriptor_problem(ranks.world_size):
        logger.warning(problem)
    use_loopback_on_one_machine(ranks)
    timeout = timedelta(seconds=comm.init_timeout_seconds)
    store = _store_for_new_run(ranks, timeout)
    if ranks.world_size > 1:
        _check_cluster(store, ranks, device, comm.init_timeout_seconds)
    dist.init_process_group(
        collective_backend(device), store=store, rank=ranks.rank, world_size=ranks.world_size, timeout=timeout
    )
    try:
        yield device
    except BaseException:
        # Other ranks may be stuck in a collective, and destroying the group would wait for them.
        if ranks.world_size == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def local_store(ranks: Ranks) -> dist.Store | None:
    """Returns the rendezvous store for a single rank or for our launcher, or None if ranks connect to MASTER_ADDR."""
    if ranks.world_size == 1:
        return dist.HashStore()
    if LAUNCH_FOLDER in os.environ:
        return dist.FileStore(str(Path(os.environ[LAUNCH_FOLDER], "rendezvous")), ranks.world_size)
    return None


def _store_for_new_run(ranks: Ranks, timeout: timedelta) -> dist.Store:
    """One process can build several trainers. Each gets a key prefix, so that it reads no earlier one's addresses."""
    global _job_store
    if ranks.world_size == 1:
        return dist.HashStore()
    if _job_store is None:
        _job_store = local_store(ranks)
    if _job_store is None:
        _job_store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    return dist.PrefixStore(f"run-{next(_run_numbers)}", _job_store)


@dataclass(frozen=True)
class RankInfo:
    """Where a rank runs. Ranks exchange this before they create any process group."""

    host: str
    boot_id: str  # tells apart cloned machines that have the same host name
    gpu: str | None  # its UUID
    loopback_problem: str | None

    @staticmethod
    def of_this_rank(device: torch.device) -> "RankInfo":
        boot_id = _BOOT_ID_FILE.read_text() if _BOOT_ID_FILE.exists() else ""
        return RankInfo(socket.gethostname(), boot_id, gpu_uuid(device), loopback_problem())


def _check_cluster(store: dist.Store, ranks: Ranks, device: torch.device, timeout_seconds: int) -> None:
    job_store = JobStore(dist.PrefixStore("startup", store), ranks.rank, ranks.world_size)
    try:
        infos = job_store.all_gather(RankInfo.of_this_rank(device), timeout_seconds)
    except MissingRanksError as error:
        missing = format_ranks(error.ranks).capitalize()
        raise timeout_error(missing, "comm.init_timeout_seconds", timeout_seconds) from None
    if problems := list(cluster_problems(infos)):
        job_store.leave(timeout_seconds)
        refuse(problems)
    configure_shared_gpus(infos, ranks.rank)


def cluster_problems(infos: Sequence[RankInfo]) -> Iterator[str]:
    """Yields the reasons why these ranks could not form a working process group."""
    without_gpu = [info for info in infos if info.gpu is None]
    if 0 < len(without_gpu) < len(infos):
        yield (
            f"{len(without_gpu)} of {len(infos)} ranks find no GPU, on {_host_names(without_gpu)}. Check nvidia-smi "
            "and CUDA_VISIBLE_DEVICES there, or leave those machines out."
        )
    machines = {(info.host, info.boot_id) for info in infos}
    unreachable = [info for info in infos if info.loopback_problem]
    if unreachable and len(machines) > 1:
        yield f"{unreachable[0].loopback_problem} Affected hosts: {_host_names(unreachable)}."


def _host_names(infos: Iterable[RankInfo]) -> str:
    hosts = sorted({info.host for info in infos})
    return ", ".join(hosts[:_MAX_HOSTS_SHOWN]) + (" and more" if len(hosts) > _MAX_HOSTS_SHOWN else "")


def configure_shared_gpus(infos: Sequence[RankInfo], rank: int) -> None:
    """NCCL lets two ranks use one GPU only if it takes them for different hosts, so in that case we make it."""
    # Compare UUIDs rather than count the devices, because torchrun and Slurm can show each rank only its own GPU.
    gpus = [(info.host, info.gpu) for info in infos if info.gpu]
    if len(set(gpus)) < len(gpus):
        logger.warning("Several ranks share a GPU. That is slow, and meant for tests.")
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{rank}"
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_IB_DISABLE="1")


def use_loopback_on_one_machine(ranks: Ranks) -> None:
    """Keeps the sockets of a single-machine job off the network."""
    if ranks.local_size != ranks.world_size:
        return
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def loopback_problem() -> str | None:
    """Returns advice if gloo would listen on a loopback address. That matters only in a job on several machines."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    address = _default_gloo_address()
    if not ipaddress.ip_address(address).is_loopback:
        return None
    interfaces = ", ".join(name for _, name in socket.if_nameindex() if name != "lo")
    return (
        f"The host name {socket.gethostname()} resolves to {address}, so gloo listens where other machines cannot "
        f"reach it. Set GLOO_SOCKET_IFNAME to the interface that connects them (here: {interfaces}), or correct "
        "/etc/hosts."
    )


def _default_gloo_address() -> str:
    """Unless an interface is named, gloo listens on the first address of the host name that it can bind."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return str(address[0])
    return "127.0.0.1"


def descriptors_needed(world_size: int) -> int:
    return _DESCRIPTORS_PER_PEER * world_size + _OTHER_DESCRIPTORS


def raise_descriptor_limit(world_size: int) -> int:
    """Raises this process's soft limit on open files, up to the hard limit, and returns the new soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(_REQUESTED_DESCRIPTORS, descriptors_needed(world_size))
    if soft == resource.RLIM_INFINITY:
        return wanted
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    soft = max(soft, allowed)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


def descriptor_problem(world_size: int) -> str | None:
    """Raises the limit on open files, and returns advice if it is still too low for a job of this size."""
    limit = raise_descriptor_limit(world_size)
    needed = descriptors_needed(world_size)
    if limit >= needed:
        return None
    return (
        f"A process on {socket.gethostname()} may open {limit:,} files, but each of {world_size:,} ranks can need "
        f"{needed:,}. Raise the hard limit (ulimit -Hn): LimitNOFILE for systemd, or --ulimit nofile for a container."
    )


def enable_flight_recorder(comm: CommConfig, dump_folder: Path) -> None:
    """Makes each rank write its last NCCL collectives to a file on a timeout. Call it before creating a group."""
    folder = dump_folder / comm.save_traces_folder
    with suppress(OSError):  # an unwritable dump folder is reported later, when the run locks it
        folder.mkdir(parents=True, exist_ok=True)
    for name, value in flight_recorder_environment(comm.trace_buf_size, folder / comm.save_traces_file_prefix).items():
        os.environ.setdefault(name, value)
    # torchrun sets mode 1, which aborts the communicators that the recorder has to read. Mode 3 only exits.
    variable = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    if comm.trace_buf_size and os.environ.get(variable) == "1":
        logger.info(f"{variable} is 3 in place of torchrun's 1, for the flight recorder.")
        os.environ[variable] = "3"


def flight_recorder_environment(num_entries: int, file_prefix: Path) -> dict[str, str]:
    return {
        "TORCH_FR_BUFFER_SIZE": str(num_entries),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1" if num_entries else "0",
        "TORCH_FR_DUMP_TEMP_FILE": os.fspath(file_prefix),
    }
