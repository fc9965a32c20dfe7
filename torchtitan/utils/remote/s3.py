"""The S3 driver. It makes single requests with s3fs's client, so that each is retried alone and none is cached."""

import asyncio
import errno
import functools
import io
import itertools
import os
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import fsspec.config

from torchtitan.errors import UserError
from torchtitan.utils.files import MEBIBYTE
from torchtitan.utils.remote.retries import gather, retry, run, start, timeout
from torchtitan.utils.remote.url import Block, Info, Url, changed_error

PART_BYTES = 16 * MEBIBYTE  # the most that one request carries
CONCURRENT_PARTS = 4  # aiohttp copies each one that it sends, so a write holds up to 9 parts
_KEYS_PER_DELETE = 1000  # S3's limit
_MAX_CONNECTIONS = 256
_MAX_SILENCE_SECONDS = 20
_TRANSIENT_STATUSES = (408, 429, 499)  # and 5xx
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "InternalError", "ConditionalRequestConflict", "OperationAborted")
_DAMAGED_UPLOAD_CODES = ("IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch")


@functools.cache
def connect(pid: int, seconds: float) -> Any:
    """One client for each process. A forked child keeps its parent's in this cache, as closing it would block."""
    try:
        import s3fs
    except ImportError:
        raise UserError('s3:// URLs need the s3 extra. In the checkout, run: pip install ".[s3]"') from None
    silence = min(_MAX_SILENCE_SECONDS, seconds / 4)
    options = fsspec.config.conf.get("s3", {}).get("config_kwargs", {}) | {
        "connect_timeout": silence,
        "read_timeout": silence,
        "retries": {"total_max_attempts": 1},
        "max_pool_connections": _MAX_CONNECTIONS,
    }
    filesystem = s3fs.S3FileSystem(config_kwargs=options, skip_instance_cache=True)
    filesystem.retries = 1
    return filesystem


def _split(url: Url) -> tuple[str, str]:
    bucket, _, key = url.path.partition("/")
    return bucket, key


def _as_lasting(url: Url, error: Exception) -> OSError | None:
    from botocore import exceptions

    if not isinstance(error.__cause__, exceptions.ClientError):
        if isinstance(error, exceptions.NoCredentialsError):
            return OSError(errno.EACCES, "Found no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        if isinstance(error, exceptions.ParamValidationError):
            return OSError(errno.EINVAL, "That is not a valid name for a bucket or an object")
        bad_settings = (exceptions.PartialCredentialsError, exceptions.ProfileNotFound, exceptions.ConfigParseError)
        if isinstance(error, bad_settings) or type(error) is ValueError:
            return OSError(errno.EINVAL, f"The S3 settings are not valid: {error}")
        return None  # the connection failed, or the response is damaged
    response = error.__cause__.response
    status, code = response["ResponseMetadata"]["HTTPStatusCode"], response["Error"].get("Code")
    answer = f"{code}: {response['Error'].get('Message')}".rstrip(".")
    if (status >= 500 and status != 501) or status in _TRANSIENT_STATUSES:
        return None
    if code in _TRANSIENT_CODES + _DAMAGED_UPLOAD_CODES:
        return None
    if code == "NoSuchBucket":  # no FileNotFoundError, which would pass for an empty folder
        return OSError(errno.ENXIO, f"The bucket {_split(url)[0]} does not exist")
    known = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST, 416: errno.ERANGE}
    number = known.get(status, errno.EIO)
    return OSError(number, f"{os.strerror(number)} ({answer})")


async def _request(url: Url, operation: str, **arguments: Any) -> dict[str, Any]:
    filesystem = connect(os.getpid(), timeout())
    bucket, key = _split(url)

    async def attempt() -> dict[str, Any]:
        # s3fs drops the arguments that an operation does not take, and adds the user's, such as for encryption.
        response = await filesystem._call_s3(operation, Bucket=bucket, Key=key, **arguments)
        if body := response.get("Body"):
            try:
                response["Body"] = await body.read()
            finally:
                body.close()
        return response

    return await retry(url, attempt, functools.partial(_as_lasting, url))


def stat(url: Url) -> Info:
    if not _split(url)[1]:
        raise FileNotFoundError(errno.ENOENT, "A bucket is not an object", str(url))
    head = run(_request(url, "head_object"))
    return Info(url, head["ContentLength"], head["ETag"])


def scan(url: Url, recursive: bool, limit: int | None = None) -> list[Info]:
    bucket, key = _split(url)
    root, found = Url(f"{url.protocol}://{bucket}"), []
    arguments: dict[str, Any] = {"Prefix": key and f"{key}/"} | ({} if recursive else {"Delimiter": "/"})
    if limit:
        arguments["MaxKeys"] = limit
    while True:
        page = run(_request(url, "list_objects_v2", **arguments))
        found += [Info(root / entry["Prefix"], is_dir=True) for entry in page.get("CommonPrefixes", ())]
        found += [
            Info(root / entry["Key"], entry["Size"], entry["ETag"])
            for entry in page.get("Contents", ())
            if not entry["Key"].endswith("/")  # web consoles mark folders with such objects
        ]
        if not page["IsTruncated"] or (limit and len(found) >= limit):
            return found
        arguments["ContinuationToken"] = page["NextContinuationToken"]


