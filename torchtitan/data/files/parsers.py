"""Parses JSON, JSON Lines, CSV, Parquet and Arrow files into rows, one at a time and in bounded memory.

Each parser yields (line or row number, row). A row that cannot be parsed is yielded as a `BadRow`.
"""

import csv
import itertools
import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from torchtitan.data.files.decompression import ProgressCallback, open_bytes, open_text
from torchtitan.data.files.discovery import format_of
from torchtitan.data.files.rows import (
    DEFAULT_TEXT_FIELD,
    BadRow,
    columns_to_read,
    has_conversation_columns,
    standard_schemas,
)
from torchtitan.data.reading_rules import ReadingRules
from torchtitan.errors import UserError

NumberedRow = tuple[int, Any]

TABLE_FORMATS = ("parquet", "arrow")
_MAX_ROW_CHARACTERS = 1 << 28
_ROW_TOO_LONG = BadRow(f"the row is over the limit of {_MAX_ROW_CHARACTERS:,} characters", is_fatal=True)
_ARRAY_IN_JSON_LINES = BadRow("not valid JSON Lines (a file that holds one JSON array must end in .json)")
_BLOCK_SIZE = 1 << 20

_JSON_SEPARATORS = re.compile(r"[\s,]*")
_JSON_DECODER = json.JSONDecoder(strict=False)  # accepts raw tabs in strings, which are unambiguous

_CSV_DELIMITERS = ",;\t|"
_CSV_HEADER_SEARCH_LINES = 20  # spreadsheets often have a title above the header
_CSV_NAME_PADDING = ' "\xa0'


def parse_file(
    path: Path, text_field: str, rules: ReadingRules, on_progress: ProgressCallback | None = None
) -> Generator[NumberedRow, None, None]:
    """The rows of a file in any format other than plain text and token files."""
    file_format = str(format_of(path))
    if file_format in TABLE_FORMATS:
        with open_bytes(path, on_progress, seekable=True) as stream:
            yield from _table_rows(path, stream, file_format, text_field, rules)
        return
    with open_text(path, on_progress) as file:
        if file_format == "csv":
            yield from _csv_rows(file, text_field, "\t" if ".tsv" in path.name.lower() else ",", rules)
        elif file_format == "json_lines":
            yield from json_lines(file)
        else:
            yield from json_values(file)


def _lines(file: IO[str]) -> Iterator[str]:
    """The file's lines, cut at the row limit so that a file without line breaks cannot exhaust memory."""
    return iter(lambda: file.readline(_MAX_ROW_CHARACTERS), "")


def json_lines(file: IO[str], first_line: int = 1) -> Iterator[NumberedRow]:
    for number, line in enumerate(_lines(file), first_line):
        if len(line) == _MAX_ROW_CHARACTERS:
            yield number, _ROW_TOO_LONG
        elif line := line.lstrip("\ufeff").strip():  # concatenated files keep their byte-order marks
            yield number, _ARRAY_IN_JSON_LINES if line == "[" else _decode_json(line)


def json_values(file: IO[str]) -> Iterator[NumberedRow]:
    """The items of a top-level array, or a sequence of top-level values. Many .json files hold JSON Lines."""
    line = 1
    text = file.readline(_BLOCK_SIZE)
    while text.isspace():
        line += text.count("\n")
        text = file.readline(_BLOCK_SIZE)
    text = text.lstrip()
    is_json_lines = text.startswith("{") and text.endswith("\n") and text.rstrip().endswith("}")
    if is_json_lines:
        yield line, _decode_json(text)
        yield from json_lines(file, line + 1)
    else:
        yield from _scan_json(file, text, line)


def _decode_json(text: str) -> Any:
    try:
        return _JSON_DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        return _invalid_json(error)


def _invalid_json(error: Exception, *, is_fatal: bool = False) -> BadRow:
    reason = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
    return BadRow(f"not valid JSON ({reason})", is_fatal)


