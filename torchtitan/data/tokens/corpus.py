"""Tokens on disk, and a corpus made of many such files.

Files are read, not memory-mapped: a map of a file that has been cut short kills the process with SIGBUS.
"""

import bisect
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchtitan.data.row import Row
from torchtitan.errors import UserError

# Checkpoints hold digests, so these three must not change.
_SCANNED_TOKENS = 1 << 26  # a longer token file is sampled at the start, and checked as it is read
_SAMPLES, _SAMPLE_TOKENS = 16, 1 << 16

ReadBytes = Callable[[int, int], bytes]
FindStarts = Callable[[int, np.ndarray], np.ndarray]  # as TokenShard.document_starts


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
    """A file of tokens: one of the user's, or an entry of the cache."""

    path: Path
    dtype: str
    length: int
    digest: str = ""  # of the content, so that moved data is still the same data
    offset: int = 0
    has_text: bool = True
    skipped: int = 0
    first_skipped: str = ""  # the place and the reason
    stamp: FileStamp | None = None
    is_bare: bool = False  # only the user's word gives its type
    find_starts: FindStarts | None = None

    @property
    def identity(self) -> tuple[Any, ...]:
        """What a resume must find unchanged."""
        return self.digest, self.length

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
                + " If both are right, token_dtype is not."
                * self.is_bare
            )
        return tokens

    def document_starts(self, start: int, tokens: np.ndarray) -> np.ndarray | None:
        """Which of these tokens, read from `start`, begin a document. None where the file does not say."""
        return self.find_starts(start, tokens) if self.find_starts else None

    def files(self, start: int, stop: int) -> list[Path]:
        """The user's files that these tokens came from."""
        return [self.path]

    def content_digest(self, vocab_size: int) -> str:
        digest = hashlib.sha256()
        stride = _SAMPLE_TOKENS if self.length <= _SCANNED_TOKENS else self.length // _SAMPLES
        for start in range(0, self.length, stride):
            digest.update(self.read(start, start + _SAMPLE_TOKENS, vocab_size).astype("<u4").data)
        return digest.hexdigest()[:32]

    def _checked_bytes(self, start: int, stop: int, vocab_size: int) -> bytes:
        with self._opened(vocab_size) as read:
            return read(start, stop)

    @contextmanager
    def _opened(self, vocab_size: int) -> Iterator[ReadBytes]:
        """Reads from the file, and afterwards makes sure that it is still the same."""
        advice = "Put it back as it was, and run the same command again."
        changed = f"{self.path} changed while the run was reading it. {advice}"

        def read(start: int, stop: int) -> bytes:
            content = read_range(descriptor, start, stop)
            if len(content) < stop - start:
                raise UserError(changed)
            return content

        try:
            descriptor = os.open(self.path, os.O_RDONLY)  # each time, to notice a file that was moved or replaced
            try:
                yield read
                stamp = FileStamp.of(os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise UserError(f"{self.path} can no longer be read: {error.strerror}. {advice}") from None
        if self.stamp not in (None, stamp) and not self._is_same(stamp, vocab_size):
            raise UserError(changed)
        self.stamp = stamp

    def _is_same(self, stamp: FileStamp, vocab_size: int) -> bool:
        """Whether the tokens are still the same under a new stamp, as after chmod or a backup's hard link."""
        if not (self.digest and self.stamp and stamp.size == self.stamp.size):
            return False
        if self.length > _SCANNED_TOKENS and stamp.modified != self.stamp.modified:
            return False  # a sample cannot clear a file that was written to
        try:
            return replace(self, stamp=stamp, digest="").content_digest(vocab_size) == self.digest
        except UserError:
            return False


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
        parts = [shard.identity for shard in self.shards]
        return hashlib.sha256(repr((parts, self.span)).encode()).hexdigest()[:32]

    def split(self, last_share: float) -> tuple["Corpus", "Corpus"]:
        cut = len(self) - round(len(self) * last_share)
        first, last = (Corpus(self.shards, self.vocab_size, span) for span in (self.span[:cut], self.span[cut:]))
        return first, last

    def samples(self) -> Iterator[Row]:
        """About a million tokens from all over the corpus, or all of a smaller one."""
        count = -(-(len(self) - 1) // _SAMPLE_TOKENS)
        for index in sorted({sample * count // _SAMPLES for sample in range(_SAMPLES if count > 0 else 0)}):
            yield self.row(index, _SAMPLE_TOKENS)

    def row(self, index: int, seq_len: int) -> Row:
        """One sequence: seq_len + 1 tokens, or fewer at the end. Neighbours share one, so each is predicted once."""
        tokens, begins = [], []
        for shard, start, stop in self._parts(index, seq_len):
            tokens.append(shard.read(start, stop, self.vocab_size))
            if (own := shard.document_starts(start, tokens[-1])) is not None:
                begins.append(own)
        if len(begins) < len(tokens):
            return Row(_joined(tokens), files=self.files(index, seq_len))
        numbers = np.concatenate(begins).cumsum()
        return Row(_joined(tokens), numbers - numbers[0], files=self.files(index, seq_len))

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
