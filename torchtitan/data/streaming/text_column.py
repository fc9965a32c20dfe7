"""Reduces a streamed dataset to its text field, so that errors in other fields or in single lines cannot stop a run.

A saved stream position is the `datasets` library's own state, which counts the chunks of its Arrow tables. To keep such
positions valid, the library still reads everything that it can, in the same chunks. Our own JSON parser takes over only
where the library fails on a JSON file, or where the field is nested.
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

from torchtitan.data.files.arrow_rows import rows_of_batch
from torchtitan.data.files.decompression import decompressed, text_stream
from torchtitan.data.files.parsers import json_lines, json_values
from torchtitan.data.files.rows import BadRow, columns_to_read, get_field, has_conversation_columns, parse_row
from torchtitan.data.reading_rules import ReadingRules
from torchtitan.errors import UserError
from torchtitan.utils.files import is_unicode

# A row whose field is not valid text (ids, a conversation, a bad row) is pickled into the second column.
_SCHEMA = pyarrow.schema({"text": pyarrow.large_string(), "row without text": pyarrow.large_binary()})
_STRINGS = (pyarrow.string(), pyarrow.large_string())
_TABLE_ROWS = 1000
_CODEC_PREFIX = re.compile(r"(gzip|zstd|xz|bz2)://.*?::")


def text_only_stream(
    builder: Any, split: str, field: str, rules: ReadingRules, is_transient: Callable[[BaseException], bool]
) -> Any:
    """The builder's IterableDataset, whose batches `rows_of` decodes. Transient errors propagate, to be retried."""
    file_format = builder.info.builder_name
    options = builder.config
    is_json = file_format == "json" and options.field is None and options.encoding == "utf-8"
    if file_format == "csv" and rules.normalizes_rows:
        names = list(next(iter(builder.as_streaming_dataset(split)), ()))
        if field not in names and has_conversation_columns(names, field, rules):
            # Otherwise pandas reads "007" as 7, and "NA" as null.
            options.converters = dict.fromkeys(names, str)
            options.na_filter = False
    # Silence the library's parse errors, because ours name the line.
    logging.getLogger("datasets.packaged_modules.json.json").setLevel(logging.CRITICAL)
    try:
        dataset = builder.as_streaming_dataset(split)
    except Exception as error:
        if not is_json or is_transient(error):
            raise
        # The library failed to infer the features from the first rows.
        builder.info.features = datasets.Features({field: datasets.Value("string")})
        dataset = builder.as_streaming_dataset(split)
    tables = copy.copy(dataset._ex_iterable)
    if not (is_json or file_format in ("parquet", "arrow")) or not hasattr(tables, "generate_tables_fn"):
        return dataset
    # The library counts its position differently with and without features, so have them only if the original did.
    info = datasets.DatasetInfo(features=datasets.Features.from_arrow_schema(_SCHEMA) if dataset.features else None)
    if not is_json:
        if file_format == "parquet" and isinstance((dataset.features or {}).get(field), datasets.Value):
            options.columns = [field]
        builder.info.features = None  # otherwise every file would be cast to the first file's schema
    download_config = datasets.DownloadConfig(token=builder.token, storage_options=builder.storage_options)
    tables.generate_tables_fn = _TextTables(
        tables.generate_tables_fn, field, rules, is_json, download_config, is_transient
    )
    return datasets.IterableDataset(tables, info=info)


def rows_of(columns: dict[str, list[Any]], field: str) -> list[Any]:
    """Turns a batch of columns into rows, each of which is a dict or a BadRow."""
    rows = zip(*columns.values(), strict=True)
    if list(columns) == _SCHEMA.names:
        return [{field: text} if other is None else pickle.loads(other) for text, other in rows]
    return [dict(zip(columns, values, strict=True)) for values in rows]


