"""The deadline and the retries of every request. Requests are coroutines on fsspec's event loop, which has a thread."""

import asyncio
import errno
import math
import os
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from torchtitan.errors import UserError
from torchtitan.utils.log import logger
from torchtitan.utils.remote.credentials import without_secrets
from torchtitan.utils.remote.url import DEFAULT_TIMEOUT_SECONDS, TIMEOUT_VARIABLE, Url

T = TypeVar("T")

_MAX_PAUSE_SECONDS = 10
_WARNING_INTERVAL_SECONDS = 30
_last_warning = -math.inf
_jitter = random.SystemRandom()  # differs between ranks, and leaves the run's seeded generator alone


class StorageTimeoutError(TimeoutError):
    """A subclass, because asyncio replaces a plain TimeoutError with a copy that has no filename."""


def timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(DEFAULT_TIMEOUT_SECONDS)
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise UserError(f"{TIMEOUT_VARIABLE} should be a positive number, not {text!r}.")
    return float(text)


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, get_loop())


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    future = start(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()  # after a KeyboardInterrupt


async def gather(function: Callable[..., Awaitable[T]], calls: Sequence[tuple], limit: int) -> list[T]:
    """Makes the calls, `limit` at a time. The first failure cancels the others."""
    results: dict[int, T] = {}
    remaining = enumerate(calls)

    async def work() -> None:
        for index, arguments in remaining:
            results[index] = await function(*arguments)

    workers = [asyncio.ensure_future(work()) for _ in range(min(limit, len(calls)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[index] for index in range(len(results))]


async def retry(url: Url, attempt: Callable[[], Awaitable[T]], as_lasting: Callable[[Exception], OSError | None]) -> T:
    """Repeats `attempt` until the timeout. `as_lasting` returns the error to raise at once, or None to try again."""
    seconds = timeout()
    deadline, pause, cause = time.monotonic() + seconds, 0.1, ""
    while True:
        try:
            # An upload can stall without any error, so one attempt must not use up all the time.
            return await asyncio.wait_for(attempt(), min(seconds / 3, deadline - time.monotonic()))
        except Exception as error:
            lasting = None if isinstance(error, asyncio.TimeoutError) else as_lasting(error)
            if not cause or time.monotonic() < deadline:  # an attempt that the deadline cut short says nothing
                cause = describe(error)
        # Raised out here, so that no traceback shows the driver's error, which may quote a credential.
        if lasting:
            raise OSError(lasting.errno, without_secrets(str(lasting.strerror)).rstrip("."), str(url))
        pause = min(2 * pause, _MAX_PAUSE_SECONDS, seconds / 10)
        if time.monotonic() + pause >= deadline:
            message = f"The storage kept failing for {seconds:g} s (comm.storage_timeout_seconds), last with {cause}"
            raise StorageTimeoutError(errno.ETIMEDOUT, message, str(url))
        _warn(f"Retrying a request for {url} after {cause}.")
        await asyncio.sleep(_jitter.uniform(pause / 2, pause))


def describe(error: Exception) -> str:
    text = " ".join(str(error.__cause__ if hasattr(error.__cause__, "response") else error).split())
    return f"{type(error).__name__} ({without_secrets(text)[:300]})" if text else "no answer in time"


def _warn(message: str) -> None:
    global _last_warning
    if time.monotonic() - _last_warning > _WARNING_INTERVAL_SECONDS:
        _last_warning = time.monotonic()
        logger.warning(message)
