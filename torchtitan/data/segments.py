"""Tokens on disk, and one sequence made of many such files."""

import bisect
import hashlib
import itertools
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from torchtitan.errors import UserError
from torchtitan.files import refuse_lfs_pointer

_SCANNED_TOKENS = 1 << 26  # a longer token file is sampled at the start, and checked as it is read


@dataclass(frozen=True)
class Segment:
    path: Path
    dtype: str
    length: int
    digest: str = ""  # of the content, so that moved data is still the same data
    offset: int = 0
    has_text: bool = True
    skipped: int = 0

    @property
    def size_in_bytes(self) -> int:
        return self.offset + self.length * np.dtype(self.dtype).itemsize

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        tokens = _mapped(self)[start:stop]
        if tokens.size and (tokens.max() >= vocab_size or (tokens.dtype.kind == "i" and tokens.min() < 0)):
            index = int(np.argmax((tokens >= vocab_size) | (tokens < 0)))
            raise UserError(
                f"{self.path}, index {start + index}: token {tokens[index]} is outside the vocabulary of "
                f"{vocab_size}. Set model.vocab_size, or the tokenizer that made this file."
            )
        return tokens


@lru_cache(maxsize=256)  # each map holds a file open
def _mapped(segment: Segment) -> np.ndarray:
    with segment.path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(memory, segment.dtype, segment.length, segment.offset)


def token_file(path: Path, vocab_size: int) -> Segment:
    try:
        refuse_lfs_pointer(path)
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} cannot be mapped as a plain, uncompressed .npy file: {error}") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UserError(f"{path} must hold integers in one dimension, not {array.dtype} of shape {array.shape}.")
    # The time of the last change keeps a rewritten file from being served by an older map.
    segment = Segment(path, array.dtype.str, len(array), str(path.stat().st_ctime_ns), array.offset)
    digest, block = hashlib.sha256(), 1 << 16
    stride = block if len(array) <= _SCANNED_TOKENS else len(array) // 16
    for start in range(0, len(array), stride):
        digest.update(segment.read(start, start + block, vocab_size).astype("<u4").data)
    return replace(segment, digest=digest.hexdigest()[:32])


class Corpus:
    """Segments joined end to end, or a stretch of them."""

    def __init__(self, segments: Sequence[Segment], vocab_size: int, span: range | None = None) -> None:
        self.segments = [segment for segment in segments if segment.length]
        self.vocab_size = vocab_size
        self._starts = [0, *itertools.accumulate(segment.length for segment in self.segments)]
        self.span = range(self._starts[-1]) if span is None else span

    def __len__(self) -> int:
        return len(self.span)

    @property
    def digest(self) -> str:
        parts = [(segment.digest, segment.length) for segment in self.segments]
        return hashlib.sha256(repr((parts, self.span)).encode()).hexdigest()[:32]

    def split(self, last_share: float) -> tuple["Corpus", "Corpus"]:
        cut = len(self) - round(len(self) * last_share)
        first, last = (Corpus(self.segments, self.vocab_size, span) for span in (self.span[:cut], self.span[cut:]))
        return first, last

    def window(self, index: int, seq_len: int) -> np.ndarray:
        """seq_len + 1 tokens, or fewer at the end. Neighbours share one token, so each is predicted once."""
        start = self.span.start + index * seq_len
        stop = min(start + seq_len + 1, self.span.stop)
        pieces = []
        while start < stop:
            which = bisect.bisect_right(self._starts, start) - 1
            first = self._starts[which]
            pieces.append(self.segments[which].read(start - first, stop - first, self.vocab_size))
            start += len(pieces[-1])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, dtype=np.int64, casting="unsafe")
