"""Runs a function (a probe) on every rank and collects the results, even if it fails or hangs on some ranks.

Results travel through the rendezvous store, which still works when gloo or NCCL does not. Every wait has a timeout.
"""

import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, TypeVar

import torch
import torch.distributed as dist

from torchtitan.distributed.ranks import Ranks, format_ranks
from torchtitan.distributed.startup import local_store
from torchtitan.errors import JobError
from torchtitan.utils.store import JobStore, MissingRanksError
from torchtitan.utils.threads import DaemonThreads

T = TypeVar("T")

_GRACE_SECONDS = 5  # extra time for a rank to report that its own probe timed out
_MAX_HOSTS_SHOWN = 4


@dataclass(frozen=True)
class Finding:
    """One entry in the check's output."""

    level: Literal["ok", "warning", "ERROR"]
    text: str  # for a warning or an error, it ends with the fix


class ProbeError(Exception):
    """A probe failed on some rank. Every rank raises this, so they all continue with the next check together."""


class Prober:
    """This rank's connection to the others. Creating one, `run` and `close` are collective."""

    def __init__(self, ranks: Ranks, timeout: float) -> None:
        self.ranks = ranks
        self.timeout = timeout
        self.device = torch.device("cpu")  # becomes this rank's GPU once all ranks are known to have one
        self.store = self._store_operation(timeout, self._open_store)
        self._job_store = JobStore(self.store, ranks.rank, ranks.world_size)
        self._hosts: list[str] = []  # empty while they are gathered, when `describe` may be needed already
        self._hosts = self._all_gather(socket.gethostname(), timeout)

    def run(self, probe: Callable[[], T], fix: str) -> list[T]:
        """Returns every rank's result of `probe`. If it fails on any rank, raises a ProbeError that ends with `fix`."""
        deadline = time.monotonic() + self.timeout + _GRACE_SECONDS
        result = failure = None
        try:
            result = call_with_timeout(self.timeout, probe)
        except Exception as error:
            failure = _first_line(error) or repr(error)
        results, failures = zip(*self._all_gather((result, failure), deadline - time.monotonic()), strict=True)
        if failed := group_ranks_by_value(failures):
            causes = [f"Failed for {self.describe(ranks)}: {message}." for message, ranks in failed.items()]
            raise ProbeError("\n".join([*causes, fix]))
        return list(results)

    def describe(self, ranks: Sequence[int]) -> str:
        """Formats ranks together with their hosts, as in "ranks 8-15 on node2"."""
        if not self._hosts:
            return format_ranks(ranks)
        hosts = list(dict.fromkeys(self._hosts[rank] for rank in ranks))
        more = f" and {len(hosts) - _MAX_HOSTS_SHOWN} more" if len(hosts) > _MAX_HOSTS_SHOWN else ""
        return f"{format_ranks(ranks)} on {', '.join(hosts[:_MAX_HOSTS_SHOWN])}{more}"

    def close(self) -> None:
        # Wait until rank 0 has printed everything, because one rank's exit can make the launcher kill the others.
        self._all_gather(None, self.timeout)
        with suppress(TimeoutError, RuntimeError):
            call_with_timeout(_GRACE_SECONDS, lambda: self._job_store.leave(_GRACE_SECONDS))

    def _open_store(self) -> dist.Store:
        if (local := local_store(self.ranks)) is not None:
            return local
        # Given the real world size, the store would wait for all ranks itself, and could not say which are missing.
        timeout = timedelta(seconds=self.timeout)
        store, _, _ = next(dist.rendezvous("env://", self.ranks.rank, world_size=1, timeout=timeout))
        return dist.PrefixStore(f"check-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def _all_gather(self, value: T, timeout: float) -> list[T]:
        try:
            return self._store_operation(timeout, lambda: self._job_store.all_gather(value, timeout))
        except MissingRanksError as error:
            raise JobError(
                f"No answer from {self.describe(error.ranks)} within {self.timeout:g} s, so the check ends. Make sure "
                "that every machine started the same command, and read its output. If it was only slow, increase "
                "--timeout."
            ) from None

    def _store_operation(self, timeout: float, operation: Callable[[], T]) -> T:
        try:
            return call_with_timeout(timeout + _GRACE_SECONDS, operation)
        except (TimeoutError, RuntimeError, ValueError) as error:
            address = f" at {os.environ['MASTER_ADDR']}" if "MASTER_ADDR" in os.environ else ""
            raise JobError(
                f"Rank {self.ranks.rank} cannot use the rendezvous store{address}: {_first_line(error)}. Make sure "
                "that rank 0 is running, and that this machine can reach MASTER_ADDR and MASTER_PORT."
            ) from None


def call_with_timeout(seconds: float, function: Callable[[], T]) -> T:
    """Calls `function` on a thread that is abandoned if it hangs, as a dead mount or driver cannot be interrupted."""
    future = DaemonThreads().submit(function)
    if not wait([future], seconds).done:
        raise TimeoutError(f"no result within {seconds:g} s")
    return future.result()


def group_ranks_by_value(values: Iterable[str | None]) -> dict[str, list[int]]:
    """Takes one value per rank, and maps each distinct value other than None to the ranks that have it."""
    groups: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        if value is not None:
            groups.setdefault(value, []).append(rank)
    return groups


def _first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0].rstrip(".")
