"""From the configuration's dataset names to tokens. Imports no torch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torchtitan.config.schema import Config, DatasetConfig
from torchtitan.data.chat.packing import Examples, PackedExamples
from torchtitan.data.files.discovery import DataFiles, FileId, find_files, format_of
from torchtitan.data.files.documents import Document, DocumentReader
from torchtitan.data.files.fields import Kind
from torchtitan.data.sequences import ShuffledCorpus, Source
from torchtitan.data.streaming.hub_dataset import StreamedDataset
from torchtitan.data.streaming.stream import Stream
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.document_starts import mark_documents
from torchtitan.data.tokens.from_files import Tokenizing, join, open_builtin, open_files
from torchtitan.errors import UserError, did_you_mean
from torchtitan.utils.log import logger

_BUILTIN_HELD_OUT = 0.01  # never trained on, so that validating on `builtin` means something
_NAMES = ("builtin", "local", "c4", "c4_validation")

ReadTexts = Callable[[str | None], Iterable[str]]
_REGISTERED: dict[str, tuple[ReadTexts, str]] = {}


def register_dataset(name: str, read: ReadTexts, *, version: str) -> None:
    """`read(dataset_path)` yields documents. Their tokens are cached until `version` changes."""
    if name in (*_NAMES, *_REGISTERED) or name.startswith("hf:"):
        raise UserError(f"There is a dataset named {name} already.")
    _REGISTERED[name] = read, version


@dataclass(frozen=True)
class Dataset:
    """A dataset that has been found, but not yet read."""

    config: DatasetConfig
    role: str  # training or validation
    files: DataFiles | None = None
    left_out: frozenset[FileId] = frozenset()  # of a stream's local files

    @property
    def name(self) -> str:
        return str(self.config.dataset_path) if self.files else self.config.dataset

    @property
    def is_tokens(self) -> bool:
        return self.files is not None and (self.files.are_tokens or self.kind == "token ids")

    @cached_property
    def kind(self) -> Kind:
        """What its rows hold, by the first of them."""
        if self.files:
            return DocumentReader(self.config.text_field, skip_bad=False).kind_of_files(self.files.taken)
        return self.streamed.kind if self.config.is_streamed else "text"

    @property
    def formats(self) -> set[str]:
        """Of its local files."""
        return {format_of(path) or "text" for path in self.files.taken} if self.files else set()

    @cached_property
    def streamed(self) -> StreamedDataset:
        return StreamedDataset(self.config, "train" if self.role == "training" else "validation", self.left_out)

    def open(self, how: Tokenizing, max_tokens: int | None = None) -> Corpus | Examples:
        """Its tokens. A stream is read into the cache: conversations whole, and others as far as `max_tokens`."""
        corpus = self._open(replace(how, kind=self.kind), max_tokens)
        return Examples.of(corpus.shards) if self.kind == "conversations" else corpus

    def _open(self, how: Tokenizing, max_tokens: int | None) -> Corpus:
        config = self.config
        if self.files:
            return open_files(self.files.taken, config.text_field, how, config.token_dtype, self.role)
        if config.dataset == "builtin":
            return open_builtin(how).split(_BUILTIN_HELD_OUT)[self.role == "validation"]
        reader = DocumentReader(config.text_field, how.skip_bad)
        if config.is_streamed:
            streamed = self.streamed
            changed = [file.st_ctime_ns for file in streamed.local_files()]
            source = [streamed.name, config.dataset_split, streamed.identity(), changed]
            entry = how.entry(reader, source, streamed.documents, max_tokens)
        else:
            source = [config.dataset, config.dataset_path, _REGISTERED[config.dataset][1]]
            entry = how.entry(reader, source, self._registered_documents)
        corpus = join([entry.find() or entry.build(wait=True)], how.vocab_size)
        if how.mask_documents and how.kind == "token ids":
            mark_documents(corpus, [Path(self.name)], how.tokenizer)
        return corpus

    def _registered_documents(self, reader: DocumentReader) -> Iterator[Document]:
        texts = _REGISTERED[self.config.dataset][0](self.config.dataset_path)
        return reader.documents(enumerate(texts, 1), f"{self.name}, document")


def find_dataset(config: DatasetConfig, role: str) -> Dataset:
    names = (*_NAMES, *_REGISTERED)
    if config.dataset not in names and not config.is_streamed:
        hint = did_you_mean(config.dataset, names)
        raise UserError(f"{role}.dataset takes {', '.join(names)} or hf:NAME, not {config.dataset!r}.{hint}")
    is_local = config.dataset == "local"
    return Dataset(config, role, find_files(str(config.dataset_path), role) if is_local else None)


@dataclass(frozen=True)
class Data:
    """A run's opened datasets."""

    sources: list[Source]
    validation: list[Corpus | PackedExamples]


def open_data(
    config: Config, training: list[Dataset], validation: Dataset | None, how: Tokenizing, batch_size: int
) -> Data:
    options, seq_len = config.training, config.training.seq_len
    validation_len = config.validation.seq_len or seq_len
    data = Data([], [])
    for dataset in (*training, validation):
        if dataset and dataset.files:
            logger.info(f"Files for {dataset.role}: {dataset.files.describe()}")
        elif dataset and dataset.kind == "conversations":
            logger.info(
                f"{dataset.name} holds conversations: it is read whole, so training.stream_* do not apply to it."
            )
    for index, dataset in enumerate(training):
        key = f"{config.debug.seed}/{index}"
        if dataset.config.is_streamed and dataset.kind != "conversations":
            ids_below = how.vocab_size if dataset.kind == "token ids" else 0
            data.sources.append(Stream(dataset.streamed, how.need_tokenizer(), options, key, ids_below))
            continue
        kept, held_out = dataset.open(how).split(config.validation.held_out_share or 0)
        corpus = _in_rows(kept, seq_len, dataset.name, "training")
        if len(corpus) + len(held_out) == 0:
            raise UserError(f"{dataset.name} is empty.")
        source = ShuffledCorpus(dataset.name, corpus, seq_len, key)
        if source.count < 1:
            raise UserError(
                f"{dataset.name} has {len(corpus)} tokens to train on, less than one sequence of "
                f"training.seq_len + 1 = {seq_len + 1}. Add data, or lower training.seq_len."
            )
        data.sources.append(source)
        if config.validation.enable and config.validation.held_out_share:
            data.validation.append(_in_rows(held_out, validation_len, dataset.name, "validation"))
    if validation:
        tokens = config.validation.steps * batch_size * validation_len + 1
        whole = validation.open(how, tokens if config.validation.steps > 0 else None)
        data.validation.append(_in_rows(whole, validation_len, validation.name, "validation"))
    if any(len(corpus) < 2 for corpus in data.validation):
        raise UserError("The validation data is empty. Check validation.dataset_path, or raise held_out_share.")
    return data


def _in_rows(corpus: Corpus | Examples, seq_len: int, name: str, role: str) -> Corpus | PackedExamples:
    return corpus.packed(seq_len, name, role) if isinstance(corpus, Examples) else corpus
