"""Tokens on disk, and a corpus made of many such files.

Files are read, not memory-mapped: a map of a file that has been cut short kills the process with SIGBUS.
"""

import bisect
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchtitan.data.row import Row
from torchtitan.errors import UserError
from torchtitan.utils.files import refuse_lfs_pointer

# Checkpoints hold digests, so these three must not change.
_SCANNED_TOKENS = 1 << 26  # a longer token file is sampled at the start, and checked as it is read
_SAMPLES, _SAMPLE_TOKENS = 16, 1 << 16


class FileStamp(NamedTuple):
    """What the file system changes when a file is written or replaced."""

    size: int
    modified: int
    changed: int

    @staticmethod
    def of(status: os.stat_result) -> "FileStamp":
        return FileStamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def read_range(descriptor: int, start: int, stop: int) -> bytes:
    """These bytes, or fewer at the end of the file."""
    content = b""
    while start < stop and (more := os.pread(descriptor, stop - start, start)):
        content, start = content + more, start + len(more)
    return content


@dataclass
class TokenShard:
    """A file of tokens: a .npy file of the user's, or an entry of the cache."""

    path: Path
    dtype: str
    length: int
    digest: str = ""  # of the content, so that moved data is still the same data
    offset: int = 0
    has_text: bool = True
    skipped: int = 0
    first_skipped: str = ""  # the place and the reason
    stamp: FileStamp | None = None

    @property
    def size_in_bytes(self) -> int:
        return self.offset + self.length * np.dtype(self.dtype).itemsize

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        first, last = (self.offset + min(index, self.length) * np.dtype(self.dtype).itemsize for index in (start, stop))
        tokens = np.frombuffer(self._checked_bytes(first, last, vocab_size), self.dtype)
        if tokens.size and (tokens.max() >= vocab_size or (tokens.dtype.kind == "i" and tokens.min() < 0)):
            index = int(np.argmax((tokens >= vocab_size) | (tokens < 0)))
            raise UserError(
                f"{self.path}, index {start + index}: token {tokens[index]} is outside the vocabulary of "
                f"{vocab_size}. Set model.vocab_size, or the tokenizer that made this file."
            )
        return tokens

    def document_starts(self, start: int, tokens: np.ndarray) -> np.ndarray | None:
        """Which of these tokens, read from `start`, begin a document. None where the file does not say."""
        return None

    def files(self, start: int, stop: int) -> list[Path]:
        """The user's files that these tokens came from."""
        return [self.path]

    def _checked_bytes(self, start: int, stop: int, vocab_size: int) -> bytes:
        advice = "Put it back as it was, and run the same command again."
        try:
            descriptor = os.open(self.path, os.O_RDONLY)  # each time, to notice a file that was moved or replaced
            try:
                content, stamp = read_range(descriptor, start, stop), FileStamp.of(os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise UserError(f"{self.path} can no longer be read: {error.strerror}. {advice}") from None
        if len(content) < stop - start or (self.stamp not in (None, stamp) and not self._is_same(stamp, vocab_size)):
            raise UserError(f"{self.path} changed while the run was reading it. {advice}")
        self.stamp = stamp
        return content

    def _is_same(self, stamp: FileStamp, vocab_size: int) -> bool:
        """Whether the tokens are still the same under a new stamp, as after chmod or a backup's hard link."""
        if not (self.digest and self.stamp and stamp.size == self.stamp.size):
            return False
        if self.length > _SCANNED_TOKENS and stamp.modified != self.stamp.modified:
            return False  # a sample cannot clear a file that was written to
        try:
            return token_file(self.path, vocab_size) == replace(self, stamp=stamp)
        except UserError:
            return False


def token_header(path: Path) -> TokenShard:
    """A .npy file with no digest yet."""
    try:
        refuse_lfs_pointer(path)
        stamp, array = FileStamp.of(path.stat()), np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} cannot be mapped as a plain, uncompressed .npy file: {error}") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UserError(f"{path} must hold integers in one dimension, not {array.dtype} of shape {array.shape}.")
    return TokenShard(path, array.dtype.str, len(array), offset=array.offset, stamp=stamp)


def token_file(path: Path, vocab_size: int) -> TokenShard:
    shard, digest = token_header(path), hashlib.sha256()
    stride = _SAMPLE_TOKENS if shard.length <= _SCANNED_TOKENS else shard.length // _SAMPLES
    for start in range(0, shard.length, stride):
        digest.update(shard.read(start, start + _SAMPLE_TOKENS, vocab_size).astype("<u4").data)
    return replace(shard, digest=digest.hexdigest()[:32])


class Corpus:
    """The tokens of several shards joined end to end, or a stretch of them."""

    def __init__(self, shards: Sequence[TokenShard], vocab_size: int, span: range | None = None) -> None:
        self.shards = [shard for shard in shards if shard.length]
        self.vocab_size = vocab_size
        self._starts = [0, *itertools.accumulate(shard.length for shard in self.shards)]
        self.span = range(self._starts[-1]) if span is None else span

    def __len__(self) -> int:
        return len(self.span)

    @property
    def digest(self) -> str:
        parts = [(shard.digest, shard.length) for shard in self.shards]
        return hashlib.sha256(repr((parts, self.span)).encode()).hexdigest()[:32]

    def split(self, last_share: float) -> tuple["Corpus", "Corpus"]:
        cut = len(self) - round(len(self) * last_share)
        first, last = (Corpus(self.shards, self.vocab_size, span) for span in (self.span[:cut], self.span[cut:]))
        return first, last

    def samples(self) -> Iterator[np.ndarray]:
        """About a million tokens from all over the corpus, or all of a smaller one."""
        count = -(-(len(self) - 1) // _SAMPLE_TOKENS)
        for index in sorted({sample * count // _SAMPLES for sample in range(_SAMPLES if count > 0 else 0)}):
            yield self.sequence(index, _SAMPLE_TOKENS)[:-1]

    def sequence(self, index: int, seq_len: int) -> np.ndarray:
        """One sequence: seq_len + 1 tokens, or fewer at the end. Neighbours share one, so each is predicted once."""
        return _joined([shard.read(start, stop, self.vocab_size) for shard, start, stop in self._parts(index, seq_len)])

    def row(self, index: int, seq_len: int) -> Row:
        """That sequence, with each token's document where the files mark documents in a way of their own."""
        tokens, begins = [], []
        for shard, start, stop in self._parts(index, seq_len):
            tokens.append(shard.read(start, stop, self.vocab_size))
            if (own := shard.document_starts(start, tokens[-1])) is not None:
                begins.append(own)
        if len(begins) < len(tokens):
            return Row(_joined(tokens))
        numbers = np.concatenate(begins).cumsum()
        return Row(_joined(tokens), numbers - numbers[0])

    def files(self, index: int, seq_len: int) -> list[Path]:
        """The user's files that this sequence came from, in order."""
        return [path for shard, start, stop in self._parts(index, seq_len) for path in shard.files(start, stop)]

    def _parts(self, index: int, seq_len: int) -> Iterator[tuple[TokenShard, int, int]]:
        """Each shard that holds some of a sequence, with where in the shard that starts and stops."""
        start = self.span.start + index * seq_len
        stop = min(start + seq_len + 1, self.span.stop)
        while start < stop:
            which = bisect.bisect_right(self._starts, start) - 1
            first, end = self._starts[which], min(stop, self._starts[which + 1])
            yield self.shards[which], start - first, end - first
            start = end


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=np.int64, casting="unsafe")
