"""Reads documents from files or rows. A bad row is an error that gives its location, unless skipping is enabled."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from torchtitan.data.files.decompression import ProgressCallback, open_text
from torchtitan.data.files.discovery import format_of
from torchtitan.data.files.parsers import TABLE_FORMATS, NumberedRow, parse_file
from torchtitan.data.files.remarks import Remark
from torchtitan.data.files.rows import (
    UNDECODABLE,
    BadRow,
    Content,
    RowKind,
    kind_of_rows,
    parse_row,
    remarks_on,
    wrong_kind,
)
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules
from torchtitan.errors import UserError
from torchtitan.utils.files import is_unicode

TextDocument = Iterable[str]  # the text in blocks, because a text file may not fit in memory

_BLOCK_CHARACTERS = 1 << 20
_ROWS_TO_SEARCH = 1000  # how far to look for a usable row
_FILES_TO_CLASSIFY = 32
_MAX_NOTES = 20  # for warnings, and again for the others. Notes name the user's fields, of which there can be many


class Note(NamedTuple):
    """How many rows have something that does not reach the tokens as it was written."""

    count: int  # type: ignore[assignment]
    first: str  # the location of the first such row
    is_warning: bool  # False for what is usually harmless, such as an unused id column


def as_text(content: Content) -> tuple[str] | BadRow:
    return (content,) if isinstance(content, str) else wrong_kind(content, "text")


def kind_of_files(paths: Sequence[Path], text_field: str, rules: ReadingRules = LATEST_RULES) -> RowKind:
    """The kind of the first usable row in each of the first files. It is text unless they all agree on another."""
    if any(format_of(path) in ("text", "tokens", None) for path in paths):
        return "text"
    kinds: set[RowKind] = set()
    for path in paths[:_FILES_TO_CLASSIFY]:
        # An unreadable file is reported later, when it is tokenized.
        with suppress(UserError), closing(parse_file(path, text_field, rules)) as numbered_rows:
            first_rows = (row for _, row in itertools.islice(numbered_rows, _ROWS_TO_SEARCH))
            if kind := kind_of_rows(first_rows, text_field, rules):
                kinds.add(kind)
        if "text" in kinds:
            return "text"
    return kinds.pop() if len(kinds) == 1 else "text"


class DocumentReader:
    """Makes one pass over a source, and counts its rows, those that it skips, and what they lose."""

    def __init__(
        self,
        text_field: str,
        skip_bad: bool,
        convert: Callable[[Content], Any] = as_text,
        on_progress: ProgressCallback | None = None,
        rules: ReadingRules = LATEST_RULES,
    ) -> None:
        """`convert` turns a row's content into the document to yield, or rejects it by returning a `BadRow`."""
        self.text_field = text_field
        self.skip_bad = skip_bad
        self.convert = convert
        self.on_progress = on_progress
        self.rules = rules
        self.rows = 0  # including bad rows. A plain text file counts as one
        self.notes: dict[str, Note] = {}  # by a phrase that continues "12 rows ..."
        self.skipped = 0
        self.first_skipped = ""  # the location of the first skipped row, and the reason
        self._has_read_a_document = False

    def read_file(self, path: Path) -> Iterator[Any]:
        """One document for each row. A plain text file is a single document, to be consumed before the next."""
        file_format = format_of(path)
        if file_format in ("text", None):  # an unknown extension gets here only if the user's glob named it
            self.rows += 1
            with open_text(path, self.on_progress) as file:
                yield self._text_blocks(path, file)
        else:
            unit = "row" if file_format in TABLE_FORMATS else "line"
            yield from self.read_rows(
                parse_file(path, self.text_field, self.rules, self.on_progress), f"{path}, {unit}"
            )

    def read_rows(self, rows: Iterable[NumberedRow], location: str) -> Iterator[Any]:
        """One document for each usable row. In messages, a row's number is appended to `location`."""
        rows = iter(rows)
        for number, row in rows:
            self.rows += 1
            content = parse_row(row, self.text_field, self.rules)
            document = self._to_document(content)
            if isinstance(content, BadRow) or isinstance(document, BadRow):
                next_rows = itertools.islice(rows, _ROWS_TO_SEARCH)
                following = (self._to_document(parse_row(row, self.text_field, self.rules)) for _, row in next_rows)
                self._skip_or_raise(document, f"{location} {number}", following)
                continue
            if remarks := remarks_on(row, content, self.text_field, self.rules):
                self._count(remarks, f"{location} {number}")
            self._has_read_a_document = True
            yield document

    def _to_document(self, content: Content | BadRow) -> Any:
        return content if isinstance(content, BadRow) else self.convert(content)

    def _count(self, remarks: Iterable[Remark], location: str) -> None:
        counted = set()
        for phrase, is_warning in sorted(remarks):
            if (
                phrase not in self.notes
                and sum(note.is_warning == is_warning for note in self.notes.values()) >= _MAX_NOTES
            ):
                phrase = "lose something else" if is_warning else "have other fields that are not used"
            if phrase not in counted:
                note = self.notes.get(phrase, Note(0, location, is_warning))
                self.notes[phrase] = note._replace(count=note.count + 1)
                counted.add(phrase)

    def _skip_or_raise(self, bad_row: BadRow, location: str, other_documents: Iterable[Any]) -> None:
        """`other_documents` is consumed only before raising, to tell whether skipping would leave any data."""
        problem = f"{location}: {bad_row.reason}"
        if bad_row.is_fatal:
            raise UserError(f"{problem}.")
        if self.skip_bad:
            self.skipped += 1
            self.first_skipped = self.first_skipped or problem
        elif self._has_read_a_document or any(map(_is_usable, other_documents)):
            raise UserError(f"{problem}. To skip such rows, add --training.skip_bad_documents.")
        else:
            raise UserError(f"{problem}. No usable row was found after it either.")

    def _text_blocks(self, path: Path, file: IO[str]) -> Iterator[str]:
        line = 1
        try:
            while block := file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS):
                if "\0" in block and format_of(path) is None:
                    raise UserError(f"{path} is not plain text: it has NUL bytes. Narrow the glob to leave it out.")
                if is_unicode(block):
                    self._has_read_a_document = True
                    yield block
                else:
                    yield from self._decodable_lines(path, block, line)
                line += block.count("\n")
        except OSError as error:  # this generator runs in its consumer's frame, where open_text cannot catch errors
            raise UserError(f"Cannot read {path}: {error}.") from None

    def _decodable_lines(self, path: Path, block: str, first_line: int) -> Iterator[str]:
        lines = block.split("\n")
        for index, text in enumerate(lines):
            if is_unicode(text):
                yield text if index == len(lines) - 1 else text + "\n"
            else:
                other_lines = ((other,) for other in lines if is_unicode(other))
                self._skip_or_raise(UNDECODABLE, f"{path}, line {first_line + index}", other_lines)


def _is_usable(document: Any) -> bool:
    if isinstance(document, tuple):  # text
        return bool(document[0].strip())
    return not isinstance(document, BadRow)
