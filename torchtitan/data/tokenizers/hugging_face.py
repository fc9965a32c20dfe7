"""Hugging Face's tokenizer.json."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.errors import UserError
from torchtitan.files import MEBIBYTE, read_json_object, read_text

TOKENIZER_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
SIDE_FILES = (CONFIG_FILE, "special_tokens_map.json", "config.json")
_USUAL_NAMES = {
    "bos": ("<|begin_of_text|>", "<s>", "<bos>", "<|startoftext|>", "[BOS]", "[CLS]", "<|endoftext|>"),
    "eos": ("<|end_of_text|>", "</s>", "<eos>", "<|endoftext|>", "[EOS]", "[SEP]"),
}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self._text = read_text(path, 256 * MEBIBYTE)
        try:
            self.backend = tokenizers.Tokenizer.from_str(self._text)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{path} is not a Hugging Face tokenizer.json: {error}.") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        self.vocab_size = max(self.backend.get_vocab().values(), default=0) + 1
        sides = [read_json_object(path.parent / side) for side in SIDE_FILES if (path.parent / side).exists()]
        self.bos_id, eos_id = (self._find_marker(role, sides) for role in ("bos", "eos"))
        if eos_id is None:
            raise UserError(f"{path} has no end-of-text token. Name one as eos_token in {CONFIG_FILE} beside it.")
        self.eos_id = eos_id
        self.starts_prompts = self.backend.encode("").ids[:1] == [self.bos_id]  # as transformers would

    def _find_marker(self, role: str, sides: list[dict[str, Any]]) -> int | None:
        for side in sides:
            token = side.get(f"{role}_token")
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str):
                if self.backend.token_to_id(token) is None:
                    raise UserError(f"The {role}_token {token!r} is not in the vocabulary of {self.path}.")
                return self.backend.token_to_id(token)
        stated = [side.get(f"{role}_token_id") for side in sides]
        usual = [self.backend.token_to_id(name) for name in _USUAL_NAMES[role]]
        return next((id for id in [*stated, *usual] if type(id) is int and 0 <= id < self.vocab_size), None)

    def encode_pieces(self, pieces: Sequence[str]) -> list[np.ndarray]:
        encodings = self.backend.encode_batch_fast(pieces, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(list(tokens))

    def token_bytes(self) -> np.ndarray:
        byte_level = '"ByteLevel"' in json.dumps(json.loads(self._text).get("decoder"))
        lengths = np.zeros(self.vocab_size, np.int64)
        for token, index in self.backend.get_vocab().items():
            if byte_level:
                lengths[index] = len(token)
            else:
                lengths[index] = 1 if re.fullmatch("<0x..>", token) else len(token.replace("▁", " ").encode())
        for index, added in self.backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if added.special else len(added.content.encode())
        return lengths

    def files(self) -> dict[str, bytes]:
        markers = {
            f"{role}_token": self.backend.id_to_token(index)
            for role, index in (("bos", self.bos_id), ("eos", self.eos_id))
            if index is not None
        }
        compact = json.dumps(json.loads(self._text), ensure_ascii=False, separators=(",", ":"))
        return {TOKENIZER_FILE: compact.encode(), CONFIG_FILE: json.dumps(markers).encode()}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return HuggingFaceTokenizer, (self.path, self.name)  # the backend's own pickle forgets its settings
