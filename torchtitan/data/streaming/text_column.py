"""Cuts a streamed dataset down to its text, so that other fields and broken lines cannot stop it.

A saved position is the `datasets` library's own, and counts the chunks of its tables. So the library still reads all
that it can, in the same chunks. Where it gives up on a JSON file, or the field is nested, our reader of local files
takes over.
"""

import copy
import itertools
import json
import logging
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import datasets
import pyarrow
from datasets.utils.file_utils import xopen as open_url

from torchtitan.data.files.decompression import decompressed, text_stream
from torchtitan.data.files.fields import columns_to_read, content_of, value_at
from torchtitan.data.files.json_rows import BrokenRow, json_lines, json_values
from torchtitan.errors import UserError
from torchtitan.utils.files import is_unicode

# A row that holds no text travels through the library's tables pickled, in the second column.
_SCHEMA = pyarrow.schema({"text": pyarrow.large_string(), "row without text": pyarrow.large_binary()})
_STRINGS = (pyarrow.string(), pyarrow.large_string())
_TABLE_ROWS = 1000
_CODEC_PREFIX = re.compile(r"(gzip|zstd|xz|bz2)://.*?::")


def stream_text(builder: Any, split: str, field: str, may_pass: Callable[[BaseException], bool]) -> Any:
    """The builder's stream, whose batches `rows_of` reads. Errors that `may_pass` are left to be retried."""
    kind, options = builder.info.builder_name, builder.config
    is_json = kind == "json" and options.field is None and options.encoding == "utf-8"
    logging.getLogger("datasets.packaged_modules.json.json").setLevel(logging.CRITICAL)  # we name the line ourselves
    try:
        dataset = builder.as_streaming_dataset(split)
    except Exception as error:
        if not is_json or may_pass(error):
            raise
        builder.info.features = datasets.Features({field: datasets.Value("string")})  # it failed to infer them
        dataset = builder.as_streaming_dataset(split)
    tables = copy.copy(dataset._ex_iterable)
    if not (is_json or kind in ("parquet", "arrow")) or not hasattr(tables, "generate_tables_fn"):
        return dataset
    # Whether a dataset has features decides how the library counts its position.
    info = datasets.DatasetInfo(features=datasets.Features.from_arrow_schema(_SCHEMA) if dataset.features else None)
    if not is_json:
        if kind == "parquet" and isinstance((dataset.features or {}).get(field), datasets.Value):
            options.columns = [field]
        builder.info.features = None  # or every file would be cast to the first one's columns
    access = datasets.DownloadConfig(token=builder.token, storage_options=builder.storage_options)
    tables.generate_tables_fn = _TextTables(tables.generate_tables_fn, field, is_json, access, may_pass)
    return datasets.IterableDataset(tables, info=info)


def rows_of(columns: dict[str, list[Any]], field: str) -> list[Any]:
    """The rows of a batch, each a dict or BrokenRow."""
    rows = zip(*columns.values(), strict=True)
    if list(columns) == _SCHEMA.names:
        return [{field: text} if other is None else pickle.loads(other) for text, other in rows]
    return [dict(zip(columns, values, strict=True)) for values in rows]


@dataclass
class _TextTables:
    """Stands in for a builder's generator of tables, which is called for one shard at a time."""

    generate: Callable[..., Iterator[tuple[Any, pyarrow.Table]]]
    field: str
    is_json: bool
    access: datasets.DownloadConfig
    may_pass: Callable[[BaseException], bool]

    def __call__(self, **shard: Any) -> Iterator[tuple[Any, pyarrow.Table]]:
        given = 0
        try:
            for key, table in self.generate(**shard):
                if self.is_json and self._is_nested(table.schema):
                    break  # the library would fill in keys, and take some texts for dates
                yield key, pyarrow.Table.from_batches(map(self._text_of, table.to_batches()), _SCHEMA)
                given += len(table)
            else:
                return
        except Exception as error:
            # Only a fault of the content may change the reader, as it comes at the same place in a resumed run.
            if self.may_pass(error) or isinstance(error, MemoryError):
                raise
            if not self.is_json or getattr(error, "errno", None):
                raise UserError(f"Cannot read {', '.join(map(_stored, _files_of(shard)))}: {error}") from None
        rows = itertools.islice((row for file in _files_of(shard) for row in self._json_rows(file)), given, None)
        while some := list(itertools.islice(rows, _TABLE_ROWS)):
            yield given, pyarrow.Table.from_batches([self._batch(some)])

    def _is_nested(self, schema: pyarrow.Schema) -> bool:
        """Whether the rows hold ids, a conversation or a field within a field."""
        if self.field in schema.names:
            return getattr(schema.field(self.field).type, "value_type", None) not in (None, *_STRINGS)
        return bool(columns_to_read(schema.names, self.field))

    def _text_of(self, batch: pyarrow.RecordBatch) -> pyarrow.RecordBatch:
        if self._is_nested(batch.schema):
            return self._batch(batch.select(columns_to_read(batch.schema.names, self.field)).to_pylist())
        if self.field not in batch.schema.names:
            return self._batch([dict.fromkeys(batch.schema.names)] * len(batch))
        column = batch.column(self.field)
        if column.type in _STRINGS:
            try:
                column.validate(full=True)
                columns = [column.cast(pyarrow.large_string()), pyarrow.nulls(len(column), pyarrow.large_binary())]
                return pyarrow.record_batch(columns, schema=_SCHEMA)
            except pyarrow.ArrowInvalid:
                encoded = column.cast(pyarrow.large_binary()).to_pylist()
                values = [value and value.decode(errors="surrogateescape") for value in encoded]
        elif getattr(column.type, "extension_name", "") == "arrow.json":  # the library's type for mixed values
            values = [value and json.loads(value) for value in column.to_pylist()]
        else:
            values = column.to_pylist()
        return self._batch({self.field: value} for value in values)

    def _batch(self, rows: Iterable[dict[str, Any] | BrokenRow]) -> pyarrow.RecordBatch:
        texts, others = [], []
        for row in rows:
            text = None if isinstance(row, BrokenRow) else value_at(row, self.field)
            is_text = isinstance(text, str) and is_unicode(text)
            texts.append(text if is_text else None)
            others.append(None if is_text else pickle.dumps(row))
        return pyarrow.record_batch([texts, others], schema=_SCHEMA)

    def _json_rows(self, url: str) -> Iterator[dict[str, Any] | BrokenRow]:
        name = _stored(url)
        read = json_lines if re.search(r"\.(jsonl|ndjson)\b", name, re.IGNORECASE) else json_values
        try:
            with open_url(name, "rb", download_config=self.access) as file, decompressed(file, name) as stream:
                for line, row in read(text_stream(stream)):
                    content = content_of(row, self.field)
                    if isinstance(content, BrokenRow):
                        yield replace(content, reason=f"{name}, line {line}: {content.reason}")
                    else:
                        yield row if isinstance(row, dict) else {self.field: row}
        except OSError as error:
            if self.may_pass(error):
                raise
            raise UserError(f"Cannot read {name}: {error.strerror or error}.") from None


def _files_of(shard: dict[str, Any]) -> Iterator[str]:
    for files in shard.get("files_iterables") or shard["files"]:
        yield from [files] if isinstance(files, str) else files


def _stored(url: str) -> str:
    """The file itself, without the library's prefix for decompressing it."""
    return _CODEC_PREFIX.sub("", str(url), count=1)
