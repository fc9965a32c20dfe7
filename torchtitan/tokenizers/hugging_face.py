"""Hugging Face's tokenizer.json."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tokenizers

from torchtitan.errors import UserError
from torchtitan.tokenizers import base
from torchtitan.tokenizers.pieces import OverlappingPiece, overlapping_pieces, splits_at_words
from torchtitan.tokenizers.settings import (
    CONFIG_FILE,
    MODEL_CONFIG_FILE,
    PLAIN_CLASS,
    SPECIAL_TOKENS_FILE,
    TOKENIZER_FILE,
    Json,
    TokenizerSettings,
    can_rebuild,
    json_if_present,
    listed_ids,
    token_text,
)
from torchtitan.utils.files import MEBIBYTE, read_text

# "folder": as AutoTokenizer reads it. "file": the same, but no class rebuilds the pipeline.
# "format 1": as runs with checkpoints of that format read it, which they need in order to resume.
Reading = Literal["folder", "file", "format 1"]

SIDE_FILES = (CONFIG_FILE, SPECIAL_TOKENS_FILE, MODEL_CONFIG_FILE)
_USUAL_NAMES = {
    "bos": ("<|begin_of_text|>", "<s>", "<bos>", "<|startoftext|>", "[BOS]", "[CLS]", "<|endoftext|>"),
    "eos": ("<|end_of_text|>", "</s>", "<eos>", "<|endoftext|>", "[EOS]", "[SEP]"),
}


class HuggingFaceTokenizer(base.Tokenizer):
    def __init__(self, path: Path, name: str, reading: Reading = "folder") -> None:
        self.path, self.name, self.reading = path, name, reading
        self._text = read_text(path, 256 * MEBIBYTE)
        self.backend = self._open(self._text)
        definition = json.loads(self._text)
        sides = [json_if_present(path.parent / side) for side in SIDE_FILES]
        self.tokenizer_class = PLAIN_CLASS  # under which transformers encodes as this does
        self.unknown_class: str | None = None  # one that the folder names, and that may encode differently
        self.is_rebuilt = False
        if reading != "format 1":
            settings = TokenizerSettings(path.parent)
            definition = self._apply(settings, definition)
            sides.insert(0, settings.values)
        self.vocab_size = max(self.backend.get_vocab().values(), default=0) + 1
        self.bos_id, eos_id = (self._find_marker(role, sides) for role in ("bos", "eos"))
        if eos_id is None:
            raise UserError(f"{path} has no end-of-text token. Name one as eos_token in {CONFIG_FILE} beside it.")
        self.eos_id = eos_id
        special = [index for index, token in self.backend.get_added_tokens_decoder().items() if token.special]
        special = sorted({*special, eos_id, *listed_ids(self.bos_id)})
        self.special = {token: index for index in special if (token := self.backend.id_to_token(index))}
        self.starts_prompts = self.backend.encode("").ids[:1] == [self.bos_id]  # as transformers would
        self._encoder, self._overlaps = self.backend, False
        if reading != "format 1":
            spelled = self._spelled_special_tokens()
            if spelled or definition["model"].get("dropout"):
                self._encoder = self._open(json.dumps(_for_plain_text(definition, spelled)))
            self._overlaps = not splits_at_words(self.backend)

    def _open(self, text: str) -> tokenizers.Tokenizer:
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{self.path} is not a Hugging Face tokenizer.json: {error}.") from None
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        return backend

    def _apply(self, settings: TokenizerSettings, written: Json) -> Json:
        named = settings.tokenizer_class(written) if self.reading == "folder" else PLAIN_CLASS
        if can_rebuild(named, written):
            self.tokenizer_class = named
        elif named != PLAIN_CLASS:
            self.unknown_class = named
        definition = settings.apply(written, named)
        self.is_rebuilt = definition["model"] is not written["model"]
        if definition is not written:
            self._text = json.dumps(definition)
            self.backend = self._open(self._text)
        return definition

    def _find_marker(self, role: str, sides: list[Json]) -> int | None:
        for side in sides:
            if (token := token_text(side.get(f"{role}_token"))) is not None:
                if self.backend.token_to_id(token) is None:
                    raise UserError(f"The {role}_token {token!r} is not in the vocabulary of {self.path}.")
                return self.backend.token_to_id(token)
        stated = [side.get(f"{role}_token_id") for side in sides]
        usual = [self.backend.token_to_id(name) for name in _USUAL_NAMES[role]]
        several = listed_ids(stated[-1]) if role == "eos" else []
        return next((id for id in [*stated, *usual, *several] if type(id) is int and 0 <= id < self.vocab_size), None)

    def _spelled_special_tokens(self) -> set[str]:
        """Those that text would encode to, because the model has them as pieces too, as a Unigram does."""
        spelled = set()
        for token, index in self.special.items():
            text = f"{token} {token} a{token}a"
            encoding = self.backend.encode(text, add_special_tokens=False)
            found = (text[slice(*span)] for id, span in zip(encoding.ids, encoding.offsets, strict=True) if id == index)
            if len(token) > 1 and any(token in each for each in found):  # one character has no other spelling
                spelled.add(token)
        return spelled

    def cut(self, blocks: Iterable[str]) -> Iterator[str]:
        if not self._overlaps:
            return super().cut(blocks)
        return overlapping_pieces(blocks, lambda text: self.encode_pieces([text])[0].tolist(), base.PIECE_CHARACTERS)

    def encode_pieces(self, pieces: Sequence[str]) -> list[np.ndarray]:
        encodings = self._encoder.encode_batch_fast(pieces, add_special_tokens=False)
        starts = (piece.repeated if isinstance(piece, OverlappingPiece) else 0 for piece in pieces)
        return [np.array(encoding.ids, np.uint32)[start:] for encoding, start in zip(encodings, starts, strict=True)]

    def encode_marked(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encodings = self._for_marked_text.encode_batch(texts, add_special_tokens=False)
        return [(np.array(each.ids, np.uint32), np.array(each.offsets, np.int64).reshape(-1, 2)) for each in encodings]

    @cached_property
    def _for_marked_text(self) -> tokenizers.Tokenizer:
        """With no post-processor, which would trim the offsets."""
        renamed = set(self.special)
        backend = self._open(json.dumps(_for_plain_text(json.loads(self._text), renamed) | {"post_processor": None}))
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens(sorted({base.SPECIAL_MARK + token for token in renamed} - added))
        backend.encode_special_tokens = False
        return backend

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(list(tokens))

    def token_ids(self) -> list[int]:
        return sorted(set(self.backend.get_vocab().values()))

    def token_bytes(self) -> np.ndarray:
        byte_level = '"ByteLevel"' in json.dumps(json.loads(self._text).get("decoder"))
        model = self.backend.model
        inside_word = model.continuing_subword_prefix if isinstance(model, tokenizers.models.WordPiece) else None
        lengths = np.zeros(self.vocab_size, np.int64)
        for token, index in self.backend.get_vocab().items():
            if byte_level:
                lengths[index] = len(token)
            elif inside_word:  # WordPiece drops spaces, so each word counts one
                starts_word = token[:1].isalnum()
                lengths[index] = len(token.removeprefix(inside_word).encode()) + starts_word
            else:
                lengths[index] = 1 if re.fullmatch("<0x..>", token) else len(token.replace("▁", " ").encode())
        for index, added in self.backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if added.special else len(added.content.encode())
        return lengths

    def files(self) -> dict[str, bytes]:
        compact = json.dumps(json.loads(self._text), ensure_ascii=False, separators=(",", ":"))
        return {TOKENIZER_FILE: compact.encode(), CONFIG_FILE: json.dumps(self.markers()).encode()}

    @cached_property
    def fingerprint(self) -> str:
        """Differs from that of the format 1 reading only if some text gets other tokens, or the vocabulary differs."""
        of_files = super().fingerprint
        if self._encoder is self.backend and not self._overlaps:
            return of_files
        return hashlib.sha256(f"{of_files} 2".encode()).hexdigest()[:32]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.backend.encode_special_tokens = self._encoder.encode_special_tokens = True  # their pickles forget it


def _for_plain_text(definition: Json, special: set[str]) -> Json:
    """The definition with those tokens under names that no text spells, and with nothing left to chance."""

    def hidden(token: str) -> str:
        return base.SPECIAL_MARK + token if token in special else token

    model = definition["model"] | {"dropout": None} if "merges" in definition["model"] else dict(definition["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden(token): index for token, index in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden(token), score] for token, score in model["vocab"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if special.isdisjoint([*pair, "".join(pair)])]
    if model.get("unk_token"):
        model["unk_token"] = hidden(model["unk_token"])
    added = [token | {"content": hidden(token["content"])} for token in definition.get("added_tokens", [])]
    return definition | {"model": model, "added_tokens": added}