@dataclass
class _TextTables:
    """Wraps a builder's `generate_tables_fn`, which is called once for each shard, to yield tables of _SCHEMA."""

    generate: Callable[..., Iterator[tuple[Any, pyarrow.Table]]]
    field: str
    rules: ReadingRules
    is_json: bool
    download_config: datasets.DownloadConfig
    is_transient: Callable[[BaseException], bool]

    def __call__(self, **shard: Any) -> Iterator[tuple[Any, pyarrow.Table]]:
        rows_yielded = 0
        try:
            for key, table in self.generate(**shard):
                if self.is_json and self._is_nested(table.schema):
                    break  # the library would add missing keys, and parse some strings as dates
                yield key, pyarrow.Table.from_batches(map(self._select_text, table.to_batches()), _SCHEMA)
                rows_yielded += len(table)
            else:
                return
        except Exception as error:
            # Fall back only after an error in the content, because only that recurs at the same row in a resumed run.
            if self.is_transient(error) or isinstance(error, MemoryError):
                raise
            if not self.is_json or getattr(error, "errno", None):
                raise UserError(f"Cannot read {', '.join(map(_raw_url, _files_of(shard)))}: {error}") from None
        # The fallback: parse the shard ourselves, and skip the rows that the library has already yielded.
        all_rows = (row for file in _files_of(shard) for row in self._json_rows(file))
        rows = itertools.islice(all_rows, rows_yielded, None)
        while chunk := list(itertools.islice(rows, _TABLE_ROWS)):
            yield rows_yielded, pyarrow.Table.from_batches([self._batch_from_rows(chunk)])

    def _is_nested(self, schema: pyarrow.Schema) -> bool:
        """Whether the field holds token ids or a conversation, or lies inside another field."""
        if self.field in schema.names:
            return getattr(schema.field(self.field).type, "value_type", None) not in (None, *_STRINGS)
        return bool(columns_to_read(schema.names, self.field, self.rules))

    def _select_text(self, batch: pyarrow.RecordBatch) -> pyarrow.RecordBatch:
        if self._is_nested(batch.schema):
            return self._batch_from_rows(rows_of_batch(batch, self.field, self.rules))
        if self.field not in batch.schema.names:
            return self._batch_from_rows([dict.fromkeys(batch.schema.names)] * len(batch))
        column = batch.column(self.field)
        if column.type in _STRINGS:
            try:
                column.validate(full=True)
                columns = [column.cast(pyarrow.large_string()), pyarrow.nulls(len(column), pyarrow.large_binary())]
                return pyarrow.record_batch(columns, schema=_SCHEMA)
            except pyarrow.ArrowInvalid:  # not UTF-8: keep the bytes, so that the row can be reported
                encoded = column.cast(pyarrow.large_binary()).to_pylist()
                values = [value and value.decode(errors="surrogateescape") for value in encoded]
        elif getattr(column.type, "extension_name", "") == "arrow.json":  # the library's type for mixed values
            values = [value and json.loads(value) for value in column.to_pylist()]
        else:
            values = column.to_pylist()
        return self._batch_from_rows({self.field: value} for value in values)

    def _batch_from_rows(self, rows: Iterable[dict[str, Any] | BadRow]) -> pyarrow.RecordBatch:
        texts = []
        pickled_rows = []
        for row in rows:
            text = None if isinstance(row, BadRow) else get_field(row, self.field)
            is_text = isinstance(text, str) and is_unicode(text)
            texts.append(text if is_text else None)
            pickled_rows.append(None if is_text else pickle.dumps(row))
        return pyarrow.record_batch([texts, pickled_rows], schema=_SCHEMA)

    def _json_rows(self, url: str) -> Iterator[dict[str, Any] | BadRow]:
        name = _raw_url(url)
        parse = json_lines if re.search(r"\.(jsonl|ndjson)\b", name, re.IGNORECASE) else json_values
        try:
            with open_url(name, "rb", download_config=self.download_config) as file, decompressed(file, name) as stream:
                for line, row in parse(text_stream(stream)):
                    content = parse_row(row, self.field, self.rules)
                    if isinstance(content, BadRow):
                        yield replace(content, reason=f"{name}, line {line}: {content.reason}")
                    else:
                        yield row if isinstance(row, dict) else {self.field: row}
        except OSError as error:
            if self.is_transient(error):
                raise
            raise UserError(f"Cannot read {name}: {error.strerror or error}.") from None


def _files_of(shard: dict[str, Any]) -> Iterator[str]:
    for files in shard.get("files_iterables") or shard["files"]:
        yield from [files] if isinstance(files, str) else files


def _raw_url(url: str) -> str:
    """The file's own URL, without the prefix that makes the library decompress it."""
    return _CODEC_PREFIX.sub("", str(url), count=1)
