"""Encoders convert a source's documents to the tokens that the cache stores. There is one for each kind of row."""

from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np

from torchtitan.data.chat.rendering import Example
from torchtitan.data.chat.template import ChatTemplate
from torchtitan.data.files.conversations import Conversation
from torchtitan.data.files.documents import TextDocument, as_text
from torchtitan.data.files.rows import TOO_DEEP, BadRow, Content, RowKind, wrong_kind
from torchtitan.data.files.values import BadConversation
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules
from torchtitan.distributed.ranks import usable_cores
from torchtitan.tokenizers.base import Tokenizer

# Token ids and conversations are stored as 32-bit words whose top bit is a flag.
FLAGGED_DTYPE = np.dtype("<u4")
FLAG_BIT = 1 << 31

_BATCH_CHARACTERS = 1 << 19
_BATCH_EXAMPLE_CHARACTERS = 1 << 17  # smaller, because the tokenizer also returns each token's offsets
_TextBatch = list[str | int]  # pieces of text, with the BOS and EOS ids between them


class Encoder(ABC):
    kind: ClassVar[RowKind]
    stores_flags: ClassVar[bool] = False
    dtype: np.dtype

    @property
    @abstractmethod
    def fingerprint(self) -> Any:
        """A JSON value for the cache key. It must change whenever the same documents could give other tokens."""

    @abstractmethod
    def convert(self, content: Content) -> Any:
        """A row's content as a document for `encode`, or a `BadRow`. It runs in the reader, which knows the line."""

    @abstractmethod
    def encode(self, files: Iterable[Iterable[Any]]) -> Iterator[tuple[int, np.ndarray]]:
        """Takes the documents of each file, and yields (file index, tokens) in order. No array spans two files."""

    def has_content(self, tokens: np.ndarray) -> bool:
        """Whether these tokens come from anything other than empty documents."""
        return len(tokens) > 0


class TextEncoder(Encoder):
    """Tokenizes text, and puts each document between BOS and EOS."""

    kind = "text"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
        self._boundary_ids = [token for token in (tokenizer.bos_id, tokenizer.eos_id) if token is not None]

    @property
    def fingerprint(self) -> Any:
        return self.tokenizer.fingerprint

    def convert(self, content: Content) -> TextDocument | BadRow:
        return as_text(content)

    def encode(self, files: Iterable[Iterable[TextDocument]]) -> Iterator[tuple[int, np.ndarray]]:
        """Uses every core and bounded memory. Threads suffice, because both tokenizer libraries release the GIL."""
        cores = usable_cores()
        pending: deque[tuple[int, Future[np.ndarray]]] = deque()
        with ThreadPoolExecutor(cores) as pool:
            for file_index, documents in enumerate(files):
                for batch in self._batches(documents):
                    pending.append((file_index, pool.submit(self._encode_batch, batch)))
                    if len(pending) > 2 * cores:
                        index, future = pending.popleft()
                        yield index, future.result()
            for index, future in pending:
                yield index, future.result()

    def encode_document(self, document: TextDocument) -> np.ndarray:
        """The tokens of one document, for streaming, which bypasses the cache."""
        return np.concatenate([self._encode_batch(batch) for batch in self._batches([document])])

    def has_content(self, tokens: np.ndarray) -> bool:
        return not np.isin(tokens, self._boundary_ids).all()

    def _batches(self, documents: Iterable[TextDocument]) -> Iterator[_TextBatch]:
        batch: _TextBatch = []
        size = 0
        for document in documents:
            if self.tokenizer.bos_id is not None:
                batch.append(self.tokenizer.bos_id)
            for piece in self.tokenizer.split_document(document):
                batch.append(piece)
                size += len(piece) + 16  # the constant lets empty documents fill a batch too
                if size >= _BATCH_CHARACTERS:
                    yield batch
                    batch = []
                    size = 0
            batch.append(self.tokenizer.eos_id)
        if batch:
            yield batch

    def _encode_batch(self, batch: _TextBatch) -> np.ndarray:
        encoded = iter(self.tokenizer.encode_batch([item for item in batch if isinstance(item, str)]))
        boundaries = {token: np.array([token], self.dtype) for token in self._boundary_ids}
        arrays = [next(encoded) if isinstance(item, str) else boundaries[item] for item in batch]
        return np.concatenate(arrays, dtype=self.dtype, casting="unsafe")


