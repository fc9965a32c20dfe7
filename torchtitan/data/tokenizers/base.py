"""What the trainer needs of a tokenizer, and how long text is cut for it."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

PIECE_CHARACTERS = 1 << 15
# Tokenizers split at a lone space before a word, or after a lone line break, whatever else they do.
_LAST_SPACE = re.compile(r".*\S(?= [^\W\d_])", re.DOTALL)
_LAST_LINE_BREAK = re.compile(r".*\S\n(?=[^\W\d_])", re.DOTALL)


class Tokenizer(ABC):
    name: str
    vocab_size: int
    bos_id: int | None
    eos_id: int

    @abstractmethod
    def encode_pieces(self, pieces: Sequence[str]) -> list[np.ndarray]:
        """No BOS or EOS is added, and text that spells a special token stays text."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are left out."""

    @abstractmethod
    def token_bytes(self) -> np.ndarray:
        """How many bytes of text each token stands for."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files that define this tokenizer."""

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name, content in self.files().items():
            (folder / name).write_bytes(content)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for _, content in sorted(self.files().items()):
            digest.update(content)
        return digest.hexdigest()[:32]

    def encode(self, text: str) -> list[int]:
        return [token for piece in self.encode_pieces(list(self.cut([text]))) for token in piece.tolist()]

    def cut(self, blocks: Iterable[str]) -> Iterator[str]:
        """A document in pieces that encode as the whole would, wherever its blocks end.

        Bounded pieces keep memory flat and time linear. Only a stretch of PIECE_CHARACTERS with no word
        boundary is cut blindly, which can change a token or two at the cut.
        """
        rest = ""
        for block in blocks:
            text, start = rest + block, 0
            while len(text) - start > PIECE_CHARACTERS:
                limit = start + PIECE_CHARACTERS
                match = _LAST_SPACE.match(text, start, limit) or _LAST_LINE_BREAK.match(text, start, limit)
                end = match.end() if match else limit
                yield text[start:end]
                start = end + (self._supplies_leading_space and text[end] == " ")
            rest = text[start:]
        yield rest

    @cached_property
    def _supplies_leading_space(self) -> bool:
        """SentencePiece-style tokenizers put a space before any text, so a cut must drop its own."""
        whole, first, second = self.encode_pieces(["one two", "one", " two"])
        return whole.tolist() != [*first.tolist(), *second.tolist()]
