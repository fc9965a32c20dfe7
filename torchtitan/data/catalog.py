"""Resolves a dataset in the config to a `Dataset`: local files, a stream, a registered function or the built-in text.

Imports no torch.
"""

import sysconfig
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from torchtitan.config.schema import DatasetConfig
from torchtitan.data.chat.packing import Examples
from torchtitan.data.files.discovery import DataFiles, FileId, file_id, find_files, format_of
from torchtitan.data.files.documents import DocumentReader, TextDocument, kind_of_files
from torchtitan.data.files.rows import DEFAULT_TEXT_FIELD, RowKind
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules
from torchtitan.data.streaming.hub_dataset import StreamedDataset
from torchtitan.data.tokens.cache import CachedShard, CacheEntry, CacheRecord, DocumentSource
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.document_starts import enable_document_starts
from torchtitan.data.tokens.loading import EncodingOptions, identify_files, open_documents, open_files, plan_shards
from torchtitan.errors import UserError, did_you_mean
from torchtitan.utils.plugins import Registry

ReadTexts = Callable[[str | None], Iterable[str]]


class _RegisteredDataset(NamedTuple):
    read: ReadTexts
    version: str


_BUILT_IN_NAMES = ("builtin", "local", "c4", "c4_validation")
_REGISTERED: Registry[_RegisteredDataset] = Registry("dataset", reserved=_BUILT_IN_NAMES)
_BUILTIN_HELD_OUT_SHARE = 0.01  # never trained on, so that the validation loss on `builtin` is meaningful


def register_dataset(name: str, read: ReadTexts, *, version: str) -> None:
    """Adds a dataset whose documents `read(dataset_path)` yields. Its tokens are cached until `version` changes."""
    if name.startswith("hf:"):
        raise UserError(f"Cannot register the dataset {name}: names that start with hf: refer to the Hugging Face Hub.")
    _REGISTERED.register(name, _RegisteredDataset(read, version))


def find_dataset(config: DatasetConfig, section: str, rules: ReadingRules = LATEST_RULES) -> "Dataset":
    """`section` is "training" or "validation"."""
    names = (*_BUILT_IN_NAMES, *_REGISTERED)
    if config.dataset not in names and not config.is_streamed:
        hint = did_you_mean(config.dataset, names)
        raise UserError(f"{section}.dataset takes {', '.join(names)} or hf:NAME, not {config.dataset!r}.{hint}")
    if config.dataset != "local":
        return Dataset(config, section, rules)
    files = find_files(
        str(config.dataset_path),
        section,
        rules,
        sets_token_dtype=config.token_dtype is not None,
        sets_text_field=config.text_field != DEFAULT_TEXT_FIELD,
    )
    return Dataset(config, section, rules, files)


def file_ids_of(config: DatasetConfig, section: str, rules: ReadingRules) -> frozenset[FileId]:
    """The local files that a dataset reads. There are none if it cannot be found."""
    try:
        return frozenset(filter(None, map(file_id, find_dataset(config, section, rules).local_paths())))
    except UserError:
        return frozenset()


