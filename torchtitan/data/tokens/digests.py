"""Computes the digests of token files, and remembers them so that only a run's first start has to read the files.

They are remembered in the token cache. Those of files in a bucket are also saved in checkpoints, because the machines
that resume such a run may have empty disks.
"""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypedDict, cast

from torchtitan.data.files.bucket import ObjectStamp, map_files
from torchtitan.data.files.discovery import format_paths
from torchtitan.data.tokens.cache import FORMAT_VERSION, cache_key
from torchtitan.data.tokens.corpus import TokenShard, stamp_of
from torchtitan.data.tokens.formats import TokenFile
from torchtitan.utils.files import MEBIBYTE, write_atomically
from torchtitan.utils.log import logger
from torchtitan.utils.store import once_each

_MAX_BATCHES = 128  # each batch costs every rank a few calls to the store
_MIN_REMOTE_BATCH = 16  # the files of a batch are read concurrently


class SavedDigest(TypedDict):
    """What a checkpoint records about a file in a bucket, under its URL."""

    digest: str
    etag: str
    key: str  # as in the token cache: it covers the URL, the size, the ETag and how the file is read


def add_digests(
    files: Sequence[TokenShard], vocab_size: int, cache_folder: Path, saved: dict[str, SavedDigest]
) -> None:
    """Sets the digest of each file, and updates `saved`. Ranks that see the same files share the hashing."""
    remote = [(file, _key(file, vocab_size), saved.get(str(file.path))) for file in files if file.is_remote]
    for file, key, record in remote:
        if record and record["key"] == key:
            file.digest = record["digest"]
    _hash_on_any_rank([file for file in files if not file.digest], vocab_size, cache_folder)

    replaced = []
    for file, key, record in remote:
        etag = cast(ObjectStamp, file.stamp).etag
        if record and record["etag"] != etag and record["digest"] == file.digest and not file.is_fully_hashed:
            replaced.append(file.path)
        saved[str(file.path)] = SavedDigest(digest=file.digest, etag=etag, key=key)
    if replaced:
        logger.warning(
            f"{format_paths(replaced)} was uploaded again since the checkpoint. It counts as the same data, because "
            "its length and its sampled tokens are unchanged, but a file this large is not compared in full."
        )


def _hash_on_any_rank(files: Sequence[TokenShard], vocab_size: int, cache_folder: Path) -> None:
    def digests_of(batch: Sequence[TokenShard]) -> list[str]:
        by_path = {file.path: file for file in batch}
        paths = [file.path for file in batch]
        return map_files(lambda path: _cached_digest(by_path[path], vocab_size, cache_folder), paths)

    min_size = _MIN_REMOTE_BATCH if any(file.is_remote for file in files) else 1
    batch_size = max(min_size, -(-len(files) // _MAX_BATCHES))
    batches = [files[start : start + batch_size] for start in range(0, len(files), batch_size)]
    results = once_each({repr((index, batch)): partial(digests_of, batch) for index, batch in enumerate(batches)})
    for file, digest in zip(files, itertools.chain(*results), strict=True):
        file.digest = digest


def _key(file: TokenShard, vocab_size: int) -> str:
    """Changes whenever the file's digest could, or the outcome of the checks that come with hashing it."""
    inputs = [str(file.path.resolve()), file.stamp, vocab_size]
    if not file.offset:  # without a header of its own, the same file can be read as another dtype
        inputs.append(file.dtype)
    if isinstance(file, TokenFile) and file.loss_mask:  # hashing the tokens also checks their mask
        inputs.append(stamp_of(file.loss_mask.path))
    return cache_key(*inputs)


def _cached_digest(file: TokenShard, vocab_size: int, cache_folder: Path) -> str:
    """The digest of a large file is cached as KEY.tokens.digest."""
    if file.size_in_bytes < MEBIBYTE:
        return file.content_digest(vocab_size)
    path = cache_folder / f"{_key(file, vocab_size)}.tokens.digest"
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(path.read_bytes())["digest"]
    digest = file.content_digest(vocab_size)
    with suppress(OSError):  # token files must work without a writable cache
        cache_folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, "digest": digest}).encode())
    return digest
