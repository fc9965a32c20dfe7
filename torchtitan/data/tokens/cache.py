"""The token cache. A source is tokenized once, and each block of tokens is verified whenever it is read.

An entry consists of three files, where KEY is a hash of the encoder and the source:

    KEY.tokens       the raw little-endian tokens
    KEY.tokens.crc   a checksum for each block (checksums.py)
    KEY.tokens.json  the `CacheRecord`; it is written last, so it marks the entry as complete

A corrupt entry is rebuilt from its source, even in the middle of a run.
"""

import bisect
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from torchtitan.data.files.decompression import ProgressCallback
from torchtitan.data.files.documents import DocumentReader, Note
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules
from torchtitan.data.tokens import checksums
from torchtitan.data.tokens.corpus import TokenShard
from torchtitan.data.tokens.encoders import FLAG_BIT, Encoder
from torchtitan.errors import UserError
from torchtitan.utils.files import commit, staging, user_path
from torchtitan.utils.log import logger

FORMAT_VERSION = 2
_KEY_VERSION = 1  # changes only if the same source would give other tokens
_SEGMENT_FIELDS = ("dtype", "length", "digest", "has_text", "skipped")
_MAX_FILES_LISTED = 16  # for an entry that does not record where each file starts


def cache_folder(configured: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchtitan")
    return user_path(configured or default)


def cache_key(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps([_KEY_VERSION, *inputs]).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class DocumentSource:
    """Where a cache entry's documents come from: either local files, or a function."""

    identity: Any  # a JSON value that changes whenever the documents could
    text_field: str
    skip_bad: bool
    rules: ReadingRules = LATEST_RULES  # the encoder's fingerprint covers them, where they change its tokens
    paths: Sequence[Path] = ()
    read_documents: Callable[[DocumentReader], Iterable[Any]] | None = None

    def documents_by_file(self, reader: DocumentReader) -> Iterable[Iterable[Any]]:
        """A function's documents count as one file."""
        return [self.read_documents(reader)] if self.read_documents else map(reader.read_file, self.paths)


@dataclass(frozen=True)
class CacheRecord:
    """What an entry holds, and what happened while its source was read."""

    dtype: str
    length: int
    digest: str  # of the tokens
    has_text: bool  # False if the source had only empty documents
    skipped: int  # bad rows
    first_skipped: str  # the location of the first, and the reason
    file_starts: list[int]  # the index of each file's first token; empty if unknown
    rows: int | None = None  # that were read, including bad ones; None in older entries
    notes: dict[str, Note] = field(default_factory=dict)  # see DocumentReader.notes
    has_checksums: bool = True

    def to_json(self) -> bytes:
        record = {
            "format_version": FORMAT_VERSION,
            "segment": {name: getattr(self, name) for name in _SEGMENT_FIELDS},
            "first_skipped": self.first_skipped,
            "file_starts": self.file_starts,
            "rows": self.rows,
            "notes": self.notes,
        }
        return json.dumps(record).encode()

    @staticmethod
    def from_json(content: bytes) -> "CacheRecord":
        """Reads every format. Format 1 has only the segment, and no checksums until `CacheEntry.build` adds them."""
        record = json.loads(content)
        return CacheRecord(
            **{name: record["segment"][name] for name in _SEGMENT_FIELDS},
            first_skipped=record.get("first_skipped", ""),
            file_starts=record.get("file_starts", []),
            rows=record.get("rows"),
            notes={phrase: Note(*note) for phrase, note in dict(record.get("notes", {})).items()},
            has_checksums=record["format_version"] >= 2,
        )


class CacheEntry:
    """Finds, builds and repairs the cached tokens of one source."""

    def __init__(self, folder: Path, encoder: Encoder, source: DocumentSource, max_tokens: int | None = None) -> None:
        """With `max_tokens`, the source is read only until the entry has at least that many tokens."""
        self.encoder = encoder
        self.source = source
        self.max_tokens = max_tokens
        key = cache_key(encoder.fingerprint, source.text_field, source.skip_bad, source.identity, max_tokens)
        self.path = folder / f"{key}.tokens"
        self.record_path = folder / f"{key}.tokens.json"
        self.checksums_path = folder / f"{key}.tokens.crc"

    def load(self) -> "CachedShard | None":
        """The entry if it is complete, with or without checksums. No token is read yet."""
        try:
            record = CacheRecord.from_json(self.record_path.read_bytes())
            shard_type = FlaggedShard if self.encoder.stores_flags else CachedShard
            shard = shard_type(
                self.path,
                record.dtype,
                record.length,
                record.digest,
                entry=self,
                record=record,
                has_checksums=record.has_checksums and self.checksums_path.exists(),
            )
            is_complete = self.path.stat().st_size == shard.size_in_bytes and isinstance(record.digest, str)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return shard if is_complete else None

    def find(self) -> "CachedShard | None":
        """The entry if it is complete and has checksums, so that `build` has nothing to do."""
        shard = self.load()
        return shard if shard and shard.has_checksums else None

    def build(self, *, wait: bool, on_progress: ProgressCallback | None = None) -> "CachedShard | None":
        """Tokenizes the source unless it is cached. Without `wait`, returns None if another process is doing so.

        The other processes wait on a file lock instead of a collective, so a long build cannot cause a timeout.
        """
        if shard := self.find():
            return shard
        try:
            with self._locked(wait=wait):
                return self.find() or self._add_checksums() or self._write(on_progress=on_progress)
        except Timeout:
            return None
        except OSError as error:
            if shard := self.load():
                return shard  # it lacks checksums, and the cache is read-only
            raise UserError(self._cannot_write(error)) from None

    def repair(self, shard: "CachedShard", read_verified: Callable[[], bytes | None]) -> bytes:
        """Rebuilds the corrupt entry with the same tokens that `shard` had, and returns `read_verified()`."""
        corrupt = f"The token cache entry {self.path} is corrupt or missing"
        try:
            with self._locked(wait=True):
                content = read_verified()  # another rank or worker may have repaired it while we waited
                if content is None:
                    logger.warning(f"{corrupt}. Tokenizing its source again.")
                    self._write(expected_digest=shard.digest)
                    shard.has_checksums = True
                    content = read_verified()
        except OSError as error:
            raise UserError(f"{corrupt}. {self._cannot_write(error)}") from None
        except UserError as error:
            raise UserError(f"{corrupt}, and cannot be rebuilt. {error}") from None
        if content is None:
            raise UserError(f"{corrupt} even after it was rebuilt. Check that disk, or set training.data_cache_path.")
        return content

    def preview(self, num_tokens: int) -> bytes:
        """The first tokens that the entry has or would have, as they are stored. The cache is not touched."""
        size = num_tokens * self.encoder.dtype.itemsize
        content = bytearray()
        for _, tokens in self.encoder.encode(self.source.documents_by_file(self._reader())):
            content += tokens.tobytes()
            if len(content) >= size:
                break
        return bytes(content[:size])

    def _reader(self, on_progress: ProgressCallback | None = None) -> DocumentReader:
        source = self.source
        return DocumentReader(source.text_field, source.skip_bad, self.encoder.convert, on_progress, source.rules)

    @contextmanager
    def _locked(self, *, wait: bool) -> Iterator[None]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock"), timeout=-1 if wait else 0):
            yield

    def _cannot_write(self, error: OSError) -> str:
        return (
            f"Cannot write the token cache in {self.path.parent}: {error.strerror}. "
            "Choose another folder with training.data_cache_path."
        )

    def _add_checksums(self) -> "CachedShard | None":
        """Adds checksums to an entry that has none, provided that its tokens still match its digest."""
        shard = self.load()
        if shard is None:
            return None
        table = checksums.table_for_file(self.path, shard.digest)
        if table is None:
            logger.warning(f"The token cache entry {self.path} is corrupt. Tokenizing its source again.")
            return None
        return self._commit(shard.record, table)

    def _write(
        self, *, expected_digest: str | None = None, on_progress: ProgressCallback | None = None
    ) -> "CachedShard | None":
        with staging(self.path) as staged:
            record, table = self._encode_to(staged, on_progress)
            # A record of the same tokens is kept, because another machine may already be using it.
            existing = self.load()
            if existing is None or existing.digest != record.digest:
                self.record_path.unlink(missing_ok=True)
            if expected_digest not in (None, record.digest):
                raise UserError("Its source no longer gives the tokens that the run started with.")
            return self._commit(record, table, staged)

    def _encode_to(self, path: Path, on_progress: ProgressCallback | None) -> tuple[CacheRecord, bytes]:
        """Writes the source's tokens to `path`, and returns their record and checksum table."""
        source, encoder = self.source, self.encoder
        reader = self._reader(on_progress)
        checksummer = checksums.Checksummer()
        tokens_by_file = [0] * max(1, len(source.paths))
        length = 0
        has_text = False
        with path.open("wb") as file:
            for file_index, tokens in encoder.encode(source.documents_by_file(reader)):
                file.write(tokens.data)
                checksummer.update(tokens.tobytes())
                tokens_by_file[file_index] += len(tokens)
                length += len(tokens)
                has_text = has_text or encoder.has_content(tokens)
                if self.max_tokens is not None and length >= self.max_tokens:
                    break
        file_starts = list(itertools.accumulate(tokens_by_file[:-1], initial=0)) if source.paths else []
        record = CacheRecord(
            encoder.dtype.str,
            length,
            checksummer.digest,
            has_text,
            reader.skipped,
            reader.first_skipped,
            file_starts,
            reader.rows,
            reader.notes,
        )
        return record, checksummer.table()

    def _commit(self, record: CacheRecord, table: bytes, staged_tokens: Path | None = None) -> "CachedShard | None":
        with staging(self.checksums_path) as staged_table, staging(self.record_path) as staged_record:
            staged_table.write_bytes(table)
            staged_record.write_bytes(record.to_json())
            renames = {staged_tokens: self.path} if staged_tokens else {}
            commit(renames | {staged_table: self.checksums_path, staged_record: self.record_path})
        return self.find()


@dataclass(kw_only=True)
class CachedShard(TokenShard):
    """The tokens of a cache entry. No token is returned before its block has matched its checksum."""

    entry: CacheEntry
    record: CacheRecord
    has_checksums: bool  # on disk; otherwise each process computes them when it first reads
    _computed_table: bytes | None = field(default=None, repr=False)

    def files(self, start: int, stop: int) -> list[Path]:
        paths, file_starts = self.entry.source.paths, self.record.file_starts
        if len(file_starts) != len(paths):
            return list(paths) if len(paths) <= _MAX_FILES_LISTED else [self._common_folder]

        def is_empty(index: int) -> bool:
            return index + 1 < len(file_starts) and file_starts[index] == file_starts[index + 1]

        first = max(0, bisect.bisect_right(file_starts, start) - 1)
        end = bisect.bisect_left(file_starts, stop)
        return [paths[index] for index in range(first, end) if not is_empty(index)]

    @cached_property
    def _common_folder(self) -> Path:
        return Path(os.path.commonpath(self.entry.source.paths))

    def _read_bytes(self, start: int, stop: int, vocab_size: int) -> bytes:
        content = self._read_verified(start, stop)
        if content is None:
            return self.entry.repair(self, lambda: self._read_verified(start, stop))
        return content

    def _read_verified(self, start: int, stop: int) -> bytes | None:
        """These bytes of the entry, or None if it is corrupt or missing."""
        try:
            if not self.has_checksums and self._computed_table is None:
                self._computed_table = checksums.table_for_file(self.path, self.digest)
            table = self.entry.checksums_path if self.has_checksums else self._computed_table
            return None if table is None else checksums.read_verified(self.path, table, self.digest, start, stop)
        except OSError:
            return None


@dataclass(kw_only=True)
class FlaggedShard(CachedShard):
    """An entry of token ids or conversations, in which each token has a flag. Its encoder says what the flag means."""

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        tokens, _ = self.read_flagged(start, stop)  # they were checked against the vocabulary when they were written
        return tokens

    def read_flagged(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and their flags."""
        words = self._read_words(start, stop)
        return words % FLAG_BIT, words >= FLAG_BIT

    def flags_of(self, start: int, tokens: np.ndarray) -> np.ndarray:
        _, flags = self.read_flagged(start, start + len(tokens))
        return flags

    def example_index(self) -> np.ndarray:
        """The index that `ConversationEncoder` wrote, as [examples, 3]: length, trained tokens, is_first."""
        end = self.length - 1
        count = int(self._read_words(end, end + 1)[0])
        return self._read_words(end - 3 * count, end).reshape(-1, 3).astype(np.int64)

    def _read_words(self, start: int, stop: int) -> np.ndarray:
        return super().read(start, stop, vocab_size=2 * FLAG_BIT)
