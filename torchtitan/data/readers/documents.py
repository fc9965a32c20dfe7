"""Reads documents from files. A bad one is an error that names its place, unless skipping is asked for."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from torchtitan.data.readers.csv_rows import csv_rows
from torchtitan.data.readers.decompression import OnRead, open_bytes, open_text, uncounted
from torchtitan.data.readers.discovery import format_of
from torchtitan.data.readers.json_rows import BrokenRow, json_lines, json_values
from torchtitan.errors import UserError
from torchtitan.utils.files import is_unicode

Document = Iterable[str]  # its text in blocks, as a text file may not fit in memory

_BLOCK = 1 << 20
_ROWS_TRIED = 1000  # for a good one, before skipping is advised
_UNDECODABLE = BrokenRow("the text is not valid Unicode; save the file as UTF-8")


class DocumentReader:
    def __init__(self, text_field: str, skip_bad: bool, on_read: OnRead = uncounted) -> None:
        self.text_field, self.skip_bad, self.on_read = text_field, skip_bad, on_read
        self.skipped = 0
        self.first_skipped = ""  # the place and the reason
        self._has_read_text = False

    def read(self, path: Path) -> Iterator[Document]:
        kind = format_of(path) or "text"  # a glob spelled its extension
        if kind in ("parquet", "arrow"):
            with open_bytes(path, self.on_read, seekable=True) as stream:
                yield from self.documents(self._table_rows(path, stream, kind), f"{path}, row")
            return
        with open_text(path, self.on_read) as file:
            if kind == "text":
                yield self._blocks(path, file)
            elif kind == "csv":
                delimiter = "\t" if ".tsv" in path.name.lower() else ","
                yield from self.documents(csv_rows(file, self.text_field, delimiter), f"{path}, line")
            else:
                rows = json_lines(file) if kind == "json_lines" else json_values(file)
                yield from self.documents(rows, f"{path}, line")

    def documents(self, rows: Iterable[tuple[int, Any]], place: str) -> Iterator[Document]:
        rows = iter(rows)
        for number, row in rows:
            text = self.text_of(row)
            if isinstance(text, str):
                self._has_read_text = True
                yield (text,)
            else:
                later = (self.text_of(row) for _, row in itertools.islice(rows, _ROWS_TRIED))
                self._reject(text, f"{place} {number}", later)

    def text_of(self, row: Any) -> str | BrokenRow:
        if isinstance(row, dict):
            if self.text_field not in row:
                fields = ", ".join(map(str, row))[:200] or "none"
                return BrokenRow(f"no field {self.text_field!r} (it has {fields}); name yours with text_field")
            row = row[self.text_field]
        if isinstance(row, BrokenRow):
            return row
        if not isinstance(row, str):
            hint = "; join it into one string, or name another field with text_field" * isinstance(row, list | dict)
            kind = "null" if row is None else type(row).__name__
            return BrokenRow(f"{self.text_field!r} should be text, not {kind}{hint}")
        return row if is_unicode(row) else _UNDECODABLE

    def _reject(self, broken: BrokenRow, place: str, others: Iterable[str | BrokenRow] = ()) -> None:
        """Counts a bad row, or stops at it. `others` are then read, to tell whether skipping would leave any text."""
        problem = f"{place}: {broken.reason}"
        if broken.ends_file:
            raise UserError(f"{problem}.")
        if self.skip_bad:
            self.skipped, self.first_skipped = self.skipped + 1, self.first_skipped or problem
        elif self._has_read_text or any(isinstance(text, str) and text.strip() for text in others):
            raise UserError(f"{problem}. To skip such rows, add --training.skip_bad_documents.")
        else:
            raise UserError(f"{problem}. No usable row was found after it either.")

    def _blocks(self, path: Path, file: IO[str]) -> Iterator[str]:
        line = 1
        try:
            while block := file.read(_BLOCK) + file.readline(_BLOCK):
                if "\0" in block and format_of(path) is None:
                    raise UserError(f"{path} is not plain text: it holds NUL bytes. Narrow the glob to leave it out.")
                if is_unicode(block):
                    self._has_read_text = True
                    yield block
                else:
                    yield from self._valid_lines(path, block, line)
                line += block.count("\n")
        except OSError as error:  # raised in our consumer, where open_text cannot catch it
            raise UserError(f"Cannot read {path}: {error}.") from None

    def _valid_lines(self, path: Path, block: str, first_line: int) -> Iterator[str]:
        lines = block.split("\n")
        for index, text in enumerate(lines):
            if is_unicode(text):
                yield text + "\n" * (index < len(lines) - 1)
            else:
                self._reject(
                    _UNDECODABLE, f"{path}, line {first_line + index}", (other for other in lines if is_unicode(other))
                )

    def _table_rows(self, path: Path, stream: IO[bytes], kind: str) -> Iterator[tuple[int, Any]]:
        import pyarrow
        import pyarrow.parquet

        try:
            if kind == "parquet":
                table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BLOCK, pre_buffer=False)
                names, batches = table.schema_arrow.names, table.iter_batches(256, columns=[self.text_field])
            elif stream.read(6) == b"ARROW1":
                table = pyarrow.ipc.open_file(stream)
                names, batches = table.schema.names, map(table.get_batch, range(table.num_record_batches))
            else:
                stream.seek(0)
                batches = pyarrow.ipc.open_stream(stream)
                names = batches.schema.names
            if self.text_field not in names:
                raise UserError(
                    f"{path} has no column {self.text_field!r}, only {', '.join(names)}. Name one with text_field."
                )
            values = (value for batch in batches for value in batch.column(self.text_field).to_pylist())
            yield from enumerate(values, 1)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not a valid {kind.capitalize()} file: {error}") from None