class TokenIdsEncoder(Encoder):
    """Concatenates rows of token ids without adding any token. The flag marks the first token of each row."""

    kind = "token ids"
    stores_flags = True
    dtype = FLAGGED_DTYPE

    def __init__(self, vocab_size: int, rules: ReadingRules = LATEST_RULES) -> None:
        self.vocab_size = vocab_size
        self.rules = rules

    @property
    def fingerprint(self) -> Any:
        return ["token ids", self.rules.version, self.vocab_size]

    def convert(self, content: Content) -> np.ndarray | BadRow:
        if not isinstance(content, np.ndarray):
            return wrong_kind(content, self.kind)
        outside = content[(content < 0) | (content >= self.vocab_size)]
        if len(outside):
            # This is fatal because skipping such rows would hide a wrong tokenizer.
            reason = f"token {outside[0]} is outside the vocabulary of {self.vocab_size}"
            return BadRow(f"{reason}; set model.vocab_size, or the tokenizer that made this file", is_fatal=True)
        return content

    def encode(self, files: Iterable[Iterable[np.ndarray]]) -> Iterator[tuple[int, np.ndarray]]:
        for file_index, rows in enumerate(files):
            for ids in rows:
                yield file_index, _with_flags(ids, np.arange(len(ids)) == 0)

    def encode_document(self, document: np.ndarray) -> np.ndarray:
        """The tokens of one row, for streaming, which bypasses the cache and needs no flags."""
        return document


class ConversationEncoder(Encoder):
    """Renders conversations with a chat template. The flag marks the tokens that are trained on.

    The examples' tokens are followed by an index, which `FlaggedShard.example_index` reads. It has three words for each
    example: its length, its number of trained tokens, and 1 if it is the first example of its conversation. The last
    word is the number of examples.
    """

    kind = "conversations"
    stores_flags = True
    dtype = FLAGGED_DTYPE

    def __init__(self, template: ChatTemplate, rules: ReadingRules = LATEST_RULES) -> None:
        self.template = template
        self.rules = rules

    @property
    def fingerprint(self) -> Any:
        return ["conversations", self.rules.version, self.template.fingerprint]

    def convert(self, content: Content) -> Iterable[Example] | BadRow:
        if not isinstance(content, Conversation):
            return wrong_kind(content, self.kind)
        try:
            return self.template.examples(content, self.rules)
        except BadConversation as error:
            return BadRow(str(error))
        except RecursionError:
            return TOO_DEEP

    def encode(self, files: Iterable[Iterable[Iterable[Example]]]) -> Iterator[tuple[int, np.ndarray]]:
        example_index = array("I")
        file_index = 0
        for file_index, conversations in enumerate(files):
            for examples, are_first in _example_batches(conversations):
                tokens, loss_masks = zip(*self.template.encode(examples), strict=True)
                for loss_mask, is_first in zip(loss_masks, are_first, strict=True):
                    example_index.extend((len(loss_mask), int(np.count_nonzero(loss_mask)), is_first))
                yield file_index, _with_flags(np.concatenate(tokens), np.concatenate(loss_masks))
        if example_index:
            yield file_index, np.array([*example_index, len(example_index) // 3], self.dtype)


def _example_batches(conversations: Iterable[Iterable[Example]]) -> Iterator[tuple[list[Example], list[bool]]]:
    """Yields examples in batches of bounded size, and whether each is the first of its conversation."""
    batch: list[Example] = []
    are_first: list[bool] = []
    size = 0
    for examples in conversations:
        for position, example in enumerate(examples):
            batch.append(example)
            are_first.append(position == 0)
            size += len(example.text) + 16  # the constant lets empty examples fill a batch too
            if size >= _BATCH_EXAMPLE_CHARACTERS:
                yield batch, are_first
                batch = []
                are_first = []
                size = 0
    if batch:
        yield batch, are_first


def _with_flags(tokens: np.ndarray, flags: np.ndarray) -> np.ndarray:
    return (tokens.astype(FLAGGED_DTYPE) | flags.astype(FLAGGED_DTYPE) * FLAG_BIT).astype(FLAGGED_DTYPE)
