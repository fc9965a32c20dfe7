"""Keeps a second job out of a bucket, which has no locks. Imports no torch.

The lease is a small object that its holder rewrites several times within each `seconds`. Every write is conditional on
the version that the writer saw last. Another job takes over if the lease is released, or if it has watched the object
stay unchanged for that long. So no two clocks are ever compared.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torchtitan.checkpoint.storage import RECORD_FORMAT_VERSION, parse_record
from torchtitan.errors import JobError, UserError
from torchtitan.utils.log import logger
from torchtitan.utils.remote import Url

_RENEWALS_PER_PERIOD = 6
_POLL_SECONDS = 0.5
_RELEASE_SECONDS = 10  # the longest that an outage delays the job's exit. The lease then expires instead


class Lease:
    def __init__(self, folder: Url) -> None:
        self.folder = folder
        self.url = folder / ".lease.json"
        self._id = uuid.uuid4().hex
        self.is_held = False
        self._etag: str | None = None  # of the version that this job saw or wrote last
        self._expiry: float | None = None  # of another job's lease, on our monotonic clock

    def wait(self) -> bool:
        """Wait a moment if another job's lease has yet to expire, and return whether it had."""
        try:
            etag = self.url.stat().etag
            record = parse_record(self.url, self.url.read_bytes())
        except FileNotFoundError:
            self._etag = None
            return False
        last_etag, self._etag = self._etag, etag
        if record["released"]:
            return False
        if self._expiry is None:
            self._expiry = time.monotonic() + record["seconds"]
            logger.warning(
                f"A job ({record['job']}) has the lease on {self.folder}. If that job was killed, this one continues "
                f"in {record['seconds']:g} s."
            )
        elif etag != last_etag:
            raise self._refusal(f" ({record['job']})")
        elif time.monotonic() >= self._expiry:
            return False
        time.sleep(min(_POLL_SECONDS, record["seconds"] / _RENEWALS_PER_PERIOD))
        return True

    @contextmanager
    def hold(self, seconds: float) -> Iterator[None]:
        while self.wait():
            pass
        try:
            self._write(seconds)
        except FileExistsError:
            raise self._refusal() from None
        self.is_held, self._expiry = True, None
        done = threading.Event()
        renewer = threading.Thread(target=self._renew, args=(seconds, done), name="lease", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            self.is_held = False
            done.set()
            renewer.join(_RELEASE_SECONDS)

    def require(self) -> None:
        """Raise unless this job still has the lease. It can lose it while it is suspended or cut off."""
        if not (self.is_held and self._is_ours()):
            raise JobError(f"This job has lost its lease on {self.folder}, so another job may be writing there.")

    def _is_ours(self) -> bool:
        try:
            return parse_record(self.url, self.url.read_bytes())["id"] == self._id
        except FileNotFoundError:
            return False

    def _renew(self, seconds: float, done: threading.Event) -> None:
        is_last = False
        while not is_last:
            is_last = done.wait(seconds / _RENEWALS_PER_PERIOD)
            with suppress(OSError, JobError):  # an outage or a lost lease ends the job at its next save
                # Not our own last etag, because a renewal that timed out may have arrived after all.
                self._etag = self.url.stat().etag
                if not self._is_ours():
                    return
                self._write(seconds, released=is_last)

    def _write(self, seconds: float, *, released: bool = False) -> None:
        record = {
            "format_version": RECORD_FORMAT_VERSION,
            "id": self._id,
            "job": f"process {os.getpid()} on {socket.gethostname()}",
            "seconds": seconds,
            "released": released,
            "nonce": uuid.uuid4().hex,  # an etag changes only with the content
        }
        content = json.dumps(record).encode()
        self._etag = self.url.update(content, self._etag) if self._etag else self.url.create(content)

    def _refusal(self, job: str = "") -> UserError:
        return UserError(f"Another job{job} is writing to {self.folder}. Stop it, or choose another checkpoint.folder.")
