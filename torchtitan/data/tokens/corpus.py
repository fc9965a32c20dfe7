"""A `TokenShard` is one file of tokens, and a `Corpus` is a concatenation of shards.

Files are read with pread instead of mmap, because accessing the map of a truncated file kills the process with SIGBUS.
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

from torchtitan.data.files.bucket import BucketPath, ObjectStamp, is_remote
from torchtitan.data.sources import Row
from torchtitan.errors import UserError

# These three define the digests that checkpoints store, so they must not change.
_MAX_FULLY_HASHED_TOKENS = 1 << 26  # a longer file is only sampled at start-up, and its tokens are checked when read
_NUM_SAMPLES = 16
_SAMPLE_TOKENS = 1 << 16

_REMOTE_HASHING_TOKENS = 1 << 20  # for each request

ReadBytes = Callable[[int, int], bytes]  # (start, stop) -> bytes
# (start, the tokens read from there) -> whether each of them starts a document
FindDocumentStarts = Callable[[int, np.ndarray], np.ndarray]


class FileStamp(NamedTuple):
    """The metadata that changes when a file is written or replaced."""

    size: int
    mtime_ns: int
    ctime_ns: int

    @staticmethod
    def of(status: os.stat_result) -> "FileStamp":
        return FileStamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamp_of(path: Path) -> FileStamp | ObjectStamp:
    return path.stamp() if isinstance(path, BucketPath) else FileStamp.of(path.stat())


def read_range(descriptor: int, start: int, stop: int) -> bytes:
    """Bytes `start` to `stop` of an open file, or fewer if it ends first."""
    content = b""
    while start < stop and (more := os.pread(descriptor, stop - start, start)):
        content += more
        start += len(more)
    return content


@dataclass
class TokenShard:
    """A file of tokens: either a user's `TokenFile` or a `CachedShard`."""

    path: Path
    dtype: str
    length: int  # in tokens
    digest: str = ""  # of the content, so that a run can resume after its data has moved
    offset: int = 0  # the size of the header, in bytes
    stamp: FileStamp | ObjectStamp | None = None  # when the file was last known to hold the same tokens
    is_headerless: bool = False  # its dtype comes from the token_dtype key alone
    find_document_starts: FindDocumentStarts | None = None  # set by document_starts.py; None means by BOS and EOS

    @property
    def identity(self) -> tuple[Any, ...]:
        """What must be unchanged for a run to resume."""
        return self.digest, self.length

    @property
    def is_remote(self) -> bool:
        return is_remote(self.path)

    @property
    def is_fully_hashed(self) -> bool:
        return self.length <= _MAX_FULLY_HASHED_TOKENS

    @property
    def size_in_bytes(self) -> int:
        return self._byte_offset(self.length)

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        """Tokens `start` to `stop`, or fewer at the end. A token outside the vocabulary is an error."""
        content = self._read_bytes(self._byte_offset(start), self._byte_offset(stop), vocab_size)
        tokens = np.frombuffer(content, self.dtype)
        if tokens.size and (tokens.max() >= vocab_size or (tokens.dtype.kind == "i" and tokens.min() < 0)):
            index = int(np.argmax((tokens >= vocab_size) | (tokens < 0)))
            hint = " If both are right, token_dtype is wrong." if self.is_headerless else ""
            raise UserError(
                f"{self.path}, index {start + index}: token {tokens[index]} is outside the vocabulary of "
                f"{vocab_size}. Set model.vocab_size, or the tokenizer that made this file.{hint}"
            )
        return tokens

    def files(self, start: int, stop: int) -> list[Path]:
        """The user's files that tokens `start` to `stop` came from."""
        return [self.path]

    def content_digest(self, vocab_size: int) -> str:
        digest = hashlib.sha256()
        if self.is_fully_hashed:
            size = stride = _REMOTE_HASHING_TOKENS if self.is_remote else _SAMPLE_TOKENS
        else:
            size, stride = _SAMPLE_TOKENS, self.length // _NUM_SAMPLES
        for start in range(0, self.length, stride):
            digest.update(self.read(start, start + size, vocab_size).astype("<u4").data)
        return digest.hexdigest()[:32]

    def _byte_offset(self, token_index: int) -> int:
        return self.offset + min(token_index, self.length) * np.dtype(self.dtype).itemsize

    def _read_bytes(self, start: int, stop: int, vocab_size: int) -> bytes:
        with self._open_unchanged(vocab_size) as read:
            return read(start, stop)

    @contextmanager
    def _open_unchanged(self, vocab_size: int) -> Iterator[ReadBytes]:
        """Yields a function that reads the file, and afterwards raises if the file has changed since start-up."""
        if isinstance(self.path, BucketPath):
            yield self.path.read_range  # each request checks the ETag
            return
        advice = "Restore the original file, and run the same command again."
        changed = f"{self.path} changed while the run was reading it. {advice}"

        def read(start: int, stop: int) -> bytes:
            content = read_range(descriptor, start, stop)
            if len(content) < stop - start:
                raise UserError(changed)
            return content

        try:
            descriptor = os.open(self.path, os.O_RDONLY)  # for each read, to notice a file that was moved or replaced
            try:
                yield read
                stamp = FileStamp.of(os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise UserError(f"{self.path} can no longer be read: {error.strerror}. {advice}") from None
        if self.stamp not in (None, stamp) and not self._has_same_tokens(stamp, vocab_size):
            raise UserError(changed)
        self.stamp = stamp

    def _has_same_tokens(self, new_stamp: FileStamp, vocab_size: int) -> bool:
        """A new stamp need not mean new content: chmod changes it too, and so does a backup's hard link."""
        if not (self.digest and isinstance(self.stamp, FileStamp) and new_stamp.size == self.stamp.size):
            return False
        if not self.is_fully_hashed and new_stamp.mtime_ns != self.stamp.mtime_ns:
            return False  # the digest covers only samples, so it cannot prove that a write changed nothing
        try:
            return replace(self, stamp=new_stamp, digest="").content_digest(vocab_size) == self.digest
        except UserError:
            return False


class Corpus:
    """The concatenated tokens of several shards, or the range `span` of them. It is a `RowDataset`."""

    has_conversations = False

    def __init__(self, shards: Sequence[TokenShard], vocab_size: int, span: range | None = None) -> None:
        self.all_shards = shards  # an empty one may still record rows that were skipped
        self.shards = [shard for shard in shards if shard.length]
        self.vocab_size = vocab_size
        self.is_remote = any(shard.is_remote for shard in self.shards)
        self._shard_starts = [0, *itertools.accumulate(shard.length for shard in self.shards)]
        self.span = range(self._shard_starts[-1]) if span is None else span

    def __len__(self) -> int:
        """The number of tokens."""
        return len(self.span)

    @property
    def digest(self) -> str:
        identities = [shard.identity for shard in self.shards]
        return hashlib.sha256(repr((identities, self.span)).encode()).hexdigest()[:32]

    def count_rows(self, seq_len: int, *, drop_last: bool) -> int:
        """The number of sequences. `drop_last` leaves out a final one that is shorter than seq_len + 1 tokens."""
        num_labels = len(self) - 1
        return num_labels // seq_len if drop_last else -(-num_labels // seq_len)

    def describe(self, seq_len: int) -> str:
        return f"{len(self):,} tokens in {self.count_rows(seq_len, drop_last=True):,} sequences"

    def split(self, held_out_share: float) -> tuple["Corpus", "Corpus"]:
        """The tokens to train on, and the held-out tokens at the end."""
        cut = len(self) - round(len(self) * held_out_share)
        kept = Corpus(self.shards, self.vocab_size, self.span[:cut])
        held_out = Corpus(self.shards, self.vocab_size, self.span[cut:])
        return kept, held_out

    def sample_rows(self) -> Iterator[Row]:
        """About a million tokens spread evenly over the corpus, or all of a smaller one."""
        num_rows = self.count_rows(_SAMPLE_TOKENS, drop_last=False)
        if num_rows > 0:
            for index in sorted({sample * num_rows // _NUM_SAMPLES for sample in range(_NUM_SAMPLES)}):
                yield self.row(index, _SAMPLE_TOKENS)

    def row(self, index: int, seq_len: int) -> Row:
        """Sequence `index`, of seq_len + 1 tokens or fewer at the end.

        Consecutive sequences overlap by one token, so that every token is a label exactly once.
        """
        token_chunks = []
        start_masks = []
        for shard, start, stop in self._shard_ranges(index, seq_len):
            chunk = shard.read(start, stop, self.vocab_size)
            token_chunks.append(chunk)
            if shard.find_document_starts:
                start_masks.append(shard.find_document_starts(start, chunk))
        tokens = _concatenate(token_chunks)  # [seq_len + 1]
        if len(start_masks) < len(token_chunks):
            return Row(tokens, files=self.files(index, seq_len))
        document_ids = np.concatenate(start_masks).cumsum()  # [seq_len + 1]
        return Row(tokens, document_ids - document_ids[0], files=self.files(index, seq_len))

    def files(self, index: int, seq_len: int) -> list[Path]:
        """The user's files that sequence `index` came from, in order."""
        return [path for shard, start, stop in self._shard_ranges(index, seq_len) for path in shard.files(start, stop)]

    def _shard_ranges(self, index: int, seq_len: int) -> Iterator[tuple[TokenShard, int, int]]:
        """Yields (shard, start, stop) for each shard that sequence `index` overlaps, in the shard's own positions."""
        start = self.span.start + index * seq_len
        stop = min(start + seq_len + 1, self.span.stop)
        while start < stop:
            shard_index = bisect.bisect_right(self._shard_starts, start) - 1
            shard_start = self._shard_starts[shard_index]
            end = min(stop, self._shard_starts[shard_index + 1])
            yield self.shards[shard_index], start - shard_start, end - shard_start
            start = end


def _concatenate(chunks: list[np.ndarray]) -> np.ndarray:
    """Shards may differ in dtype."""
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks, dtype=np.int64, casting="unsafe")