async def _get(url: Url, first: int, stop: int, etag: str | None) -> dict[str, Any]:
    try:
        response = await _request(url, "get_object", Range=f"bytes={first}-{stop - 1}")
    except OSError as error:
        if error.errno != errno.ERANGE:
            raise
        if etag:
            raise changed_error(url) from None
        return {"Body": b""}  # the range starts at or past the end
    if len(response["Body"]) > stop - first or (first and "ContentRange" not in response):
        raise OSError(errno.ENOTSUP, "The server ignores the range of a request", str(url))
    if etag and response["ETag"] != etag:
        raise changed_error(url)
    return response


def read_range(url: Url, first: int, stop: int, etag: str | None) -> bytes:
    parts = [(url, offset, min(offset + PART_BYTES, stop), etag) for offset in range(first, stop, PART_BYTES)]
    return b"".join(part["Body"] for part in run(gather(_get, parts, CONCURRENT_PARTS)))


def read(url: Url) -> bytes:
    head = run(_get(url, 0, PART_BYTES, None))
    if len(head["Body"]) < PART_BYTES:
        return head["Body"]
    size = int(head["ContentRange"].rpartition("/")[2])
    return head["Body"] + read_range(url, PART_BYTES, size, head["ETag"])


async def _commit(url: Url, writer: dict[str, str], operation: str, **arguments: Any) -> str:
    """Makes a request that cannot succeed twice. If its response was lost, the object's metadata shows who wrote it."""
    try:
        return (await _request(url, operation, Metadata=writer, **arguments))["ETag"]
    except (FileExistsError, FileNotFoundError):
        with suppress(FileNotFoundError):
            head = await _request(url, "head_object")
            if writer["writer"] in head["Metadata"].values():
                return head["ETag"]
        raise


def write_if(url: Url, data: bytes, etag: str | None) -> str:
    condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
    try:
        return run(_commit(url, {"writer": uuid.uuid4().hex}, "put_object", Body=data, **condition))
    except FileNotFoundError:
        raise FileExistsError(errno.EEXIST, "The object was deleted while it was in use", str(url)) from None


def part_size(number: int) -> int:
    """An upload has at most 10,000 parts. They grow in its second half, which makes room for about 1 TiB."""
    return PART_BYTES << max(0, (number - 1) // 1000 - 4)


def _parts(blocks: Iterable[Block]) -> Iterator[bytes]:
    """Copies the blocks into parts, so the caller may reuse a block's memory. Only the last part is not full."""
    part, number = io.BytesIO(), 1
    for block in blocks:
        view = memoryview(block)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        while view:
            view = view[part.write(view[: part_size(number) - part.tell()]) :]
            if part.tell() == part_size(number):
                yield part.getvalue()
                part, number = io.BytesIO(), number + 1
    if part.tell() or number == 1:
        yield part.getvalue()


def write(url: Url, blocks: Iterable[Block]) -> str:
    parts = _parts(blocks)
    part = next(parts)
    if len(part) < PART_BYTES:
        return run(_request(url, "put_object", Body=part))["ETag"]
    writer = {"writer": uuid.uuid4().hex}
    upload = run(_request(url, "create_multipart_upload", Metadata=writer))["UploadId"]
    running: deque[Future[dict[str, Any]]] = deque()
    etags = []
    try:
        for number in itertools.count(1):
            running.append(start(_request(url, "upload_part", UploadId=upload, PartNumber=number, Body=part)))
            if len(running) == CONCURRENT_PARTS:
                etags.append(running[0].result()["ETag"])
                running.popleft()
            if not (part := next(parts, b"")):
                break
        etags += [future.result()["ETag"] for future in running]
        listed = {"Parts": [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]}
        return run(_commit(url, writer, "complete_multipart_upload", UploadId=upload, MultipartUpload=listed))
    except BaseException:
        for future in running:
            future.cancel()
        with suppress(OSError, asyncio.TimeoutError):  # only briefly, as the storage may be what failed
            run(asyncio.wait_for(_request(url, "abort_multipart_upload", UploadId=upload), min(5, timeout() / 10)))
        raise


async def _delete_batch(urls: Sequence[Url]) -> None:
    by_key = {_split(url)[1]: url for url in urls}
    if len(by_key) > 1:
        listed = {"Objects": [{"Key": key} for key in by_key], "Quiet": True}
        response = await _request(urls[0], "delete_objects", Delete=listed)
        urls = [by_key[failure["Key"]] for failure in response.get("Errors", ())]
    for url in urls:  # alone, a key that failed is retried, or raises its own error
        with suppress(FileNotFoundError):
            await _request(url, "delete_object")


def delete(urls: Sequence[Url]) -> None:
    batches = [(urls[index : index + _KEYS_PER_DELETE],) for index in range(0, len(urls), _KEYS_PER_DELETE)]
    run(gather(_delete_batch, batches, CONCURRENT_PARTS))
