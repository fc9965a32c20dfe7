"""The token cache: text is tokenized once, into files whose every block is checked as it is read.

An entry is KEY.tokens, the raw little-endian tokens; KEY.tokens.crc, their checksums; and KEY.tokens.json, which is
written last and so marks the entry as whole. KEY is a hash of the tokenizer and the source. Format 1 has no checksums.
"""

import bisect
import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from torchtitan.data.files.documents import Document, DocumentReader
from torchtitan.data.files.fields import Content, as_text
from torchtitan.data.tokens import checksums
from torchtitan.data.tokens.corpus import TokenShard
from torchtitan.data.tokens.tokenization import encode_documents, token_dtype
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.files import MEBIBYTE, draft_of, flush_to_disk, user_path, write_atomically
from torchtitan.utils.log import logger
from torchtitan.utils.once import once_each

FORMAT_VERSION = 2
_KEY_VERSION = 1  # changes only if the same source would give other tokens
_MOST_BATCHES = 128  # each costs every rank a few calls to the store
_RECORDED = ("dtype", "length", "digest", "has_text", "skipped")
_MOST_FILES_NAMED = 16  # for an entry that does not record where each starts

# Yields documents and, where they come from files, each file's path before its own.
ReadSource = Callable[[DocumentReader], Iterable[Document | Path]]


def cache_folder(configured: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchtitan")
    return user_path(configured or default)


def _key(inputs: list[Any]) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]


