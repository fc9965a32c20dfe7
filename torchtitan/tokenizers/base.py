"""The interface that every tokenizer back end implements."""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from torchtitan.tokenizers.chunking import word_boundary_chunks

# Marks the special tokens that a chat template wrote, to tell them from the same characters in a user's text.
# It is a Unicode noncharacter, so ordinary text does not contain it.
SPECIAL_MARK = "\U0010ffff"

# How a tokenizer.json is combined with the files beside it:
#   "folder"    as transformers' AutoTokenizer loads the folder.
#   "file"      the same, but tokenizer_class does not override the file's normalizer, pre-tokenizer and so on.
#   "format 1"  as the release that wrote checkpoint format 1 loaded it. Its runs need this mode to resume.
LoadMode = Literal["folder", "file", "format 1"]


class Tokenizer(ABC):
    name: str
    vocab_size: int
    bos_id: int | None
    eos_id: int
    special_tokens: dict[str, int]  # the id of each special token, by its text
    adds_bos_to_prompts = True
    folder: Path | None = None  # the folder of its tokenizer.json, if it was loaded from one
    load_mode: LoadMode = "folder"
    rebuilt_by_class: str | None = None  # the transformers class whose pipeline replaced the one in tokenizer.json

    # Encoding and decoding

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encodes each text without adding BOS or EOS. The text of a special token is encoded as ordinary text."""

    @abstractmethod
    def encode_marked(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Encodes rendered chat text, in which a special token is matched only if SPECIAL_MARK precedes it.

        Returns each text's token ids [tokens], without BOS or EOS, and their character offsets [tokens, 2].
        """

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Decodes token ids, skipping special tokens."""

    def encode(self, text: str) -> list[int]:
        chunks = list(self.split_document([text]))
        return [token for tokens in self.encode_batch(chunks) for token in tokens.tolist()]

    def encode_prompt(self, text: str) -> list[int]:
        """Encodes a prompt as the start of a document. The result is never empty."""
        tokens = self.encode(text)
        start = self.eos_id if self.bos_id is None else self.bos_id
        return [start, *tokens] if self.adds_bos_to_prompts or not tokens else tokens

    def decode_with_special(self, tokens: Sequence[int]) -> str:
        """Decodes token ids, keeping the text of special tokens."""
        special_text = {index: text for text, index in self.special_tokens.items()}
        texts = []
        for is_special, group in itertools.groupby(tokens, lambda token: token in special_text):
            ids = list(group)
            texts.append("".join(special_text[token] for token in ids) if is_special else self.decode(ids))
        return "".join(texts)

    def stream_text(self, prompt: list[int], tokens: Iterable[int], stop_ids: Collection[int] = ()) -> Iterator[str]:
        """Decodes generated tokens incrementally, until EOS or one of `stop_ids`."""
        # A token's leading space can depend on the tokens before it, so each is decoded after a few of those.
        context = prompt[-4:]
        pending = []
        for token in tokens:
            if token == self.eos_id or token in stop_ids:
                break
            pending.append(token)
            text = self.decode(context + pending)
            if not text.endswith("\ufffd"):  # the replacement character means that a UTF-8 sequence is incomplete
                yield text[len(self.decode(context)) :]
                context = (context + pending)[-4:]
                pending = []
        yield self.decode(pending)

    def split_document(self, blocks: Iterable[str]) -> Iterator[str]:
        """Splits a document into chunks of bounded size, which `encode_batch` encodes to the whole document's tokens.

        `blocks` is the document's text as it is read. The chunks do not depend on where the blocks end.
        """
        return word_boundary_chunks(blocks, lambda: self._adds_prefix_space)

    @cached_property
    def _adds_prefix_space(self) -> bool:
        """Whether the tokenizer puts a space before every text, as SentencePiece does."""
        whole, first, second = self.encode_batch(["one two", "one", " two"])
        return whole.tolist() != [*first.tolist(), *second.tolist()]

    # The vocabulary

    @abstractmethod
    def token_bytes(self) -> np.ndarray:
        """The length in UTF-8 bytes of each token's text [vocab_size], for computing bits per byte."""

    @abstractmethod
    def token_ids(self) -> list[int]:
        """The ids that are in use. The other rows of a model's embedding are padding."""

    def bos_eos_tokens(self) -> dict[str, str]:
        """The text of BOS and EOS, under the keys bos_token and eos_token as in a tokenizer_config.json."""
        special_text = {index: text for text, index in self.special_tokens.items()}
        ids = {"bos_token": self.bos_id, "eos_token": self.eos_id}
        return {key: special_text[index] for key, index in ids.items() if index in special_text}

    def has_same_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether a sample of about 2,000 ids decodes to the same text in both, even across back ends."""
        if (self.vocab_size, self.bos_id, self.eos_id) != (other.vocab_size, other.bos_id, other.eos_id):
            return False
        sample = list(range(0, self.vocab_size, 1 + self.vocab_size // 2000))
        return self.decode(sample) == other.decode(sample)

    # Saving in a checkpoint

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files from which this tokenizer can be loaded again, by name."""

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the tokenizer in token caches and checkpoints."""
        digest = hashlib.sha256()
        for _, content in sorted(self.files().items()):
            digest.update(content)
        return digest.hexdigest()[:32]

    # Working with transformers

    @abstractmethod
    def hugging_face_files(self) -> dict[str, bytes]:
        """The files that make AutoTokenizer encode as this tokenizer does, by name."""

    @abstractmethod
    def can_be_exported_as(self, other: "Tokenizer") -> bool:
        """Whether the files of `other`, a Hugging Face tokenizer, can describe this one in an export."""

    def config_token_ids(self) -> dict[str, Any]:
        """The special token ids for a model's config.json."""
        return {"bos_token_id": self.bos_id, "eos_token_id": self.eos_id}

    def has_extra_settings(self) -> bool:
        """Whether it came with a chat template or with settings besides BOS and EOS, which `files` leaves out."""
        return False

    def transformers_mismatch(self) -> str | None:
        """Explains why AutoTokenizer may encode text differently, or returns None if there is no known reason."""
        return None