def _scan_json(file: IO[str], buffer: str, line: int) -> Iterator[NumberedRow]:
    """Decodes values that may span lines. `buffer` is what has been read so far, and starts on `line`."""
    in_array = buffer.startswith("[")
    position = int(in_array)
    counted = position  # `line` includes the line breaks in buffer[:counted]
    while True:
        position = _JSON_SEPARATORS.match(buffer, position).end()  # type: ignore[union-attr]
        line += buffer.count("\n", counted, position)
        counted = position
        if in_array and buffer.startswith("]", position):
            in_array = False
            position += 1
            continue
        try:
            value, position = _JSON_DECODER.raw_decode(buffer, position)
        except (ValueError, RecursionError) as error:
            # An error near the end of the buffer, or an unterminated string, may only mean that more must be read.
            error_position = getattr(error, "pos", -_BLOCK_SIZE)
            may_be_incomplete = error_position >= len(buffer) - 16 or str(error).startswith("Unterminated")
            unparsed = len(buffer) - position
            more = file.read(max(_BLOCK_SIZE, unparsed)) if may_be_incomplete else ""
            if unparsed > _MAX_ROW_CHARACTERS:
                yield line, _ROW_TOO_LONG
            elif more:
                buffer = buffer[position:] + more
                counted = position = 0
                continue
            elif in_array or unparsed:
                error_line = line + buffer.count("\n", position, max(error_position, position))
                yield error_line, _invalid_json(error, is_fatal=True)
            return
        yield line, value


class _CsvHeader(NamedTuple):
    line: int
    delimiter: str
    names: list[str]  # as written
    columns: dict[str, int]  # the index of each column to read
    other_columns: tuple[tuple[str, int], ...] = ()  # read only to be counted as unused, so a row may lack them


def _csv_rows(file: IO[str], text_field: str, default_delimiter: str, rules: ReadingRules) -> Iterator[NumberedRow]:
    """Each row as a dict of the columns that are needed. The header determines the delimiter."""
    csv.field_size_limit(_MAX_ROW_CHARACTERS)
    file.reconfigure(newline="")  # type: ignore[attr-defined]
    lines = _lines(file)
    lines_as_written = list(itertools.islice(lines, _CSV_HEADER_SEARCH_LINES))
    first_lines = [_with_line_feed(line) for line in lines_as_written]
    header = _choose_header(first_lines, text_field, default_delimiter, rules)
    if header is None:
        first = next((line.strip() for line in first_lines if line.strip()), None)
        if first is not None:
            reason = f"the header {first[:200]!r} has no single column {text_field!r}; name yours with text_field"
            yield 1, BadRow(reason, is_fatal=True)
        return

    is_padded = any(name.startswith(" ") for name in header.names[1:])  # written as "id, text"
    body: Iterator[str] = itertools.chain(lines_as_written[header.line :], lines)
    # A message keeps its carriage returns, as it does in the other formats. A text is the same with any line ends.
    may_hold_both = text_field in header.columns and bool(header.other_columns)
    if (text_field in header.columns and not may_hold_both) or not rules.normalizes_rows:
        body = map(_with_line_feed, body)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=is_padded, strict=True)
    last_needed = max(header.columns.values())
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            yield line, BadRow(f"not valid CSV ({error}); check the row's quotes")
            continue
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            continue
        if last_needed >= len(cells) or any(cells[len(header.names) :]):
            counts = f"{len(cells)} cells under {len(header.names)} columns"
            yield line, BadRow(f"{counts}; text that contains {header.delimiter!r} needs quotes")
        else:
            others = {name: cells[index] for name, index in header.other_columns if index < len(cells)}
            row = others | {name: cells[index] for name, index in header.columns.items()}
            if may_hold_both:
                row[text_field] = row[text_field].replace("\r\n", "\n").replace("\r", "\n")
            yield line, row


def _with_line_feed(line: str) -> str:
    return line.rstrip("\r\n") + "\n" if "\r" in line else line