def add_digests(files: Sequence[TokenShard], vocab_size: int, folder: Path) -> None:
    """Gives token files their digests. Ranks that see the same files divide the hashing."""

    def digests(batch: Sequence[TokenShard]) -> list[str]:
        return [_remembered_digest(file, vocab_size, folder) for file in batch]

    size = max(1, -(-len(files) // _MOST_BATCHES))
    batches = [files[start : start + size] for start in range(0, len(files), size)]
    found = once_each({repr((index, batch)): partial(digests, batch) for index, batch in enumerate(batches)})
    for file, digest in zip(files, chain(*found), strict=True):
        file.digest = digest


def _remembered_digest(file: TokenShard, vocab_size: int, folder: Path) -> str:
    """It is kept in the cache as KEY.tokens.digest, so that only one start reads the file."""
    if file.size_in_bytes < MEBIBYTE:
        return file.content_digest(vocab_size)
    inputs = [_KEY_VERSION, str(file.path.resolve()), file.stamp, vocab_size]
    if not file.offset:  # with no header of its own, the same file can be read as another type
        inputs.append(file.dtype)
    record = folder / f"{_key(inputs)}.tokens.digest"
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(record.read_bytes())["digest"]
    digest = file.content_digest(vocab_size)
    with suppress(OSError):  # token files need no writable cache
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(record, json.dumps({"format_version": FORMAT_VERSION, "digest": digest}).encode())
    return digest


class CacheEntry(ABC):
    """Finds, builds and repairs the cached tokens of one source. Each kind of row has a subclass."""

    dtype: np.dtype
    shard_type: "type[CachedShard]"
    accept: Callable[[Content], Any]  # for the reader: a row's document, or a BrokenRow
    markers: Sequence[int] = ()  # the tokens that an empty document gives
    paths: Sequence[Path] = ()  # of the user's files that it holds

    def __init__(
        self, folder: Path, encoding: Any, reader: DocumentReader, source: Any, read: ReadSource, max_tokens: int | None
    ) -> None:
        """`source` is JSON that changes whenever what `read` yields could, and `encoding` whenever its tokens could."""
        self.reader, self.read, self.max_tokens = reader, read, max_tokens
        inputs = [_KEY_VERSION, encoding, reader.text_field, reader.skip_bad, source, max_tokens]
        self.path = folder / f"{_key(inputs)}.tokens"
        self.record_path = self.path.with_suffix(".tokens.json")
        self.checksums_path = self.path.with_suffix(".tokens.crc")

    def find(self) -> TokenShard | None:
        """The entry, if it is ready to be read. No token is read yet."""
        shard = self.recorded()
        return shard if shard and shard.has_checksums else None

    def recorded(self) -> "CachedShard | None":
        """The entry in any format."""
        try:
            record = json.loads(self.record_path.read_bytes())
            shard = self.shard_type(
                self.path,
                **{name: record["segment"][name] for name in _RECORDED},
                first_skipped=record.get("first_skipped", ""),
                file_starts=record.get("file_starts", []),
                entry=self,
                has_checksums=record["format_version"] >= 2 and self.checksums_path.exists(),
            )
            is_whole = self.path.stat().st_size == shard.size_in_bytes and isinstance(shard.digest, str)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return shard if is_whole else None

    def build(self, *, wait: bool) -> TokenShard | None:
        """Tokenize the source, in one process only. Others wait on its lock, which trips no collective's timeout."""
        try:
            with self._locked(wait=wait):
                return self.find() or self._upgrade() or self._write()
        except Timeout:
            return None
        except OSError as error:
            if shard := self.recorded():
                return shard  # of format 1, in a cache that is not ours to write
            raise UserError(self._unwritable(error)) from None

    def repair(self, shard: "CachedShard", read: Callable[[], bytes | None]) -> bytes:
        """What `read` gives once the damaged entry holds the shard's tokens again."""
        damaged = f"The token cache's {self.path} is damaged or missing"
        try:
            with self._locked(wait=True):
                content = read()  # another rank or worker may have been here first
                if content is None:
                    logger.warning(f"{damaged}. Tokenizing its text again.")
                    self._write(shard.digest)
                    shard.has_checksums = True
                    content = read()
        except OSError as error:
            raise UserError(f"{damaged}. {self._unwritable(error)}") from None
        except UserError as error:
            raise UserError(f"{damaged}, and cannot be rebuilt. {error}") from None
        if content is None:
            raise UserError(f"{damaged} even after it was rebuilt. Check that disk, or set training.data_cache_path.")
        return content

    @contextmanager
    def _locked(self, *, wait: bool) -> Iterator[None]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock"), timeout=-1 if wait else 0):
            yield

    def _unwritable(self, error: OSError) -> str:
        return (
            f"Cannot write the token cache in {self.path.parent}: {error.strerror}. "
            "Choose another place with training.data_cache_path."
        )

    def _upgrade(self) -> TokenShard | None:
        """Gives checksums to an entry that has none, if it still matches its digest."""
        shard = self.recorded()
        if shard is None:
            return None
        table = checksums.of_file(self.path, shard.digest)
        if table is None:
            logger.warning(f"The token cache's {self.path} is damaged. Tokenizing its text again.")
            return None
        return self._record(shard, table, shard.file_starts)

    @abstractmethod
    def _encode(self, documents: Iterable[Any]) -> Iterator[np.ndarray | Path]:
        """The words to store. A path among the documents comes out at the same place."""

    def _write(self, expected_digest: str | None = None) -> TokenShard | None:
        draft, sums, reader = draft_of(self.path), checksums.Checksummer(), self.reader
        length, has_text, file_starts = 0, False, []
        reader.accept, reader.skipped, reader.first_skipped = self.accept, 0, ""
        try:
            with draft.open("wb") as file:
                for tokens in self._encode(self.read(reader)):
                    if isinstance(tokens, Path):
                        file_starts.append(length)
                        continue
                    file.write(tokens.data)
                    sums.add(tokens.tobytes())
                    length += len(tokens)
                    has_text = has_text or not np.isin(tokens, self.markers).all()
                    if self.max_tokens is not None and length >= self.max_tokens:
                        break
            flush_to_disk(draft)
            recorded = self.recorded()
            if recorded is None or recorded.digest != sums.digest:  # or another machine may be using it already
                self.record_path.unlink(missing_ok=True)
            if expected_digest not in (None, sums.digest):
                raise UserError("Its source now gives other tokens than the run started with.")
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        shard = TokenShard(self.path, self.dtype.str, length, sums.digest, has_text=has_text)
        shard = replace(shard, skipped=reader.skipped, first_skipped=reader.first_skipped)
        return self._record(shard, sums.table(), file_starts)

    def _record(self, shard: TokenShard, table: bytes, file_starts: list[int]) -> TokenShard | None:
        record = {
            "format_version": FORMAT_VERSION,
            "segment": {name: getattr(shard, name) for name in _RECORDED},
            "first_skipped": shard.first_skipped,
            "file_starts": file_starts,
        }
        write_atomically(self.checksums_path, table)
        write_atomically(self.record_path, json.dumps(record).encode())
        return self.find()


@dataclass(kw_only=True)
class CachedShard(TokenShard):
    """An entry's tokens. None is served before its block has matched its checksum."""

    entry: CacheEntry
    has_checksums: bool
    file_starts: list[int]  # the first token of each of the entry's files; older entries have none
    _table: bytes | None = field(default=None, repr=False)  # in memory, for an entry that has none on disk

    def files(self, start: int, stop: int) -> list[Path]:
        paths, starts = self.entry.paths, self.file_starts
        if len(starts) != len(paths):
            return list(paths) if len(paths) <= _MOST_FILES_NAMED else [self._common_folder]
        places = range(max(0, bisect.bisect_right(starts, start) - 1), bisect.bisect_left(starts, stop))
        return [paths[place] for place in places if starts[place : place + 1] != starts[place + 1 : place + 2]]

    @cached_property
    def _common_folder(self) -> Path:
        return Path(os.path.commonpath(self.entry.paths))

    def _checked_bytes(self, start: int, stop: int, vocab_size: int) -> bytes:
        content = self._intact_bytes(start, stop)
        return self.entry.repair(self, lambda: self._intact_bytes(start, stop)) if content is None else content

    def _intact_bytes(self, start: int, stop: int) -> bytes | None:
        try:
            if not self.has_checksums and self._table is None:
                self._table = checksums.of_file(self.path, self.digest)
            table = self.entry.checksums_path if self.has_checksums else self._table
            return None if table is None else checksums.read_checked(self.path, table, self.digest, start, stop)
        except OSError:
            return None


class TextEntry(CacheEntry):
    """Documents of text, each between BOS and EOS."""

    shard_type = CachedShard

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        reader: DocumentReader,
        source: Any,
        read: ReadSource,
        max_tokens: int | None = None,
    ) -> None:
        super().__init__(folder, tokenizer.fingerprint, reader, source, read, max_tokens)
        self.tokenizer, self.dtype, self.accept = tokenizer, token_dtype(tokenizer), as_text
        self.markers = [token for token in (tokenizer.bos_id, tokenizer.eos_id) if token is not None]

    def _encode(self, documents: Iterable[Any]) -> Iterator[np.ndarray | Path]:
        return encode_documents(documents, self.tokenizer)
