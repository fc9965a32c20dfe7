"""Opens local files, and the built-in corpus, as one sequence of tokens."""

import itertools
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.progress import DownloadColumn, Progress

from torchtitan.data.cache import CacheEntry
from torchtitan.data.discovery import format_of
from torchtitan.data.documents import Document, DocumentReader
from torchtitan.data.segments import Corpus, Segment, token_file
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.errors import UserError
from torchtitan.log import logger, terminal

# Files are cached in runs of about this size: an interrupt loses one run, and ranks can build several.
_ENTRY_BYTES = 256 << 20


@dataclass(frozen=True)
class Tokenizing:
    tokenizer: Tokenizer | None
    vocab_size: int
    cache: Path
    skip_bad: bool

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError("Text needs a tokenizer, and model.hf_assets_path holds none. Set model.tokenizer_path.")
        return self.tokenizer


def open_files(paths: Sequence[Path], text_field: str, how: Tokenizing) -> Corpus:
    console = terminal()
    columns = (*Progress.get_default_columns(), DownloadColumn())
    progress = Progress(*columns, console=console, transient=True, disable=console is None)
    reader = DocumentReader(text_field, how.skip_bad)
    parts: list[Segment | CacheEntry] = []
    missing: dict[CacheEntry, int] = {}
    for are_tokens, group in itertools.groupby(paths, lambda path: format_of(path) == "tokens"):
        if are_tokens:
            parts += [token_file(path, how.vocab_size) for path in group]
            continue
        for run in _runs(list(group)):
            entry = CacheEntry(how.cache, how.need_tokenizer(), reader, _stamps(run), partial(_read_files, run))
            parts.append(entry.find() or entry)
            if parts[-1] is entry:
                missing[entry] = sum(path.stat().st_size for path in run)
    if missing:
        logger.info(f"Tokenizing {sum(missing.values()) / 1e6:,.1f} MB into {how.cache}")
        with progress:
            reader.on_read = partial(progress.advance, progress.add_task("Tokenizing", total=sum(missing.values())))
            for entry in missing:
                entry.build(wait=False)  # what another process is building is waited for below
    return join([part if isinstance(part, Segment) else part.build(wait=True) for part in parts], how.vocab_size)


def join(built: Sequence[Segment | None], vocab_size: int) -> Corpus:
    segments = [segment for segment in built if segment is not None]
    if len(segments) < len(built):
        raise UserError("The token cache changed while it was being built. Run again.")
    if skipped := sum(segment.skipped for segment in segments):
        logger.warning(f"Skipped {skipped:,} bad rows or lines, as training.skip_bad_documents allows.")
    return Corpus(segments if any(segment.has_text for segment in segments) else [], vocab_size)


def _runs(paths: list[Path]) -> Iterator[list[Path]]:
    run: list[Path] = []
    size = 0
    for path in paths:
        run.append(path)
        try:
            size += path.stat().st_size
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        if size >= _ENTRY_BYTES or path is paths[-1]:
            yield run
            run, size = [], 0


def _stamps(paths: list[Path]) -> list[tuple[str, str, int, int, int]]:
    """The change time catches an edit that kept the size and restored the modification time."""
    stats = [(path, path.stat()) for path in paths]
    return [(str(path.resolve()), path.name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]


def _read_files(paths: list[Path], reader: DocumentReader) -> Iterator[Document]:
    for path in paths:
        yield from reader.read(path)


def open_builtin(how: Tokenizing) -> Corpus:
    """The reference text and top-level modules of this Python. It differs between Python versions."""
    library = Path(sysconfig.get_path("stdlib"))
    # Names with a leading underscore include files that record how this Python was built.
    modules = sorted(path for path in library.glob("[a-z]*.py") if path.name != "sitecustomize.py")

    def read(reader: DocumentReader) -> Iterator[Document]:
        from pydoc_data.topics import topics

        yield from ((text,) for _, text in sorted(topics.items()))
        yield from ((path.read_text(encoding="utf-8", errors="replace"),) for path in modules)

    source = ["builtin", _stamps(modules)]
    entry = CacheEntry(how.cache, how.need_tokenizer(), DocumentReader("", False), source, read)
    return join([entry.find() or entry.build(wait=True)], how.vocab_size)
