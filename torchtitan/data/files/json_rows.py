"""Rows of JSON and JSON Lines files, one at a time, each with its line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

MAX_ROW_CHARACTERS = 1 << 28
_BLOCK = 1 << 20
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string can mean only one thing


@dataclass(frozen=True)
class BrokenRow:
    """Stands for a row that could not be read."""

    reason: str
    ends_file: bool = False  # the next row cannot be found, so skipping is no option


_TOO_LONG = BrokenRow(f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters", ends_file=True)


def _not_json(error: Exception, *, ends_file: bool = False) -> BrokenRow:
    reason = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
    return BrokenRow(f"not valid JSON ({reason})", ends_file)


def json_lines(file: IO[str], first_line: int = 1) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), first_line):
        if len(line) == MAX_ROW_CHARACTERS:
            yield number, _TOO_LONG
        elif line := line.lstrip("\ufeff").strip():  # joined files bring their byte-order marks along
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                yield number, _not_json(error)


def json_values(file: IO[str]) -> Iterator[tuple[int, Any]]:
    """The items of a top-level array, or values that follow one another. Many a .json holds JSON Lines."""
    line, text = 1, file.readline(_BLOCK)
    while text.isspace():
        line, text = line + text.count("\n"), file.readline(_BLOCK)
    text = text.lstrip()
    if text.startswith("{") and text.endswith("\n") and text.rstrip().endswith("}"):
        try:
            first = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            first = _not_json(error)
        yield line, first
        yield from json_lines(file, line + 1)
    else:
        yield from _scan(file, text, line)


def _scan(file: IO[str], text: str, line: int) -> Iterator[tuple[int, Any]]:
    in_array = text.startswith("[")
    counted = position = int(in_array)
    while True:
        position = _BETWEEN_ROWS.match(text, position).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text.startswith("]", position):
            in_array, position = False, position + 1
            continue
        try:
            value, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            # An error near the end of the buffer, or an open string, may only mean that more must be read.
            at = getattr(error, "pos", -_BLOCK)
            may_go_on = at >= len(text) - 16 or str(error).startswith("Unterminated")
            more = file.read(max(_BLOCK, len(text) - position)) if may_go_on else ""
            if len(text) - position > MAX_ROW_CHARACTERS:
                yield line, _TOO_LONG
            elif more:
                text, counted, position = text[position:] + more, 0, 0
                continue
            elif in_array or position < len(text):
                yield line + text.count("\n", position, max(at, position)), _not_json(error, ends_file=True)
            return
        yield line, value
