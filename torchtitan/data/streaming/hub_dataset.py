"""A dataset that the `datasets` library streams, read in blocks, with retries."""

import glob
import hashlib
import os
import pickle
import posixpath
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from torchtitan.config.schema import DatasetConfig
from torchtitan.data.files.discovery import FileId, file_id, has_first_choice_format
from torchtitan.data.files.documents import Document, DocumentReader
from torchtitan.data.files.fields import Kind, columns_to_read, value_at
from torchtitan.data.files.json_rows import BrokenRow
from torchtitan.errors import JobError, UserError
from torchtitan.utils.files import user_path
from torchtitan.utils.log import logger
from torchtitan.utils.once import once

T = TypeVar("T")

RETRY_PAUSES = (0.5, 1, 2, 4, 8, 16, 30)  # seconds
_PAUSES_AT_START = 3
_NETWORK_PACKAGES = ("aiohttp", "http", "requests", "urllib", "fsspec")


@dataclass
class StreamedDataset:
    """A dataset on the hub, at URLs or in local files, as the `datasets` library finds it."""

    config: DatasetConfig
    usual_split: str
    left_out: frozenset[FileId] = frozenset()  # local files that are not to be read
    _resolved: bytes | None = field(default=None, repr=False)
    _opened: dict[int, Any] = field(default_factory=dict)  # by process: connections do not survive a fork

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.config.dataset, self.config.dataset_subset, self.config.dataset_path]))

    def _arguments(self) -> dict[str, Any]:
        config, location = self.config, self.config.dataset_path
        if not config.dataset.startswith("hf:"):
            split = config.dataset_split or ("train" if config.dataset == "c4" else "validation")
            return {"path": location or "allenai/c4", "name": config.dataset_subset or "en", "split": split}
        split = config.dataset_split or self.usual_split
        files = location and {split: location.split(",") if "://" in location else str(user_path(location))}
        return {"path": config.dataset[3:], "name": config.dataset_subset, "data_files": files, "split": split}

    def _builder(self) -> tuple[Any, str]:
        import datasets

        datasets.disable_progress_bars()
        arguments = self._arguments()
        split = arguments.pop("split")
        return datasets.load_dataset_builder(**arguments), split

    def open(self) -> Any:
        """The library's stream. Its files are looked up once, for all ranks and their workers."""
        if self._resolved is None:
            pauses = RETRY_PAUSES[:_PAUSES_AT_START]
            self._resolved, _ = self._once("files", lambda: self.retrying(self._resolve, pauses))
        if os.getpid() not in self._opened:
            self._opened = {os.getpid(): pickle.loads(self._resolved)}
        return self._opened[os.getpid()]

    def _resolve(self) -> tuple[bytes, object]:
        """The pickled stream, and the hub's file system, which brings its listings to each rank that unpickles it."""
        from huggingface_hub import HfFileSystem

        from torchtitan.data.streaming.text_column import stream_text

        builder, split = self._builder()
        files = builder.config.data_files or {}
        if self.left_out:
            files[split] = [file for file in files[split] if file_id(Path(file)) not in self.left_out]
        stream = stream_text(builder, split, self.config.text_field, _may_pass)
        hub = HfFileSystem()
        for file in {
            posixpath.dirname(file): file for file in files.get(split, ()) if file.startswith("hf://")
        }.values():
            hub.info(file)  # lists its folder, as each reader otherwise would
        return pickle.dumps(stream), hub

    def _once(self, what: str, work: Callable[[], T]) -> T:
        """Do the work once for all ranks, or on each for local files, which can differ between machines."""
        return work() if self._local_paths() else once((what, self._arguments(), self.config.text_field), work)

    def split_files(self) -> list[Path]:
        """The local files that the library resolves this split to."""
        if not self._local_paths():
            return []
        builder, split = self.retrying(self._builder, RETRY_PAUSES[:_PAUSES_AT_START])
        return [Path(file) for file in (builder.config.data_files or {}).get(split, ()) if "://" not in file]

    def _local_paths(self) -> list[Path]:
        places = filter(None, [self.config.dataset_path, self.config.dataset.partition("hf:")[2]])
        return [Path(path) for place in places for path in glob.glob(str(user_path(place)), recursive=True)]  # noqa: PTH207

    def local_files(self) -> list[os.stat_result]:
        """The status of each local file; none for a dataset on the hub or at URLs."""
        found = {file for path in self._local_paths() for file in (path, *path.rglob("*"))}
        files = [file for file in sorted(found) if has_first_choice_format(file) and file.is_file()]
        return [file.stat() for file in files if file.suffix != ".md" and file_id(file) not in self.left_out]

    def identity(self) -> str:
        """A hash of its start and its files, as a stream cannot be read through."""
        return self._start[0]

    @property
    def kind(self) -> Kind:
        """What its first rows hold."""
        return self._start[1]

    @cached_property
    def _start(self) -> tuple[str, Kind]:
        return self._once("identity", self._read_start)

    def _read_start(self) -> tuple[str, Kind]:
        first, name = BlockReader(self, 1, 0, 8, None).read(), self.config.text_field
        if not first:
            raise UserError(f"{self.name} is empty.")
        rows = [row for row in first if not isinstance(row, BrokenRow)]
        if rows and not any(columns_to_read(row, name) for row in rows):
            raise UserError(f"{self.name} has no field {name!r}, only {', '.join(rows[0])}. Name one with text_field.")
        reader = DocumentReader(name, skip_bad=False)
        kind = reader.kind_of_rows(rows)
        texts = [value_at(row, name) for row in rows] if kind in ("text", None) else rows
        if kind is None and rows and all(isinstance(text, list | dict) for text in texts):
            next(reader.documents(enumerate(rows, 1), f"{self.name}, row"))  # raises
        signs = (self.open().num_shards, texts, [file.st_size for file in self.local_files()])
        return hashlib.sha256(repr(signs).encode()).hexdigest()[:32], kind or "text"

    def documents(self, reader: DocumentReader) -> Iterator[Document]:
        blocks = BlockReader(self, 1, 0, 1000, None)
        rows = (row for block in iter(blocks.read, []) for row in block)
        return reader.documents(enumerate(rows, 1), f"{self.name}, row")

    def retrying(self, work: Callable[[], T], pauses: tuple[float, ...]) -> T:
        for pause in (*pauses, None):
            try:
                return work()
            except JobError:
                raise
            except Exception as error:  # the library passes on those of all its back ends
                reason = f"{type(error).__name__}: {str(error)[:300]}"
                if not _may_pass(error):
                    raise UserError(f"Cannot stream {self.name}: {reason}") from None
                if pause is None:
                    raise JobError(f"Cannot reach {self.name} after {len(pauses) + 1} tries: {reason}") from None
                logger.warning(f"Reading {self.name} failed ({reason}). Trying again in {pause:g} s.")
                time.sleep(pause)
        raise AssertionError("the last try returns or raises")


