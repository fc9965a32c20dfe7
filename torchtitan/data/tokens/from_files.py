"""Opens local files, and the built-in corpus, as a corpus of tokens."""

import itertools
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rich.progress import DownloadColumn, Progress

from torchtitan.data.chat.entry import ConversationsEntry
from torchtitan.data.chat.template import ChatTemplate
from torchtitan.data.files.decompression import uncounted
from torchtitan.data.files.discovery import format_of
from torchtitan.data.files.documents import Document, DocumentReader
from torchtitan.data.files.fields import Kind
from torchtitan.data.tokens.cache import CachedShard, CacheEntry, ReadSource, TextEntry, add_digests
from torchtitan.data.tokens.corpus import Corpus, TokenShard
from torchtitan.data.tokens.document_starts import mark_documents
from torchtitan.data.tokens.flagged import TokenIdsEntry
from torchtitan.data.tokens.formats import TokenFile, token_header
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import logger, terminal

# Files are cached in runs of about this size: an interrupt loses one run, and ranks can build several.
_ENTRY_BYTES = 256 << 20


@dataclass(frozen=True)
class Tokenizing:
    """The settings with which text becomes tokens."""

    tokenizer: Tokenizer | None
    vocab_size: int
    cache: Path
    skip_bad: bool
    mask_documents: bool = False
    chat_template: Callable[[], ChatTemplate | None] = lambda: None  # asked only for conversations
    kind: Kind = "text"  # of the rows

    def entry(self, reader: DocumentReader, source: Any, read: ReadSource, max_tokens: int | None = None) -> CacheEntry:
        """The cache entry for this kind of row. Conversations are read whole, whatever `max_tokens` is."""
        if self.kind == "text":
            return TextEntry(self.cache, self.need_tokenizer(), reader, source, read, max_tokens)
        if self.kind == "token ids":
            return TokenIdsEntry(self.cache, self.vocab_size, reader, source, read, max_tokens)
        if (template := self.chat_template()) is None:
            raise UserError(
                f"Conversations need a chat template, and the tokenizer ({self.need_tokenizer().name}) has none. "
                "Set model.chat_template to a Jinja file, or model.tokenizer_path to an instruct model's tokenizer."
            )
        return ConversationsEntry(self.cache, template, reader, source, read)

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError("Text needs a tokenizer, and model.hf_assets_path holds none. Set model.tokenizer_path.")
        return self.tokenizer


def open_files(
    paths: Sequence[Path], text_field: str, how: Tokenizing, token_dtype: str | None = None, section: str = "training"
) -> Corpus:
    reader = DocumentReader(text_field, how.skip_bad)
    parts = list(_parts(paths, reader, how))
    files = [token_header(part, token_dtype, section) for part, _ in parts if isinstance(part, Path)]
    add_digests([*files, *(file.index for file in files if file.index)], how.vocab_size, how.cache)
    _check_token_dtype(files, how.vocab_size, section)
    ready: dict[Path | CacheEntry, TokenShard | None] = {file.path: file for file in files}
    entries = {part: run for part, run in parts if isinstance(part, CacheEntry)}
    ready.update({entry: entry.find() for entry in entries})
    ready.update(_build({entry: run for entry, run in entries.items() if ready[entry] is None}, reader, how).items())
    corpus = join([ready[part] for part, _ in parts], how.vocab_size)
    if how.mask_documents and how.kind != "conversations" and len(corpus) > 1:
        mark_documents(corpus, paths, how.tokenizer)
    return corpus


def is_tokenized(paths: Sequence[Path], text_field: str, how: Tokenizing) -> bool:
    """Whether the cache holds all the text of these files."""
    parts = _parts(paths, DocumentReader(text_field, how.skip_bad), how)
    return all(isinstance(part, Path) or part.recorded() for part, _ in parts)


def _parts(
    paths: Sequence[Path], reader: DocumentReader, how: Tokenizing
) -> Iterator[tuple[Path | CacheEntry, list[Path]]]:
    """Token files and cache entries in order, each with the files that it stands for."""
    for are_tokens, group in itertools.groupby(paths, lambda path: format_of(path) == "tokens"):
        if are_tokens:
            yield from ((path, [path]) for path in group)
            continue
        for run in _runs(list(group)):
            entry = how.entry(reader, _stamps(run), partial(_read_files, run))
            entry.paths = run
            yield entry, run


