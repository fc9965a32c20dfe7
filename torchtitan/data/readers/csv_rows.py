"""Rows of a CSV file, with the delimiter that its header shows."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO, Any

from torchtitan.data.readers.json_rows import MAX_ROW_CHARACTERS, BrokenRow

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20  # spreadsheets often have a title above the header


def csv_rows(file: IO[str], field: str, usual_delimiter: str) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS), "")
    top = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    header = _find_header(top, field, usual_delimiter)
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
        if column >= len(cells) or any(cells[len(names) :]):
            reason = f"{len(cells)} cells under {len(names)} columns; text that holds {delimiter!r} needs quotes"
            yield line, BrokenRow(reason)
        else:
            yield line, cells[column]


def _find_header(top: list[str], field: str, usual: str) -> tuple[int, str, list[str], int] | None:
    for number, line in enumerate(top, 1):
        if line.lower().startswith("sep=") and len(line) == 6:
            usual = line[4]
        for delimiter in dict.fromkeys(usual + _DELIMITERS):
            names = next(csv.reader([line.rstrip("\n").replace("\0", "")], delimiter=delimiter), [])
            bare = [name.strip(' "\xa0') for name in names]
            exact = [index for index, name in enumerate(bare) if name == field]
            loose = [index for index, name in enumerate(bare) if name.lower() == field.lower()]
            # A title has fewer cells. Under a line with as many, this one is data that happens to hold the name.
            above = (next(csv.reader([text.rstrip("\n")], delimiter=delimiter), []) for text in top[: number - 1])
            if len(exact or loose) == 1 and all(
                sum(map(bool, cells)) < max(2, sum(map(bool, bare))) for cells in above
            ):
                return number, delimiter, names, (exact or loose)[0]
    return None
