"""Ranks compare results through the rendezvous store, which works where the back ends under test do not.

No wait here is without a limit.
"""

import json
import os
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from torchtitan.distributed.joining import local_store
from torchtitan.distributed.ranks import Ranks
from torchtitan.errors import JobError
from torchtitan.tools.check.findings import ranks_by_value, spell_ranks

T = TypeVar("T")
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 5  # for a rank to say that its own probe timed out
_NAMED_HOSTS = 4


class ProbeFailed(Exception):
    """Raised on all ranks alike, so they can go on to the next check together."""


def within(seconds: float, work: Callable[[], T]) -> T:
    """Runs work on a thread that is left behind if it hangs, as a dead mount or driver cannot be interrupted."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"no result within {seconds:g} s")
    return outcome.result()


class Meeting:
    def __init__(self, ranks: Ranks, timeout: float) -> None:
        self.ranks, self.timeout = ranks, timeout
        self._round = 0
        self._hosts: list[str] = []
        self.store = self._using_store(timeout, self._open_store)
        self._hosts = self._exchange(socket.gethostname(), timeout)

    def name(self, ranks: Iterable[int]) -> str:
        """Ranks with their hosts, such as "ranks 8-15 on node2"."""
        ranks = list(ranks)
        hosts = list(dict.fromkeys(self._hosts[rank] for rank in ranks)) if self._hosts else []
        more = f" and {len(hosts) - _NAMED_HOSTS} more" if len(hosts) > _NAMED_HOSTS else ""
        return spell_ranks(ranks) + (f" on {', '.join(hosts[:_NAMED_HOSTS])}{more}" if hosts else "")

    def ask(self, probe: Callable[[], T], fix: str) -> list[T]:
        """Runs a probe on every rank, and returns all results, which must be JSON. `fix` is for one that fails."""
        deadline = time.monotonic() + self.timeout + _GRACE_SECONDS
        try:
            answer = within(self.timeout, probe), None
        except Exception as failure:
            answer = None, str(failure).strip().split("\n")[0].rstrip(".") or repr(failure)  # type: ignore[assignment]
        results, errors = zip(*self._exchange(answer, deadline - time.monotonic()), strict=True)
        if failed := ranks_by_value(dict(enumerate(errors))):
            causes = (f"Failed for {self.name(ranks)}: {error}." for error, ranks in failed.items())
            raise ProbeFailed("\n".join([*causes, fix]))
        return list(results)

    def leave(self) -> None:
        """Rank 0 may host the store, so it goes last."""

        def wait_for_the_others() -> None:
            self.store.add("left", 1)
            while self.ranks.rank == 0 and self.store.add("left", 0) < self.ranks.world_size:
                time.sleep(_POLL_SECONDS)

        self._exchange(None, self.timeout)  # rank 0 has printed all by then; one rank's exit can end the others
        with suppress(TimeoutError, RuntimeError):
            within(_GRACE_SECONDS, wait_for_the_others)

    def _open_store(self) -> dist.Store:
        if (local := local_store(self.ranks)) is not None:
            return local
        # Told of other ranks, the store would wait for them itself, and could not say which are missing.
        limit = timedelta(seconds=self.timeout)
        store, _, _ = next(dist.rendezvous("env://", self.ranks.rank, world_size=1, timeout=limit))
        return dist.PrefixStore(f"check-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def _exchange(self, value: object, seconds: float) -> list[Any]:
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.ranks.world_size)]
        all_key, deadline = f"{self._round}/all", time.monotonic() + seconds

        def exchange() -> list[Any]:
            self.store.set(keys[self.ranks.rank], json.dumps(value))
            if self.store.add(f"{self._round}/count", 1) == len(keys):
                # The last to come packs the answers, which are much alike, so that each rank reads one small value.
                self.store.set(all_key, zlib.compress(b",".join(self.store.multi_get(keys))))  # type: ignore[arg-type]
            while not self.store.check([all_key]):
                if time.monotonic() > deadline:
                    self._refuse_missing(keys)
                time.sleep(_POLL_SECONDS)
            return list(json.loads(b"[%b]" % zlib.decompress(self.store.get(all_key))))

        return self._using_store(seconds, exchange)

    def _refuse_missing(self, keys: list[str]) -> None:
        if missing := [rank for rank, key in enumerate(keys) if not self.store.check([key])]:
            raise JobError(
                f"No answer from {self.name(missing)} within {self.timeout:g} s, so the check ends. See that every "
                "machine started the same command, and read its output; if it was only slow, raise --timeout."
            )

    def _using_store(self, seconds: float, work: Callable[[], T]) -> T:
        try:
            return within(seconds + _GRACE_SECONDS, work)
        except (TimeoutError, RuntimeError, ValueError) as error:
            address = f" at {os.environ['MASTER_ADDR']}" if "MASTER_ADDR" in os.environ else ""
            cause = str(error).split("\n")[0].rstrip(".")
            raise JobError(
                f"Rank {self.ranks.rank} cannot use the rendezvous store{address}: {cause}. See that rank 0 is "
                "running, and that this machine can reach MASTER_ADDR and MASTER_PORT."
            ) from None
