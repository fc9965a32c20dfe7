"""The driver for any fsspec file system other than S3.

It promises less. A streamed write has a deadline for each block but is not retried, and a conditional write is only as
atomic as the file system makes it.
"""

import asyncio
import errno
import functools
import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

import fsspec

from torchtitan.errors import UserError
from torchtitan.utils.files import MEBIBYTE
from torchtitan.utils.remote.retries import describe, gather, retry, run
from torchtitan.utils.remote.url import Block, Info, Url, changed_error
from torchtitan.utils.threads import DaemonThreads

T = TypeVar("T")

_BLOCK_BYTES = 16 * MEBIBYTE
_CONCURRENT_DELETES = 64
_NETWORK_ERRNOS = (None, errno.EIO, errno.EBUSY, errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
_LASTING = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES, FileExistsError: errno.EEXIST}


def _resolve(url: Url) -> tuple[Any, str]:
    try:
        return fsspec.url_to_fs(str(url), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UserError(f"No fsspec driver for {url.protocol}:// can be loaded: {describe(error)}.") from None


def _as_lasting(error: Exception) -> OSError | None:
    for kind, number in _LASTING.items():
        if isinstance(error, kind):
            return OSError(number, os.strerror(number))
    if isinstance(error, OSError) and error.errno not in _NETWORK_ERRNOS and not isinstance(error, ConnectionError):
        return error
    if isinstance(error, (NotImplementedError, TypeError, ValueError)):
        return OSError(errno.ENOTSUP, f"The fsspec driver failed with {error!r}")
    return None


def _in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(DaemonThreads().submit(function))


async def _request(url: Url, function: Callable[[], T]) -> T:
    return await retry(url, lambda: _in_thread(function), _as_lasting)


def _once(url: Url, function: Callable[[], T]) -> T:
    """For a call that changes an open file. Further attempts only wait longer for the same call."""

    async def request() -> T:
        call = _in_thread(function)
        return await retry(
            url, lambda: asyncio.shield(call), lambda error: _as_lasting(error) or OSError(errno.EIO, describe(error))
        )

    return run(request())


def _info(url: Url, details: dict[str, Any]) -> Info:
    if details["type"] == "directory":
        return Info(url, is_dir=True)
    modified = details.get("mtime") or details.get("last_modified") or details.get("created")
    if isinstance(modified, datetime):  # a driver may give a number in listings, and a datetime for one object
        modified = modified.timestamp()
    return Info(url, details["size"], details.get("etag") or details.get("ETag") or f"{details['size']}-{modified}")


def stat(url: Url) -> Info:
    filesystem, path = _resolve(url)
    info = _info(url, run(_request(url, lambda: filesystem.info(path))))
    if info.is_dir:
        raise FileNotFoundError(errno.ENOENT, "A folder is not an object", str(url))
    return info


def scan(url: Url, recursive: bool, limit: int | None = None) -> list[Info]:
    filesystem, path = _resolve(url)
    prefix = f"{path.rstrip('/')}/"
    # A walk finds only files, so the empty folders that a real file system keeps are left out, as in a bucket.
    files = run(_request(url, lambda: filesystem.find(path, detail=True)))
    found = {}
    for name in (name for name in files if name.startswith(prefix)):
        relative = name.removeprefix(prefix)
        child = relative if recursive else relative.partition("/")[0]
        found[child] = _info(url / child, files[name] if child == relative else {"type": "directory"})
    return list(found.values())


def read(url: Url) -> bytes:
    return read_range(url, 0, stat(url).size, None)


def read_range(url: Url, first: int, stop: int, etag: str | None) -> bytes:
    filesystem, path = _resolve(url)
    blocks = []
    for offset in range(first, stop, _BLOCK_BYTES):
        call = functools.partial(filesystem.cat_file, path, start=offset, end=min(offset + _BLOCK_BYTES, stop))
        blocks.append(run(_request(url, call)))
    if etag and stat(url).etag != etag:
        raise changed_error(url)
    return b"".join(blocks)


def _make_parent(url: Url) -> None:
    filesystem, path = _resolve(url.parent)
    if "file" in filesystem.protocol:  # elsewhere this could create a bucket
        _once(url, lambda: filesystem.makedirs(path, exist_ok=True))


def write(url: Url, blocks: Iterable[Block]) -> str:
    filesystem, path = _resolve(url)
    _make_parent(url)
    # The asynchronous drivers are those of object stores, which can defer the commit. The others can rename.
    defers = filesystem.async_impl
    target = path if defers else f"{path.rpartition('/')[0]}/.{uuid.uuid4().hex}.tmp"
    file = _once(url, lambda: filesystem.open(target, "wb", autocommit=not defers))
    try:
        for view in (memoryview(block).cast("B") for block in blocks if memoryview(block).nbytes):
            for offset in range(0, len(view), _BLOCK_BYTES):
                _once(url, functools.partial(file.write, view[offset : offset + _BLOCK_BYTES]))
        _once(url, file.close)
        _once(url, file.commit if defers else lambda: filesystem.mv(target, path))
    except BaseException:
        with suppress(OSError):
            _once(url, file.discard if defers else lambda: (file.close(), filesystem.rm_file(target)))
        raise
    return stat(url).etag


def write_if(url: Url, data: bytes, etag: str | None) -> str:
    filesystem, path = _resolve(url)
    if etag:
        with suppress(FileNotFoundError):
            if stat(url).etag == etag:
                return write(url, [data])
        raise FileExistsError(errno.EEXIST, "The object changed while it was in use", str(url))
    _make_parent(url)
    _once(url, lambda: filesystem.pipe_file(path, data, mode="create"))
    return stat(url).etag


async def _delete(filesystem: Any, path: str, url: Url) -> None:
    with suppress(FileNotFoundError):
        await _request(url, lambda: filesystem.rm_file(path))


def delete(urls: Sequence[Url]) -> None:
    run(gather(_delete, [(*_resolve(url), url) for url in urls], _CONCURRENT_DELETES))
