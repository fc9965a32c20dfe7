"""Finds a dataset through the `datasets` library, and reads its rows in blocks, retrying after network errors."""

import glob
import hashlib
import os
import pickle
import posixpath
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from torchtitan.config.schema import DatasetConfig
from torchtitan.data.files.discovery import FileId, file_id, has_preferred_format
from torchtitan.data.files.documents import DocumentReader
from torchtitan.data.files.rows import BadRow, RowKind, columns_to_read, get_field, kind_of_rows
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules
from torchtitan.errors import JobError, UserError
from torchtitan.utils.files import user_path
from torchtitan.utils.log import logger
from torchtitan.utils.store import once

T = TypeVar("T")

RETRY_DELAYS = (0.5, 1, 2, 4, 8, 16, 30)  # seconds
_RETRIES_AT_STARTUP = 3  # fewer, so that a wrong address is reported quickly
_NETWORK_PACKAGES = ("aiohttp", "http", "requests", "urllib", "fsspec")


@dataclass
class StreamedDataset:
    """A dataset on the Hugging Face Hub, at URLs or in local files, as the `datasets` library resolves it."""

    config: DatasetConfig
    default_split: str
    excluded_files: frozenset[FileId] = frozenset()  # local files that must not be read
    rules: ReadingRules = LATEST_RULES
    _pickled_stream: bytes | None = field(default=None, repr=False)
    _stream_by_pid: dict[int, Any] = field(default_factory=dict)  # connections do not survive a fork

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.config.dataset, self.config.dataset_subset, self.config.dataset_path]))

    def _load_arguments(self) -> dict[str, Any]:
        """The arguments that `datasets.load_dataset` would take."""
        config = self.config
        location = config.dataset_path
        if not config.dataset.startswith("hf:"):
            split = config.dataset_split or ("train" if config.dataset == "c4" else "validation")
            return {"path": location or "allenai/c4", "name": config.dataset_subset or "en", "split": split}
        split = config.dataset_split or self.default_split
        files = location and {split: location.split(",") if "://" in location else str(user_path(location))}
        path = config.dataset.removeprefix("hf:")
        return {"path": path, "name": config.dataset_subset, "data_files": files, "split": split}

    def _builder(self) -> tuple[Any, str]:
        """The library's DatasetBuilder, and the name of the split."""
        import datasets

        datasets.disable_progress_bars()
        arguments = self._load_arguments()
        split = arguments.pop("split")
        return datasets.load_dataset_builder(**arguments), split

    def open(self) -> Any:
        """The library's IterableDataset. Its files are listed only once, for all ranks and their workers."""
        if self._pickled_stream is None:
            resolve = partial(self.with_retries, self._resolve_files, RETRY_DELAYS[:_RETRIES_AT_STARTUP])
            self._pickled_stream, _ = self._once_per_job("files", resolve)
        if os.getpid() not in self._stream_by_pid:
            self._stream_by_pid = {os.getpid(): pickle.loads(self._pickled_stream)}
        return self._stream_by_pid[os.getpid()]

    def _resolve_files(self) -> tuple[bytes, object]:
        """The pickled stream, and an HfFileSystem, whose pickle carries its cached listings to all ranks."""
        from huggingface_hub import HfFileSystem

        from torchtitan.data.streaming.text_column import text_only_stream

        builder, split = self._builder()
        files = builder.config.data_files or {}
        if self.excluded_files:
            files[split] = [file for file in files[split] if file_id(Path(file)) not in self.excluded_files]
        stream = text_only_stream(builder, split, self.config.text_field, self.rules, _is_transient)
        hub = HfFileSystem()
        hub_files = [file for file in files.get(split, ()) if file.startswith("hf://")]
        one_file_by_folder = {posixpath.dirname(file): file for file in hub_files}
        for file in one_file_by_folder.values():
            hub.info(file)  # caches the listing of its folder, which every reader would otherwise request
        return pickle.dumps(stream), hub

    def _once_per_job(self, what: str, work: Callable[[], T]) -> T:
        """Runs `work` on one rank and shares the result, except for local files, which can differ between hosts."""
        return (
            work()
            if self._local_paths()
            else once((what, self._load_arguments(), self.config.text_field, self.rules.version), work)
        )

    def split_files(self) -> list[Path]:
        """The local files that the library resolves this split to."""
        if not self._local_paths():
            return []
        builder, split = self.with_retries(self._builder, RETRY_DELAYS[:_RETRIES_AT_STARTUP])
        return [Path(file) for file in (builder.config.data_files or {}).get(split, ()) if "://" not in file]

    def _local_paths(self) -> list[Path]:
        patterns = filter(None, [self.config.dataset_path, self.config.dataset.partition("hf:")[2]])
        return [Path(path) for pattern in patterns for path in glob.glob(str(user_path(pattern)), recursive=True)]  # noqa: PTH207

    def local_files(self) -> list[os.stat_result]:
        """The `stat` result of each local file. The list is empty for a dataset on the Hub or at URLs."""
        found = {file for path in self._local_paths() for file in (path, *path.rglob("*"))}
        files = [file for file in sorted(found) if has_preferred_format(file) and file.is_file()]
        return [file.stat() for file in files if file.suffix != ".md" and file_id(file) not in self.excluded_files]

    def identity(self) -> str:
        """A hash of its first rows, its number of files and the sizes of local ones. A stream is too large to hash."""
        return self._identity_and_kind[0]

    @property
    def kind(self) -> RowKind:
        """Whether it holds text, token ids or conversations, judging by its first rows."""
        return self._identity_and_kind[1]

    @cached_property
    def _identity_and_kind(self) -> tuple[str, RowKind]:
        return self._once_per_job("identity", self._inspect_first_rows)

    def _inspect_first_rows(self) -> tuple[str, RowKind]:
        text_field = self.config.text_field
        first_rows = BlockReader(self, num_shards=1, shard=0, block_rows=8, state=None).read()
        if not first_rows:
            raise UserError(f"{self.name} is empty.")
        rows = [row for row in first_rows if not isinstance(row, BadRow)]
        if rows and not any(columns_to_read(row, text_field, self.rules) for row in rows):
            raise UserError(
                f"{self.name} has no field {text_field!r}, only {', '.join(rows[0])}. Set text_field to one of them."
            )
        kind = kind_of_rows(rows, text_field, self.rules)
        texts = [get_field(row, text_field) for row in rows] if kind in ("text", None) else rows
        if kind is None and rows and all(isinstance(text, list | dict) for text in texts):
            reader = DocumentReader(text_field, skip_bad=False, rules=self.rules)
            next(reader.read_rows(enumerate(rows, 1), f"{self.name}, row"))  # raises the error that explains the row
        fingerprint = (self.open().num_shards, texts, [file.st_size for file in self.local_files()])
        return hashlib.sha256(repr(fingerprint).encode()).hexdigest()[:32], kind or "text"

    def documents(self, reader: DocumentReader) -> Iterator[Any]:
        """All documents once, in file order."""
        blocks = BlockReader(self, num_shards=1, shard=0, block_rows=1000, state=None)
        rows = (row for block in iter(blocks.read, []) for row in block)
        return reader.read_rows(enumerate(rows, 1), f"{self.name}, row")

    def with_retries(self, work: Callable[[], T], delays: tuple[float, ...]) -> T:
        """Runs `work`, and after each transient error waits for the next of `delays` and runs it again."""
        for delay in (*delays, None):
            try:
                return work()
            except JobError:
                raise
            except Exception as error:  # the library lets the exceptions of all its back ends through
                reason = f"{type(error).__name__}: {str(error)[:300]}"
                if not _is_transient(error):
                    raise UserError(f"Cannot stream {self.name}: {reason}") from None
                if delay is None:
                    raise JobError(f"Cannot reach {self.name} after {len(delays) + 1} tries: {reason}") from None
                logger.warning(f"Reading {self.name} failed ({reason}). Retrying in {delay:g} s.")
                time.sleep(delay)
        raise AssertionError("the last attempt returns or raises")


