"""The tiktoken back end: plain bytes, a rank file such as Llama 3's tokenizer.model, or a named encoding."""

import base64
import json
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import tiktoken
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from torchtitan.errors import UserError
from torchtitan.tokenizers.base import SPECIAL_MARK, Tokenizer
from torchtitan.tokenizers.settings import CONFIG_FILE, DEFAULT_SETTINGS, TOKENIZER_FILE
from torchtitan.utils.files import MEBIBYTE, read_json_object, read_text
from torchtitan.utils.hub import json_bytes

RANK_FILE = "tokenizer.model"
SETTINGS_FILE = "tiktoken.json"  # our own file, for what a rank file lacks: the pattern and the special tokens
BOS = "<|begin_of_text|>"
EOS = "<|end_of_text|>"
LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By position among Llama 3's 256 special tokens. The other positions are reserved.
_LLAMA_3_SPECIAL_TOKENS = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}
_BYTE_RANKS = {bytes([value]): value for value in range(256)}


class TiktokenTokenizer(Tokenizer):
    """`ranks` maps each token's bytes to its id, which is also its merge priority. `pattern` splits text into words."""

    def __init__(
        self, name: str, ranks: dict[bytes, int], pattern: str, special: dict[str, int], bos: str, eos: str
    ) -> None:
        self.name = name
        self.ranks = ranks
        self.pattern = pattern
        self.special_tokens = special
        self.bos, self.eos = bos, eos
        self.bos_id, self.eos_id = special[bos], special[eos]
        self.encoding = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
        self.vocab_size = self.encoding.n_vocab
        self._bytes_by_id = {rank: token for token, rank in ranks.items()}
        self._is_plain_bytes = ranks == _BYTE_RANKS

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return TiktokenTokenizer, (self.name, self.ranks, self.pattern, self.special_tokens, self.bos, self.eos)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._is_plain_bytes:  # there are no merges, so the text need not be split into words
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        # Encode all texts in one call, joined by EOS. With one call for each short document, the threads would
        # contend for the GIL and use only one core.
        joined = self.encoding.encode_to_numpy(self.eos.join(texts), allowed_special={self.eos}, disallowed_special=())
        separators = np.flatnonzero(joined == self.eos_id).tolist()
        if len(separators) == len(texts) - 1:
            return [joined[start + 1 : stop] for start, stop in pairwise([-1, *separators, len(joined)])]
        # One of the texts contains the text of EOS.
        return [self.encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]

    def encode_marked(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encoding = self._marked_text_encoding
        results = []
        for text in texts:
            tokens = np.array(encoding.encode(text, allowed_special="all"), np.uint32)
            byte_lengths = self._marked_token_bytes[tokens]
            byte_ends = byte_lengths.cumsum()  # [tokens]
            starts_character = np.frombuffer(text.encode(), np.uint8) >> 6 != 0b10  # not a UTF-8 continuation byte
            character_of_byte = np.cumsum(starts_character) - 1  # [bytes]
            starts = character_of_byte[byte_ends - byte_lengths]
            ends = character_of_byte[byte_ends - 1] + 1
            results.append((tokens, np.stack([starts, ends], axis=1)))
        return results

    @cached_property
    def _marked_token_bytes(self) -> np.ndarray:
        """As `token_bytes`, but a special token has the length of its marked text."""
        lengths = self.token_bytes()
        for token, index in self.special_tokens.items():
            lengths[index] = len((SPECIAL_MARK + token).encode())
        return lengths

    @cached_property
    def _marked_text_encoding(self) -> tiktoken.Encoding:
        marked = {SPECIAL_MARK + token: index for token, index in self.special_tokens.items()}
        return tiktoken.Encoding(self.name, pat_str=self.pattern, mergeable_ranks=self.ranks, special_tokens=marked)

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self._bytes_by_id.get(token, b"") for token in tokens).decode(errors="replace")

    def token_ids(self) -> list[int]:
        return sorted([*self._bytes_by_id, *self.special_tokens.values()])

    def token_bytes(self) -> np.ndarray:
        return np.array([len(self._bytes_by_id.get(token, b"")) for token in range(self.vocab_size)])

    def files(self) -> dict[str, bytes]:
        lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in sorted(self._bytes_by_id.items()))
        settings = {"pattern": self.pattern, "special": self.special_tokens, "bos": self.bos, "eos": self.eos}
        return {RANK_FILE: b"".join(lines), SETTINGS_FILE: json.dumps(settings).encode()}

    def hugging_face_files(self) -> dict[str, bytes]:
        settings = DEFAULT_SETTINGS | {"bos_token": self.bos, "eos_token": self.eos}
        return {TOKENIZER_FILE: self._as_byte_level_bpe().to_str().encode(), CONFIG_FILE: json_bytes(settings)}

    def can_be_exported_as(self, other: Tokenizer) -> bool:
        return other.has_same_vocabulary(self)  # fingerprints cannot be compared across back ends

    def _as_byte_level_bpe(self) -> tokenizers.Tokenizer:
        """The equivalent tokenizer in Hugging Face's library."""
        alphabet, ranks = _byte_level_alphabet(), self.ranks
        text_of = {token: "".join(alphabet[value] for value in token) for token in ranks}
        # tiktoken merges any two adjacent tokens that form a token, lowest rank first. So each way to split a token
        # into two others is a merge.
        merges = [
            (text_of[token[:split]], text_of[token[split:]])
            for token in sorted(ranks, key=ranks.__getitem__)
            for split in range(1, len(token))
            if token[:split] in ranks and token[split:] in ranks
        ]
        vocabulary = {text_of[token]: rank for token, rank in ranks.items()} | self.special_tokens
        result = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
        # The two regex engines differ on a possessive counted quantifier, and on what `$` matches.
        pattern = self.pattern.replace("{1,3}+", "{1,3}").replace("+$", r"+\z")
        result.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        result.decoder = decoders.ByteLevel()
        result.add_special_tokens(list(self.special_tokens))
        result.post_processor = processors.TemplateProcessing(
            single=f"{self.bos} $A", special_tokens=[(self.bos, self.bos_id)]
        )
        return result