def _choose_header(lines: list[str], text_field: str, default_delimiter: str, rules: ReadingRules) -> _CsvHeader | None:
    header = _find_header(lines, text_field, default_delimiter)
    if text_field != DEFAULT_TEXT_FIELD:
        return header
    if header is None:
        return _find_standard_schema_header(lines, default_delimiter, rules)
    if not rules.normalizes_rows:
        return header
    # The word "text" may be a line of a quoted message, below the real header.
    above = _find_standard_schema_header(lines[: header.line - 1], default_delimiter, rules)
    if above and len(above.names) > 1:
        return above
    others = tuple((name, index) for index, name in enumerate(header.names) if index not in header.columns.values())
    return (
        header._replace(other_columns=others) if has_conversation_columns(header.names, text_field, rules) else header
    )


def _find_standard_schema_header(lines: list[str], default_delimiter: str, rules: ReadingRules) -> _CsvHeader | None:
    """The header of a file of conversations or token ids."""
    for schema in standard_schemas(rules):
        if header := _find_header(lines, schema.fields[0], default_delimiter):
            names = [name.strip(_CSV_NAME_PADDING).lower() for name in header.names]
            columns = columns_to_read(names, DEFAULT_TEXT_FIELD, rules)
            if columns and all(names.count(name) == 1 for name in columns):
                others = tuple((name, index) for index, name in enumerate(names) if name not in columns)
                return header._replace(columns={name: names.index(name) for name in columns}, other_columns=others)
    return None


def _find_header(lines: list[str], field: str, default_delimiter: str) -> _CsvHeader | None:
    """The first line that, with some delimiter, has exactly one column named `field`."""
    for number, line in enumerate(lines, 1):
        if line.lower().startswith("sep=") and len(line) == 6:  # Excel's way to declare the delimiter
            default_delimiter = line[4]
        for delimiter in dict.fromkeys(default_delimiter + _CSV_DELIMITERS):
            written = _split_csv_line(line.replace("\0", ""), delimiter)
            names = [name.strip(_CSV_NAME_PADDING) for name in written]
            exact = [index for index, name in enumerate(names) if name == field]
            matches = exact or [index for index, name in enumerate(names) if name.lower() == field.lower()]
            if len(matches) != 1:
                continue
            # A title has fewer cells than the header. If an earlier line has as many, this line is data that
            # happens to contain the field's name.
            header_cells = max(2, _count_nonempty(names))
            if all(_count_nonempty(_split_csv_line(above, delimiter)) < header_cells for above in lines[: number - 1]):
                return _CsvHeader(number, delimiter, written, {field: matches[0]})
    return None


def _split_csv_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter), [])


def _count_nonempty(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _table_rows(
    path: Path, stream: IO[bytes], file_format: str, text_field: str, rules: ReadingRules
) -> Iterator[NumberedRow]:
    """The rows of a Parquet or Arrow file. Columns that are not needed are never converted to Python objects."""
    import pyarrow
    import pyarrow.parquet

    from torchtitan.data.files.arrow_rows import columns_to_load, rows_of_batch

    try:
        if file_format == "parquet":
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BLOCK_SIZE, pre_buffer=False)
            names = table.schema_arrow.names
            batches = table.iter_batches(256, columns=columns_to_load(table.schema_arrow, text_field, rules))
        elif stream.read(6) == b"ARROW1":  # Arrow's file format, as opposed to its streaming format
            table = pyarrow.ipc.open_file(stream)
            names = table.schema.names
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            stream.seek(0)
            batches = pyarrow.ipc.open_stream(stream)
            names = batches.schema.names
        columns = columns_to_read(names, text_field, rules)
        if not columns:
            raise UserError(f"{path} has no column {text_field!r}, only {', '.join(names)}. Name one with text_field.")
        number = 1
        for batch in batches:
            if columns == [text_field] and not hasattr(batch.column(text_field).type, "value_field"):
                rows = batch.column(text_field).to_pylist()  # plain values, without a dict for each row
            else:
                rows = rows_of_batch(batch, text_field, rules)
            yield from enumerate(rows, number)
            number += len(rows)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a valid {file_format.capitalize()} file: {error}") from None
