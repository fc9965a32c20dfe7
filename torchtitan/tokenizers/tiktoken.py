"""tiktoken encodings: plain bytes, a rank file such as Llama 3's, or one of tiktoken's names."""

import base64
import json
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import tiktoken

from torchtitan.errors import UserError
from torchtitan.tokenizers.base import SPECIAL_MARK, Tokenizer
from torchtitan.utils.files import MEBIBYTE, read_json_object, read_text

RANK_FILE, SETTINGS_FILE = "tokenizer.model", "tiktoken.json"
BOS, EOS = "<|begin_of_text|>", "<|end_of_text|>"
LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3_NAMED = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}


class TiktokenTokenizer(Tokenizer):
    def __init__(
        self, name: str, ranks: dict[bytes, int], pattern: str, special: dict[str, int], bos: str, eos: str
    ) -> None:
        self.name, self.ranks, self.pattern, self.special = name, ranks, pattern, special
        self.bos, self.eos = bos, eos
        self.bos_id, self.eos_id = special[bos], special[eos]
        self.encoding = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
        self.vocab_size = self.encoding.n_vocab
        self._pieces = {rank: piece for piece, rank in ranks.items()}
        self._is_bytes = ranks == _BYTE_RANKS

    def encode_pieces(self, pieces: Sequence[str]) -> list[np.ndarray]:
        if self._is_bytes:  # nothing merges, so there is no need to find the words
            return [np.frombuffer(piece.encode(), np.uint8) for piece in pieces]
        # In one call, as threads that trade the interpreter's lock at every short document end up on one core.
        joined = self.encoding.encode_to_numpy(self.eos.join(pieces), allowed_special={self.eos}, disallowed_special=())
        ends = np.flatnonzero(joined == self.eos_id).tolist()
        if len(ends) == len(pieces) - 1:
            return [joined[start + 1 : stop] for start, stop in pairwise([-1, *ends, len(joined)])]
        # Some piece spells the separator.
        return [self.encoding.encode_to_numpy(piece, disallowed_special=()) for piece in pieces]

    def encode_marked(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encoded = []
        for text in texts:
            tokens = self._for_marked_text.encode(text, allowed_special="all")
            sizes = np.array([len(piece) for piece in self._for_marked_text.decode_tokens_bytes(tokens)], np.int64)
            character_of_byte = np.cumsum(np.frombuffer(text.encode(), np.uint8) >> 6 != 0b10) - 1
            offsets = [character_of_byte[sizes.cumsum() - sizes], character_of_byte[sizes.cumsum() - 1] + 1]
            encoded.append((np.array(tokens, np.uint32), np.stack(offsets, axis=1)))
        return encoded

    @cached_property
    def _for_marked_text(self) -> tiktoken.Encoding:
        special = {SPECIAL_MARK + token: index for token, index in self.special.items()}
        return tiktoken.Encoding(self.name, pat_str=self.pattern, mergeable_ranks=self.ranks, special_tokens=special)

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self._pieces.get(token, b"") for token in tokens).decode(errors="replace")

    def token_ids(self) -> list[int]:
        return sorted([*self._pieces, *self.special.values()])

    def token_bytes(self) -> np.ndarray:
        return np.array([len(self._pieces.get(token, b"")) for token in range(self.vocab_size)])

    def files(self) -> dict[str, bytes]:
        lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in sorted(self._pieces.items()))
        settings = {"pattern": self.pattern, "special": self.special, "bos": self.bos, "eos": self.eos}
        return {RANK_FILE: b"".join(lines), SETTINGS_FILE: json.dumps(settings).encode()}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return TiktokenTokenizer, (self.name, self.ranks, self.pattern, self.special, self.bos, self.eos)


_BYTE_RANKS = {bytes([value]): value for value in range(256)}


def byte_tokenizer() -> TiktokenTokenizer:
    return TiktokenTokenizer("bytes", _BYTE_RANKS, LLAMA_3_PATTERN, {BOS: 256, EOS: 257}, BOS, EOS)


def from_rank_file(path: Path) -> TiktokenTokenizer:
    """With Llama 3's pattern and 256 special tokens, unless we saved other settings beside the file."""
    ranks = _read_ranks(path)
    if path.name == RANK_FILE and (path.parent / SETTINGS_FILE).exists():
        return TiktokenTokenizer(str(path), ranks, **read_json_object(path.parent / SETTINGS_FILE))
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    names = [_LLAMA_3_NAMED.get(offset) or next(reserved) for offset in range(256)]
    first = max(ranks.values()) + 1
    special = {f"<|{name}|>": first + offset for offset, name in enumerate(names)}
    return TiktokenTokenizer(str(path), ranks, LLAMA_3_PATTERN, special, BOS, EOS)


def _read_ranks(path: Path) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(read_text(path, 64 * MEBIBYTE).split("\n"), 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            piece = base64.b64decode(encoded, validate=True)
            if piece in ranks or not 0 <= int(rank) < 2**24:
                raise ValueError
            ranks[piece] = int(rank)
        except ValueError:
            raise UserError(
                f"{path}, line {number}: a tiktoken rank file has a new base64 token and its rank on each "
                f"line, not {line[:40]!r}."
            ) from None
    if len(set(ranks.values())) < len(ranks) or not _BYTE_RANKS.keys() <= ranks.keys():
        raise UserError(f"{path} must give all 256 bytes a rank, and no rank twice. Is it cut short?")
    return ranks


def from_encoding_name(name: str) -> TiktokenTokenizer:
    """tiktoken downloads the ranks once. Its encodings have one token for both ends of a document."""
    from tiktoken import registry

    tiktoken.list_encoding_names()  # fills the registry
    assert registry.ENCODING_CONSTRUCTORS is not None
    try:
        found = registry.ENCODING_CONSTRUCTORS[name]()
    except (OSError, ValueError) as error:
        raise UserError(
            f"tiktoken could not download the encoding {name} ({type(error).__name__}). Fetch it where there "
            "is a network, and point TIKTOKEN_CACHE_DIR at the copy."
        ) from None
    end = "<|endoftext|>"
    return TiktokenTokenizer(name, found["mergeable_ranks"], found["pat_str"], found["special_tokens"], end, end)