def _byte_level_alphabet() -> list[str]:
    """The character for each byte in byte-level BPE: a printable byte is itself, and the rest count up from U+0100."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    substitutes = iter(range(256, 512))
    return [chr(value if value in printable else next(substitutes)) for value in range(256)]


def byte_tokenizer() -> TiktokenTokenizer:
    """The default tokenizer: one token for each byte, plus BOS and EOS."""
    return TiktokenTokenizer("bytes", _BYTE_RANKS, LLAMA_3_PATTERN, {BOS: 256, EOS: 257}, BOS, EOS)


def from_rank_file(path: Path) -> TiktokenTokenizer:
    """Uses Llama 3's pattern and its 256 special tokens, unless a checkpoint saved other settings beside the file."""
    ranks = _read_ranks(path)
    if path.name == RANK_FILE and (path.parent / SETTINGS_FILE).exists():
        return TiktokenTokenizer(str(path), ranks, **read_json_object(path.parent / SETTINGS_FILE))
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    names = [_LLAMA_3_SPECIAL_TOKENS.get(offset) or next(reserved) for offset in range(256)]
    first_id = max(ranks.values()) + 1
    special = {f"<|{name}|>": first_id + offset for offset, name in enumerate(names)}
    return TiktokenTokenizer(str(path), ranks, LLAMA_3_PATTERN, special, BOS, EOS)


def _read_ranks(path: Path) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(read_text(path, 64 * MEBIBYTE).split("\n"), 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token = base64.b64decode(encoded, validate=True)
            if token in ranks or not 0 <= int(rank) < 2**24:
                raise ValueError
            ranks[token] = int(rank)
        except ValueError:
            raise UserError(
                f"{path}, line {number}: each line of a tiktoken rank file must hold a unique base64 token and its "
                f"rank, not {line[:40]!r}."
            ) from None
    if len(set(ranks.values())) < len(ranks) or not _BYTE_RANKS.keys() <= ranks.keys():
        raise UserError(f"{path} must give all 256 bytes a rank, and use no rank twice. Is the file truncated?")
    return ranks


def from_encoding_name(name: str) -> TiktokenTokenizer:
    """Loads an encoding such as cl100k_base, which tiktoken downloads once. <|endoftext|> is both BOS and EOS."""
    from tiktoken import registry

    tiktoken.list_encoding_names()  # fills the registry
    assert registry.ENCODING_CONSTRUCTORS is not None
    try:
        spec = registry.ENCODING_CONSTRUCTORS[name]()
    except (OSError, ValueError) as error:
        raise UserError(
            f"tiktoken could not download the encoding {name} ({type(error).__name__}). Download it on a machine "
            "with network access, and point TIKTOKEN_CACHE_DIR at a copy of the cache."
        ) from None
    eos = "<|endoftext|>"
    return TiktokenTokenizer(name, spec["mergeable_ranks"], spec["pat_str"], spec["special_tokens"], eos, eos)
