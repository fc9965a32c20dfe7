"""Reads documents from files. A bad one is an error that names its place, unless skipping is asked for."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

from torchtitan.data.files.csv_rows import csv_rows
from torchtitan.data.files.decompression import OnRead, open_bytes, open_text, uncounted
from torchtitan.data.files.discovery import format_of
from torchtitan.data.files.fields import UNDECODABLE, Content, Kind, as_text, columns_to_read, content_of, kind_of
from torchtitan.data.files.json_rows import BrokenRow, json_lines, json_values
from torchtitan.errors import UserError
from torchtitan.utils.files import is_unicode

Document = Iterable[str]  # its text in blocks, as a text file may not fit in memory

_BLOCK = 1 << 20
_ROWS_TRIED = 1000  # for a good one, before skipping is advised
_FILES_TRIED = 32  # to tell what kind of rows a source has
_TABLES = ("parquet", "arrow")


class DocumentReader:
    def __init__(self, text_field: str, skip_bad: bool, on_read: OnRead = uncounted) -> None:
        self.text_field, self.skip_bad, self.on_read = text_field, skip_bad, on_read
        self.accept: Callable[[Content], Any] = as_text  # gives a row's document, or a BrokenRow
        self.skipped = 0
        self.first_skipped = ""  # the place and the reason
        self._has_read_text = False

    def read(self, path: Path) -> Iterator[Any]:
        if format_of(path) in ("text", None):  # a glob spelled its extension
            with open_text(path, self.on_read) as file:
                yield self._blocks(path, file)
        else:
            unit = "row" if format_of(path) in _TABLES else "line"
            yield from self.documents(self._rows(path), f"{path}, {unit}")

    def kind_of_files(self, paths: Sequence[Path]) -> Kind:
        """What the first usable rows of the first files hold. It is text unless they agree on something else."""
        if {format_of(path) for path in paths} & {"text", "tokens", None}:
            return "text"
        kinds: set[Kind | None] = set()
        for path in paths[:_FILES_TRIED]:
            with suppress(UserError), closing(self._rows(path)) as rows:  # reading the file reports the fault
                kinds.add(self.kind_of_rows(row for _, row in itertools.islice(rows, _ROWS_TRIED)))
            if "text" in kinds:
                return "text"
        found = [each for each in kinds if each]
        return found[0] if len(found) == 1 else "text"

    def kind_of_rows(self, rows: Iterable[Any]) -> Kind | None:
        contents = (content_of(row, self.text_field) for row in rows)
        return next((kind_of(content) for content in contents if not isinstance(content, BrokenRow)), None)

    def _rows(self, path: Path) -> Generator[tuple[int, Any], None, None]:
        form = str(format_of(path))
        if form in _TABLES:
            with open_bytes(path, self.on_read, seekable=True) as stream:
                yield from self._table_rows(path, stream, form)
            return
        with open_text(path, self.on_read) as file:
            if form == "csv":
                yield from csv_rows(file, self.text_field, "\t" if ".tsv" in path.name.lower() else ",")
            else:
                yield from json_lines(file) if form == "json_lines" else json_values(file)

    def documents(self, rows: Iterable[tuple[int, Any]], place: str) -> Iterator[Any]:
        """What `accept` makes of each row."""
        rows = iter(rows)
        for number, row in rows:
            document = self._document(row)
            if isinstance(document, BrokenRow):
                later = (self._document(row) for _, row in itertools.islice(rows, _ROWS_TRIED))
                self._reject(document, f"{place} {number}", later)
            else:
                self._has_read_text = True
                yield document

    def _document(self, row: Any) -> Any:
        content = content_of(row, self.text_field)
        return content if isinstance(content, BrokenRow) else self.accept(content)

    def _reject(self, broken: BrokenRow, place: str, others: Iterable[Any] = ()) -> None:
        """Counts a bad row, or stops at it. `others` are then read, to tell whether skipping would leave any text."""
        problem = f"{place}: {broken.reason}"
        if broken.ends_file:
            raise UserError(f"{problem}.")
        if self.skip_bad:
            self.skipped, self.first_skipped = self.skipped + 1, self.first_skipped or problem
        elif self._has_read_text or any(map(_is_usable, others)):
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
                others = ((other,) for other in lines if is_unicode(other))
                self._reject(UNDECODABLE, f"{path}, line {first_line + index}", others)

    def _table_rows(self, path: Path, stream: IO[bytes], form: str) -> Iterator[tuple[int, Any]]:
        import pyarrow
        import pyarrow.parquet

        try:
            if form == "parquet":
                table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BLOCK, pre_buffer=False)
                names = table.schema_arrow.names
                batches = table.iter_batches(256, columns=columns_to_read(names, self.text_field))
            elif stream.read(6) == b"ARROW1":
                table = pyarrow.ipc.open_file(stream)
                names, batches = table.schema.names, map(table.get_batch, range(table.num_record_batches))
            else:
                stream.seek(0)
                batches = pyarrow.ipc.open_stream(stream)
                names = batches.schema.names
            if not (columns := columns_to_read(names, self.text_field)):
                raise UserError(
                    f"{path} has no column {self.text_field!r}, only {', '.join(names)}. Name one with text_field."
                )
            is_alone = columns == [self.text_field]
            parts = (batch.column(self.text_field) if is_alone else batch.select(columns) for batch in batches)
            yield from enumerate((row for part in parts for row in part.to_pylist()), 1)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not a valid {form.capitalize()} file: {error}") from None


def _is_usable(document: Any) -> bool:
    return bool(document[0].strip()) if isinstance(document, tuple) else not isinstance(document, BrokenRow)
