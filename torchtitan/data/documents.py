"""Reads documents from files. A bad one is an error that names its place, unless skipping is asked for."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from torchtitan.data.csv_rows import csv_rows
from torchtitan.data.discovery import format_of
from torchtitan.data.json_rows import Broken, json_lines, json_values
from torchtitan.data.opening import READ_ERRORS, OnRead, open_bytes, open_text
from torchtitan.errors import UserError
from torchtitan.files import is_unicode

Document = Iterable[str]  # its text in blocks, as a text file may not fit in memory

_BLOCK = 1 << 20
_UNDECODABLE = Broken("the text is not valid Unicode; save the file as UTF-8")


class DocumentReader:
    def __init__(self, text_field: str, skip_bad: bool, on_read: OnRead = lambda count: None) -> None:
        self.text_field, self.skip_bad, self.on_read = text_field, skip_bad, on_read
        self.skipped = 0

    def read(self, path: Path) -> Iterator[Document]:
        kind = format_of(path)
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
        for number, row in rows:
            text = self._text_of(row)
            if isinstance(text, str):
                yield (text,)
            else:
                self._reject(text, f"{place} {number}")

    def _text_of(self, row: Any) -> str | Broken:
        if isinstance(row, dict):
            if self.text_field not in row:
                fields = ", ".join(map(str, row))[:200] or "none"
                return Broken(f"no field {self.text_field!r} (it has {fields}); name yours with text_field")
            row = row[self.text_field]
        if isinstance(row, Broken):
            return row
        if not isinstance(row, str):
            return Broken(f"{self.text_field!r} should be text, not {'null' if row is None else type(row).__name__}")
        return row if is_unicode(row) else _UNDECODABLE

    def _reject(self, broken: Broken, place: str) -> None:
        if broken.ends_file:
            raise UserError(f"{place}: {broken.reason}.")
        if not self.skip_bad:
            raise UserError(f"{place}: {broken.reason}. To skip such rows, add --training.skip_bad_documents.")
        self.skipped += 1

    def _blocks(self, path: Path, file: IO[str]) -> Iterator[str]:
        line = 1
        try:
            while block := file.read(_BLOCK) + file.readline(_BLOCK):
                if is_unicode(block):
                    yield block
                else:
                    yield from self._valid_lines(path, block, line)
                line += block.count("\n")
        except READ_ERRORS as error:  # raised in our consumer, where open_text cannot catch it
            raise UserError(f"Cannot read {path}: {error}.") from None

    def _valid_lines(self, path: Path, block: str, first_line: int) -> Iterator[str]:
        lines = block.split("\n")
        for index, text in enumerate(lines):
            if is_unicode(text):
                yield text + "\n" * (index < len(lines) - 1)
            else:
                self._reject(_UNDECODABLE, f"{path}, line {first_line + index}")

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