def _may_pass(error: BaseException | None) -> bool:
    """Whether a network fault is behind the error. An answer such as 404 is final."""
    while error is not None:
        status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(status, int):
            return status >= 500 or status in (408, 429)
        if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith(_NETWORK_PACKAGES):
            return True
        error = error.__cause__ or error.__context__
    return False


class BlockReader:
    """Reads one share of a dataset's files. `state` is the place before the next block."""

    def __init__(self, streamed: StreamedDataset, shares: int, share: int, rows: int, state: Any) -> None:
        self.streamed, self.shares, self.share, self.rows, self.state = streamed, shares, share, rows, state
        self._batches: Iterator[dict[str, list[Any]]] | None = None

    def read(self) -> list[Any]:
        """The next rows, each a dict or BrokenRow, or none at the end."""
        return self.streamed.retrying(self._read, RETRY_PAUSES)

    def _read(self) -> list[Any]:
        from torchtitan.data.streaming.text_column import rows_of

        batches, self._batches = self._batches, None  # after a fault, the next try opens the files again
        if batches is None:
            self._dataset = self.streamed.open().shard(self.shares, self.share, contiguous=False)
            if self.state is not None:
                self._dataset.load_state_dict(self.state)
            # Plain iteration would divide the files again among the loader's workers.
            batches = self._dataset.iter(self.rows)
        columns = next(batches, {})
        self._batches, self.state = batches, self._dataset.state_dict()
        return rows_of(columns, self.streamed.config.text_field)
