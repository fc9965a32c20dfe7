"""Before any group is made, ranks tell one another where they run, so that a job that would hang is refused."""

import json
import socket
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from torchtitan.distributed.device import gpu_identity
from torchtitan.distributed.machine import loopback_problem
from torchtitan.distributed.ranks import Ranks

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # tells apart cloned machines that have one name
_HOSTS_SHOWN = 8


@dataclass(frozen=True)
class RankInfo:
    host: str
    boot_id: str
    gpu: str | None
    loopback_problem: str | None


def roll_call(store: dist.Store, ranks: Ranks, device: torch.device, timeout_seconds: int) -> list[RankInfo]:
    boot_id = _BOOT_ID.read_text() if _BOOT_ID.exists() else ""
    own = RankInfo(socket.gethostname(), boot_id, gpu_identity(device), loopback_problem())
    keys = [f"torchtitan/roll_call/{rank}" for rank in range(ranks.world_size)]
    store.set(keys[ranks.rank], json.dumps(asdict(own)))
    store.wait(keys, timedelta(seconds=timeout_seconds))
    answers = [RankInfo(**json.loads(answer)) for answer in store.multi_get(keys)]
    store.set(f"{keys[ranks.rank]}/heard", "")
    if ranks.rank == 0:  # it may hold the store, which would end with its refusal
        store.wait([f"{key}/heard" for key in keys], timedelta(seconds=timeout_seconds))
    return answers


def problems(answers: Sequence[RankInfo]) -> Iterator[str]:
    without_gpu = [answer for answer in answers if answer.gpu is None]
    if 0 < len(without_gpu) < len(answers):
        yield (
            f"{len(without_gpu)} of {len(answers)} ranks find no GPU, on {_hosts(without_gpu)}. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES there, or leave those machines out."
        )
    unreachable = [answer for answer in answers if answer.loopback_problem]
    if unreachable and len({(answer.host, answer.boot_id) for answer in answers}) > 1:
        yield f"{unreachable[0].loopback_problem} This holds for {_hosts(unreachable)}."


def any_share_a_gpu(answers: Sequence[RankInfo]) -> bool:
    """Whether two ranks have one GPU. A count cannot tell, as torchrun and Slurm can show each only its own."""
    gpus = [(answer.host, answer.gpu) for answer in answers if answer.gpu]
    return len(set(gpus)) < len(gpus)


def _hosts(answers: Iterable[RankInfo]) -> str:
    hosts = sorted({answer.host for answer in answers})
    return ", ".join(hosts[:_HOSTS_SHOWN]) + (" and more" if len(hosts) > _HOSTS_SHOWN else "")
