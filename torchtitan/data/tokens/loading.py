"""Opens a source as a `Corpus`. Token files are read in place, and everything else goes through the token cache."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from rich.progress import DownloadColumn, Progress

from torchtitan.data.chat.template import ChatTemplate
from torchtitan.data.files.bucket import is_remote, map_files
from torchtitan.data.files.discovery import format_of
from torchtitan.data.files.rows import RowKind
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules
from torchtitan.data.tokens.cache import CachedShard, CacheEntry, DocumentSource
from torchtitan.data.tokens.corpus import Corpus, FileStamp, TokenShard
from torchtitan.data.tokens.digests import SavedDigest, add_digests
from torchtitan.data.tokens.encoders import ConversationEncoder, Encoder, TextEncoder, TokenIdsEncoder
from torchtitan.data.tokens.formats import TokenFile, read_token_file
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import logger, terminal
from torchtitan.utils.store import once

T = TypeVar("T")

# Files are grouped into cache entries of about this size, so that an interruption loses only one entry and several
# ranks can tokenize at once.
_ENTRY_BYTES = 256 << 20


@dataclass(frozen=True)
class EncodingOptions:
    """The run's settings that determine how its sources become tokens."""

    tokenizer: Tokenizer | None
    vocab_size: int
    cache_folder: Path
    skip_bad: bool
    mask_documents: bool = False
    get_chat_template: Callable[[], ChatTemplate | None] = lambda: None  # called only if there are conversations
    rules: ReadingRules = LATEST_RULES  # each dataset replaces this with its own
    saved_digests: dict[str, SavedDigest] = field(default_factory=dict)  # by URL; opening a file adds its own

    def encoder_for(self, kind: RowKind) -> Encoder:
        if kind == "text":
            return TextEncoder(self.require_tokenizer())
        if kind == "token ids":
            return TokenIdsEncoder(self.vocab_size, self.rules)
        template = self.get_chat_template()
        if template is None:
            raise UserError(
                f"Conversations need a chat template, and the tokenizer ({self.require_tokenizer().name}) has none. "
                "Set model.chat_template to a Jinja file, or model.tokenizer_path to an instruct model's tokenizer."
            )
        return ConversationEncoder(template, self.rules)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError("Text needs a tokenizer, and model.hf_assets_path holds none. Set model.tokenizer_path.")
        return self.tokenizer


def open_files(
    paths: Sequence[Path],
    text_field: str,
    options: EncodingOptions,
    kind: RowKind = "text",
    token_dtype: str | None = None,
    section: str = "training",
) -> Corpus:
    """The tokens of these files, in order. `section` names the config section in messages."""
    plan = list(plan_shards(paths, text_field, options, kind))
    token_files = _read_token_files(
        [item for item in plan if not isinstance(item, CacheEntry)], token_dtype, options, section
    )

    shards: dict[Path | CacheEntry, TokenShard | None] = {file.path: file for file in token_files}
    entries = [item for item in plan if isinstance(item, CacheEntry)]
    shards.update(_build_entries(entries, options.cache_folder).items())
    return _to_corpus([shards[item] for item in plan], options.vocab_size)


def open_documents(
    source: DocumentSource, options: EncodingOptions, kind: RowKind = "text", max_tokens: int | None = None
) -> Corpus:
    """The tokens of a source that is not local files, from a single cache entry."""
    entry = CacheEntry(options.cache_folder, options.encoder_for(kind), source, max_tokens)
    return _to_corpus([entry.build(wait=True)], options.vocab_size)


def identify_files(paths: Sequence[Path]) -> list[tuple[str, str, int, int, int]]:
    """The files' part of a cache key. The ctime catches an edit that kept the size and restored the mtime."""
    return [(str(path.resolve()), path.name, *FileStamp.of(path.stat())) for path in paths]


def plan_shards(
    paths: Sequence[Path], text_field: str, options: EncodingOptions, kind: RowKind
) -> Iterator[Path | CacheEntry]:
    """What each shard of the corpus will be: the path of a token file, or the cache entry for a group of files."""
    for are_token_files, consecutive in itertools.groupby(paths, lambda path: format_of(path) == "tokens"):
        if are_token_files:
            yield from consecutive
            continue
        for group in _group_by_size(list(consecutive)):
            source = DocumentSource(identify_files(group), text_field, options.skip_bad, options.rules, paths=group)
            yield CacheEntry(options.cache_folder, options.encoder_for(kind), source)


