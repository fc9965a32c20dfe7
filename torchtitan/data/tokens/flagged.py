"""Cache entries of 32-bit tokens whose top bit is a flag, and the entry for rows of token ids."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.data.files.documents import DocumentReader
from torchtitan.data.files.fields import as_token_ids
from torchtitan.data.tokens.cache import CachedShard, CacheEntry, ReadSource

WORD = np.dtype("<u4")
_FLAG = 1 << 31


def with_flags(tokens: np.ndarray, flags: np.ndarray) -> np.ndarray:
    return (tokens.astype(WORD) | flags.astype(WORD) << 31).astype(WORD)


@dataclass(kw_only=True)
class FlaggedShard(CachedShard):
    def words(self, start: int, stop: int) -> np.ndarray:
        return super().read(start, stop, 2 * _FLAG)

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        return self.read_flagged(start, stop)[0]  # the tokens were checked as they were written

    def read_flagged(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        words = self.words(start, stop)
        return words % _FLAG, words >= _FLAG

    def flags_of(self, start: int, tokens: np.ndarray) -> np.ndarray:
        return self.read_flagged(start, start + len(tokens))[1]


class TokenIdsEntry(CacheEntry):
    """Rows of token ids, joined with nothing added. The flag marks the first token of each."""

    dtype, shard_type = WORD, FlaggedShard

    def __init__(
        self,
        folder: Path,
        vocab_size: int,
        reader: DocumentReader,
        source: Any,
        read: ReadSource,
        max_tokens: int | None,
    ) -> None:
        super().__init__(folder, ["token ids", 1, vocab_size], reader, source, read, max_tokens)
        self.accept = partial(as_token_ids, vocab_size)

    def _encode(self, documents: Iterable[Any]) -> Iterator[np.ndarray | Path]:
        return (ids if isinstance(ids, Path) else with_flags(ids, np.arange(len(ids)) == 0) for ids in documents)
