"""Rows of a CSV file, with the delimiter that its header shows."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO, Any

from torchtitan.data.files.fields import DEFAULT_FIELD, OTHER_FIELDS, columns_to_read
from torchtitan.data.files.json_rows import MAX_ROW_CHARACTERS, BrokenRow

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20  # spreadsheets often have a title above the header
_AROUND_NAMES = ' "\xa0'
_Header = tuple[int, str, list[str], int]  # its line, the delimiter, the names, and the field's column


def csv_rows(file: IO[str], field: str, usual_delimiter: str) -> Iterator[tuple[int, Any]]:
    """Each row is the field's cell or, where other columns stand in for it, a dict of them."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS), "")
    top = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    header = _find_header(top, field, usual_delimiter)
    others: dict[str, int] = {}
    if header is None and field == DEFAULT_FIELD:
        header, others = _find_other_header(top, usual_delimiter)
    if header is None:
        first = next((line.strip() for line in top if line.strip()), None)
        if first is not None:
            reason = f"the header {first[:200]!r} has no single column {field!r}; name yours with text_field"
            yield 1, BrokenRow(reason, ends_file=True)
        return
    header_line, delimiter, names, column = header
    padded = any(name.startswith(" ") for name in names[1:])  # typed as "id, text"
    rest = itertools.chain(top[header_line:], lines)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            yield line, BrokenRow(f"not valid CSV ({error}); check the row's quotes")
            continue
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            continue
        if max(others.values(), default=column) >= len(cells) or any(cells[len(names) :]):
            reason = f"{len(cells)} cells under {len(names)} columns; text that holds {delimiter!r} needs quotes"
            yield line, BrokenRow(reason)
        else:
            yield line, {name: cells[index] for name, index in others.items()} or cells[column]


def _find_other_header(top: list[str], usual: str) -> tuple[_Header | None, dict[str, int]]:
    """The header of conversations or token ids, and the columns to read by name."""
    for field, *_ in OTHER_FIELDS:
        if header := _find_header(top, field, usual):
            names = [name.strip(_AROUND_NAMES).lower() for name in header[2]]
            columns = columns_to_read(names, DEFAULT_FIELD)
            if columns and all(names.count(name) == 1 for name in columns):
                return header, {name: names.index(name) for name in columns}
    return None, {}


def _find_header(top: list[str], field: str, usual: str) -> _Header | None:
    for number, line in enumerate(top, 1):
        if line.lower().startswith("sep=") and len(line) == 6:
            usual = line[4]
        for delimiter in dict.fromkeys(usual + _DELIMITERS):
            names = next(csv.reader([line.rstrip("\n").replace("\0", "")], delimiter=delimiter), [])
            bare = [name.strip(_AROUND_NAMES) for name in names]
            exact = [index for index, name in enumerate(bare) if name == field]
            loose = [index for index, name in enumerate(bare) if name.lower() == field.lower()]
            # A title has fewer cells. Under a line with as many, this one is data that happens to hold the name.
            above = (next(csv.reader([text.rstrip("\n")], delimiter=delimiter), []) for text in top[: number - 1])
            if len(exact or loose) == 1 and all(
                sum(map(bool, cells)) < max(2, sum(map(bool, bare))) for cells in above
            ):
                return number, delimiter, names, (exact or loose)[0]
    return None