def _group_by_size(paths: list[Path]) -> Iterator[list[Path]]:
    group: list[Path] = []
    size = 0
    for path in paths:
        group.append(path)
        try:
            size += path.stat().st_size
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        if size >= _ENTRY_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group


def _build_entries(entries: list[CacheEntry], cache_folder: Path) -> dict[CacheEntry, CachedShard | None]:
    """Every rank calls this. Each builds the entries that no other has locked, and then waits for the rest."""
    shards = {entry: entry.load() for entry in entries}
    missing = [entry for entry, shard in shards.items() if shard is None]
    unverified = [entry for entry, shard in shards.items() if shard and not shard.has_checksums]
    size = sum(path.stat().st_size for entry in missing for path in entry.source.paths)
    if missing:
        logger.info(f"Tokenizing {size / 1e6:,.1f} MB into {cache_folder}")
    if unverified:
        logger.info(f"Verifying the entries in {cache_folder} that have no checksums yet")

    console = terminal() if missing else None
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console, transient=True, disable=console is None) as progress:
        on_progress = partial(progress.advance, progress.add_task("Tokenizing", total=size))
        for entry in (*missing, *unverified):
            shards[entry] = entry.build(wait=False, on_progress=on_progress)
    return {entry: shard or entry.build(wait=True) for entry, shard in shards.items()}


def _to_corpus(built: Sequence[TokenShard | None], vocab_size: int) -> Corpus:
    """Concatenates a source's shards. The result is empty if every document is."""
    shards = [shard for shard in built if shard is not None]
    if len(shards) < len(built):
        raise UserError("The token cache changed while it was being built. Run the command again.")
    cached = [shard for shard in shards if isinstance(shard, CachedShard)]
    if unverified := [shard for shard in cached if not shard.has_checksums]:
        logger.warning(
            f"Cannot add checksums to the token cache in {unverified[0].path.parent}, so each process will read a "
            "whole entry before it first uses it. To avoid that, run `torchtitan prepare` once as a user who can "
            "write there."
        )

    records = [shard.record for shard in cached]
    has_token_files = len(cached) < len(shards)
    has_text = has_token_files or any(record.has_text for record in records)
    if not has_text and (skipped := sum(record.skipped for record in records)):
        causes = (f"The first: {record.first_skipped}." for record in records if record.first_skipped)
        cause = next(causes, "Run without it to see why.")
        raise UserError(f"training.skip_bad_documents skipped {skipped:,} rows or lines, and left no text. {cause}")
    return Corpus(shards if has_text else [], vocab_size)


def _read_token_files(
    paths: Sequence[Path], token_dtype: str | None, options: EncodingOptions, section: str
) -> list[TokenFile]:
    """Reads the headers and sets the digests."""
    read = partial(read_token_file, token_dtype=token_dtype, section=section, rules=options.rules)
    files = _once_if_remote(paths, (token_dtype, options.rules), partial(map_files, read, paths))
    indexes = [file.index for file in files if file.index]
    add_digests([*files, *indexes], options.vocab_size, options.cache_folder, options.saved_digests)

    as_uint16 = {file.path: file for file in files if file.is_headerless and file.dtype == "<u2" and file.length >= 64}
    check = partial(map_files, lambda path: _looks_like_uint32(as_uint16[path], options.vocab_size), as_uint16)
    if suspect := next(itertools.compress(as_uint16, _once_if_remote(list(as_uint16), "uint32", check)), None):
        logger.warning(
            f"{section}.token_dtype is uint16, but {suspect} looks like uint32: every second token is near 0."
        )
    return files


def _once_if_remote(paths: Sequence[Path], name: object, work: Callable[[], T]) -> T:
    """All ranks see the same bucket, so one can make the requests for all. Local files may differ between nodes."""
    return once((paths, name), work) if any(map(is_remote, paths)) else work()


def _looks_like_uint32(file: TokenFile, vocab_size: int) -> bool:
    """uint32 tokens read as uint16 look valid, but their high halves are at most 3 in a vocabulary of up to 2**18."""
    tokens = file.read(0, 2048, vocab_size)
    return bool(tokens[1::2].max() <= 3 < tokens[::2].max())
