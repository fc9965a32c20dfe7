"""What the trainer needs of a tokenizer, and how long text is cut for it."""

import hashlib
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

PIECE_CHARACTERS = 1 << 15
SPECIAL_MARK = "\U0010ffff"  # Unicode keeps this code point out of texts
# A tokenizer that finds words first splits at a lone space before a word, and after a lone line break.
_LAST_SPACE = re.compile(r".*\S(?= [^\W\d_])", re.DOTALL)
_LAST_LINE_BREAK = re.compile(r".*\S\n(?=[^\W\d_])", re.DOTALL)


class Tokenizer(ABC):
    name: str
    vocab_size: int
    bos_id: int | None
    eos_id: int
    special: dict[str, int]  # the special tokens, by their text
    starts_prompts = True  # with BOS

    @abstractmethod
    def encode_pieces(self, pieces: Sequence[str]) -> list[np.ndarray]:
        """The tokens of each text, without BOS or EOS. Text that spells a special token stays text."""

    @abstractmethod
    def encode_marked(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens of each text, and their first and end characters as [tokens, 2]. Nothing is added.

        A special token is matched only after SPECIAL_MARK.
        """

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""

    @abstractmethod
    def token_bytes(self) -> np.ndarray:
        """How many bytes of text each token stands for."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files that define this tokenizer."""

    def decode_with_special(self, tokens: Sequence[int]) -> str:
        names = {index: name for name, index in self.special.items()}
        runs = itertools.groupby(tokens, names.__contains__)
        return "".join(
            "".join(map(names.__getitem__, run)) if special else self.decode([*run]) for special, run in runs
        )

    def markers(self) -> dict[str, str]:
        """The text of BOS and EOS, under the keys of a tokenizer_config.json."""
        names = {index: name for name, index in self.special.items()}
        roles = (("bos", self.bos_id), ("eos", self.eos_id))
        return {f"{role}_token": names[index] for role, index in roles if index in names}

    def token_ids(self) -> list[int]:
        """The ids that stand for a token. A model's other rows only pad its vocabulary."""
        return list(range(self.vocab_size))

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

    def encode_prompt(self, text: str) -> list[int]:
        """The tokens of a text as the start of a document."""
        tokens = self.encode(text)
        start = self.eos_id if self.bos_id is None else self.bos_id
        return [start, *tokens] if self.starts_prompts or not tokens else tokens

    def stream_text(self, prompt: list[int], tokens: Iterable[int], stop_ids: Collection[int] = ()) -> Iterator[str]:
        """The text that follows the prompt, as it arrives, up to EOS or one of `stop_ids`."""
        # Tokens are decoded after a few earlier ones, since a leading space can depend on them.
        context, pending = prompt[-4:], []
        for token in itertools.takewhile(lambda token: token != self.eos_id and token not in stop_ids, tokens):
            pending.append(token)
            text = self.decode(context + pending)
            if not text.endswith("\ufffd"):  # or the character's other bytes are still to come
                yield text[len(self.decode(context)) :]
                context, pending = (context + pending)[-4:], []
        yield self.decode(pending)

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether tokens mean the same to both, whatever their formats."""
        sample = [*range(0, self.vocab_size, 1 + self.vocab_size // 2000)]
        sizes = [(each.vocab_size, each.bos_id, each.eos_id) for each in (self, other)]
        return sizes[0] == sizes[1] and self.decode(sample) == other.decode(sample)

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
        """Whether it puts a space before any text, as SentencePiece does, so a cut must drop its own."""
        whole, first, second = self.encode_pieces(["one two", "one", " two"])
        return whole.tolist() != [*first.tolist(), *second.tolist()]