def _is_transient(error: BaseException | None) -> bool:
    """Whether the error was caused by a network failure that is worth retrying. A response such as 404 is not."""
    while error is not None:
        status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(status, int):
            return status >= 500 or status in (408, 429)
        if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith(_NETWORK_PACKAGES):
            return True
        error = error.__cause__ or error.__context__
    return False


class BlockReader:
    """Reads every `num_shards`-th file of a dataset, starting with file `shard`, in blocks of `block_rows` rows.

    `state` is the library's state_dict before the next block, or None at the beginning.
    """

    def __init__(self, streamed: StreamedDataset, num_shards: int, shard: int, block_rows: int, state: Any) -> None:
        self.streamed = streamed
        self.num_shards = num_shards
        self.shard = shard
        self.block_rows = block_rows
        self.state = state
        self._batches: Iterator[dict[str, list[Any]]] | None = None

    def read(self) -> list[Any]:
        """The next block, in which each row is a dict or a BadRow. It is empty at the end of the files."""
        return self.streamed.with_retries(self._read, RETRY_DELAYS)

    def _read(self) -> list[Any]:
        from torchtitan.data.streaming.text_column import rows_of

        batches = self._batches
        self._batches = None  # if this attempt fails, the next one reopens the files at `state`
        if batches is None:
            self._dataset = self.streamed.open().shard(self.num_shards, self.shard, contiguous=False)
            if self.state is not None:
                self._dataset.load_state_dict(self.state)
            # Not `iter(dataset)`, which would shard the files a second time, among the DataLoader's workers.
            batches = self._dataset.iter(self.block_rows)
        columns = next(batches, {})
        self._batches = batches
        self.state = self._dataset.state_dict()
        return rows_of(columns, self.streamed.config.text_field)