@dataclass(frozen=True)
class Dataset:
    """A dataset that has been located, but not yet tokenized."""

    config: DatasetConfig
    section: str  # "training" or "validation"
    rules: ReadingRules
    files: DataFiles | None = None  # only for the dataset `local`, whose token files may be in a bucket
    excluded_from_stream: frozenset[FileId] = frozenset()  # local files that a stream must not read

    @property
    def name(self) -> str:
        return self.config.source_name

    @cached_property
    def kind(self) -> RowKind:
        """What its rows hold, judged by the first rows. Token files have no rows, and count as text."""
        if self.files:
            return kind_of_files(self.files.taken, self.config.text_field, self.rules)
        return self.streamed.kind if self.config.is_streamed else "text"

    @property
    def formats(self) -> set[str]:
        """The formats of its local files."""
        return {format_of(path) or "text" for path in self.files.taken} if self.files else set()

    @property
    def is_tokens(self) -> bool:
        """Whether it is local and already tokenized, so that it needs no tokenizer."""
        return self.files is not None and (self.formats == {"tokens"} or self.kind == "token ids")

    @property
    def is_read_during_training(self) -> bool:
        """Whether training streams it past the cache. Conversations are always cached, since packing needs them all."""
        return self.config.is_streamed and self.kind != "conversations"

    @cached_property
    def streamed(self) -> StreamedDataset:
        default_split = "train" if self.section == "training" else "validation"
        return StreamedDataset(self.config, default_split, self.excluded_from_stream, self.rules)

    def local_paths(self) -> list[Path]:
        """The local files that it reads, directly or through a stream."""
        if self.files:
            return self.files.taken
        return self.streamed.split_files() if self.config.is_streamed else []

    def without(self, excluded: frozenset[FileId]) -> "Dataset":
        """The dataset without these local files, or itself if it has none of them, or no others."""
        paths = self.local_paths() if excluded else []
        remaining = [path for path in paths if file_id(path) not in excluded]
        if len(remaining) in (0, len(paths)):
            return self
        if self.files:
            return replace(self, files=replace(self.files, taken=remaining))
        return replace(self, excluded_from_stream=excluded)

    def identity(self, options: EncodingOptions, held_out_share: float = 0) -> str:
        """What a checkpoint would record for it as a training source. This may have to tokenize it."""
        if self.is_read_during_training:
            return self.streamed.identity()
        kept, _ = self.open(replace(options, mask_documents=False)).split(held_out_share)
        return kept.digest

    def cache_entries(self, options: EncodingOptions) -> list[CacheEntry]:
        """The entries that `open` would read or build, for local files or a streamed dataset."""
        options = replace(options, rules=self.rules)
        if self.files:
            plan = plan_shards(self.files.taken, self.config.text_field, options, self.kind)
            return [item for item in plan if isinstance(item, CacheEntry)]
        return [CacheEntry(options.cache_folder, options.encoder_for(self.kind), self._streamed_source(options))]

    def open(self, options: EncodingOptions) -> Corpus | Examples:
        """Its tokens, which are cached first if necessary."""
        tokens, _ = self.open_with_records(options)
        return tokens

    def open_with_records(
        self, options: EncodingOptions, max_tokens: int | None = None
    ) -> tuple[Corpus | Examples, list[CacheRecord]]:
        """Its tokens, and the cache's records of its rows. `max_tokens` limits a stream of text or token ids."""
        has_conversations = self.kind == "conversations"
        corpus = self._open_corpus(replace(options, rules=self.rules), None if has_conversations else max_tokens)
        records = [shard.record for shard in corpus.all_shards if isinstance(shard, CachedShard)]
        if has_conversations:
            return Examples.of(corpus.shards), records
        # Any other source is text that we tokenized, so the batch can find its documents from BOS and EOS.
        if options.mask_documents and self.files and len(corpus) > 1:
            enable_document_starts(corpus, self.files.taken, options.tokenizer)
        elif options.mask_documents and not self.files and self.kind == "token ids":
            enable_document_starts(corpus, [Path(self.name)], options.tokenizer)
        return corpus, records

    def _open_corpus(self, options: EncodingOptions, max_tokens: int | None) -> Corpus:
        config = self.config
        if self.files:
            return open_files(self.files.taken, config.text_field, options, self.kind, config.token_dtype, self.section)
        if config.dataset == "builtin":
            training, validation = open_documents(_builtin_source(), options).split(_BUILTIN_HELD_OUT_SHARE)
            return training if self.section == "training" else validation
        if config.is_streamed:
            return open_documents(self._streamed_source(options), options, self.kind, max_tokens)
        identity = [config.dataset, config.dataset_path, _REGISTERED[config.dataset].version]
        source = DocumentSource(
            identity, config.text_field, options.skip_bad, self.rules, read_documents=self._read_registered
        )
        return open_documents(source, options)

    def _streamed_source(self, options: EncodingOptions) -> DocumentSource:
        config, streamed = self.config, self.streamed
        change_times = [status.st_ctime_ns for status in streamed.local_files()]
        identity = [streamed.name, config.dataset_split, streamed.identity(), change_times]
        return DocumentSource(
            identity, config.text_field, options.skip_bad, self.rules, read_documents=streamed.documents
        )

    def _read_registered(self, reader: DocumentReader) -> Iterator[TextDocument]:
        texts = _REGISTERED[self.config.dataset].read(self.config.dataset_path)
        return reader.read_rows(enumerate(texts, 1), f"{self.name}, document")


def _builtin_source() -> DocumentSource:
    """This Python's language reference and top-level standard modules. The text differs between Python versions."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    # The pattern excludes names with a leading underscore, some of which record how this Python was built.
    modules = sorted(path for path in stdlib.glob("[a-z]*.py") if path.name != "sitecustomize.py")
    identity = ["builtin", identify_files(modules)]
    return DocumentSource(identity, text_field="", skip_bad=False, read_documents=partial(_read_builtin, modules))


def _read_builtin(modules: list[Path], reader: DocumentReader) -> Iterator[TextDocument]:
    from pydoc_data.topics import topics

    yield from ((text,) for _, text in sorted(topics.items()))
    yield from ((path.read_text(encoding="utf-8", errors="replace"),) for path in modules)