def _build(
    missing: dict[CacheEntry, list[Path]], reader: DocumentReader, how: Tokenizing
) -> dict[CacheEntry, TokenShard | None]:
    new = [path for entry, run in missing.items() if not entry.recorded() for path in run]
    size = sum(path.stat().st_size for path in new)
    if new:
        logger.info(f"Tokenizing {size / 1e6:,.1f} MB into {how.cache}")
    if len(new) < sum(map(len, missing.values())):
        logger.info(f"Verifying the entries in {how.cache} that have no checksums yet")
    console = terminal() if new else None
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console, transient=True, disable=console is None) as progress:
        reader.on_read = partial(progress.advance, progress.add_task("Tokenizing", total=size))
        built = {entry: entry.build(wait=False) for entry in missing}
    reader.on_read = uncounted  # the reader outlives the bar, to rebuild a damaged entry
    # What another process was building is waited for.
    return {entry: shard or entry.build(wait=True) for entry, shard in built.items()}


def _check_token_dtype(files: Sequence[TokenFile], vocab_size: int, section: str) -> None:
    """Halves of 32-bit tokens pass for 16-bit ones, but the upper half is at most 3 in a vocabulary of 2¹⁸."""
    for file in (file for file in files if file.is_bare and file.dtype == "<u2" and file.length >= 64):
        tokens = file.read(0, 2048, vocab_size)
        if tokens[1::2].max() <= 3 < tokens[::2].max():
            logger.warning(
                f"{section}.token_dtype is uint16, but {file.path} looks like uint32: every second token is near 0."
            )
            return


def join(built: Sequence[TokenShard | None], vocab_size: int) -> Corpus:
    shards = [shard for shard in built if shard is not None]
    if len(shards) < len(built):
        raise UserError("The token cache changed while it was being built. Run again.")
    if old := [shard for shard in shards if isinstance(shard, CachedShard) and not shard.has_checksums]:
        logger.warning(
            f"Cannot add checksums to the token cache in {old[0].path.parent}, so each process reads an entry whole "
            "before it first uses it. To spare that, run `torchtitan prepare` once as a user who may write there."
        )
    has_text = any(shard.has_text for shard in shards)
    if skipped := sum(shard.skipped for shard in shards):
        first = next((f" The first: {shard.first_skipped}." for shard in shards if shard.first_skipped), "")
        if not has_text:
            cause = first or " Run without it to see why."
            raise UserError(f"training.skip_bad_documents skipped {skipped:,} rows or lines, and left no text.{cause}")
        logger.warning(f"Skipped {skipped:,} bad rows or lines, as training.skip_bad_documents allows.{first}")
    return Corpus(shards if has_text else [], vocab_size)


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
    """Identifies the files. The change time catches an edit that kept the size and restored the modification time."""
    stats = [(path, path.stat()) for path in paths]
    return [(str(path.resolve()), path.name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]


def _read_files(paths: list[Path], reader: DocumentReader) -> Iterator[Document | Path]:
    for path in paths:
        yield path
        yield from reader.read(path)


def open_builtin(how: Tokenizing) -> Corpus:
    """The reference text and top-level modules of this Python. It differs between Python versions."""
    library = Path(sysconfig.get_path("stdlib"))
    # Names with a leading underscore include files that record how this Python was built.
    modules = sorted(path for path in library.glob("[a-z]*.py") if path.name != "sitecustomize.py")
    source = ["builtin", _stamps(modules)]
    read = partial(_read_builtin, modules)
    entry = TextEntry(how.cache, how.need_tokenizer(), DocumentReader("", False), source, read)
    return join([entry.find() or entry.build(wait=True)], how.vocab_size)


def _read_builtin(modules: list[Path], reader: DocumentReader) -> Iterator[Document]:
    from pydoc_data.topics import topics

    yield from ((text,) for _, text in sorted(topics.items()))
    yield from ((path.read_text(encoding="utf-8", errors="replace"),) for path in modules)
