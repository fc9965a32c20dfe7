"""The back end for a Hugging Face tokenizer.json, which runs on the tokenizers library."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from torchtitan.errors import UserError
from torchtitan.tokenizers.base import SPECIAL_MARK, LoadMode, Tokenizer
from torchtitan.tokenizers.chunking import OverlappingChunk, overlapping_chunks
from torchtitan.tokenizers.settings import (
    ADDED_TOKENS_FILE,
    CONFIG_FILE,
    DEFAULT_SETTINGS,
    GENERATION_FILE,
    GENERIC_CLASS,
    MODEL_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    TOKENIZER_FILE,
    TOKENIZER_FILES,
    Json,
    TokenizerSettings,
    can_rebuild,
    json_if_present,
    listed_ids,
    token_text,
)
from torchtitan.utils.files import MEBIBYTE, read_text
from torchtitan.utils.hub import json_bytes, read_files

# The files that may name BOS and EOS, in order of precedence, and the names to try if none of them does.
_FILES_NAMING_BOS_EOS = (CONFIG_FILE, SPECIAL_TOKENS_FILE, MODEL_CONFIG_FILE)
_COMMON_NAMES = {
    "bos": ("<|begin_of_text|>", "<s>", "<bos>", "<|startoftext|>", "[BOS]", "[CLS]", "<|endoftext|>"),
    "eos": ("<|end_of_text|>", "</s>", "<eos>", "<|endoftext|>", "[EOS]", "[SEP]"),
}


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer.json with the settings of its folder. In this module, a *definition* is that file's parsed JSON."""

    folder: Path

    def __init__(self, path: Path, name: str, load_mode: LoadMode = "folder") -> None:
        self.path = path
        self.folder = path.parent
        self.name = name
        self.load_mode = load_mode
        self._json_text = read_text(path, 256 * MEBIBYTE)
        self.backend = self._open_backend(self._json_text)
        self._export_class = GENERIC_CLASS  # the transformers class that encodes as this tokenizer does
        self._unsupported_class: str | None = None  # a class that the folder names, but whose rules we do not know

        definition = json.loads(self._json_text)
        configs = [json_if_present(self.folder / file) for file in _FILES_NAMING_BOS_EOS]
        if load_mode != "format 1":
            settings = TokenizerSettings(self.folder)
            definition = self._apply_settings(settings, definition)
            configs.insert(0, settings.values)
        self.vocab_size = max(self.backend.get_vocab().values(), default=0) + 1
        self._find_special_tokens(configs)
        self.adds_bos_to_prompts = self.backend.encode("").ids[:1] == [self.bos_id]  # as in transformers

        self._text_encoder = self.backend  # encodes documents
        self._needs_overlap = False
        if load_mode != "format 1":
            reachable = self._special_tokens_reachable_from_text()
            if reachable or definition["model"].get("dropout"):
                self._text_encoder = self._open_backend(json.dumps(_with_marked_tokens(definition, reachable)))
            self._needs_overlap = not _splits_at_word_boundaries(self.backend)

    def _open_backend(self, json_text: str) -> tokenizers.Tokenizer:
        try:
            backend = tokenizers.Tokenizer.from_str(json_text)
        except Exception as error:  # the library raises no narrower type
            raise UserError(f"{self.path} is not a Hugging Face tokenizer.json: {error}.") from None
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # which means: encode their text as ordinary text
        return backend

    def _apply_settings(self, settings: TokenizerSettings, original: Json) -> Json:
        """Reopens the back end if the folder's settings change the definition. Returns the definition in use."""
        tokenizer_class = settings.tokenizer_class(original) if self.load_mode == "folder" else GENERIC_CLASS
        if can_rebuild(tokenizer_class, original):
            self._export_class = tokenizer_class
        elif tokenizer_class != GENERIC_CLASS:
            self._unsupported_class = tokenizer_class
        definition = settings.apply(original, tokenizer_class)
        if definition["model"] is not original["model"]:
            self.rebuilt_by_class = tokenizer_class
        if definition is not original:
            self._json_text = json.dumps(definition)
            self.backend = self._open_backend(self._json_text)
        return definition

    def _find_special_tokens(self, configs: list[Json]) -> None:
        self.bos_id = self._find_id_of("bos", configs)
        eos_id = self._find_id_of("eos", configs)
        if eos_id is None:
            raise UserError(f"{self.path} has no EOS token. Name one as eos_token in a {CONFIG_FILE} beside it.")
        self.eos_id = eos_id
        ids = {index for index, token in self.backend.get_added_tokens_decoder().items() if token.special}
        ids |= {eos_id, *listed_ids(self.bos_id)}
        self.special_tokens = {token: index for index in sorted(ids) if (token := self.backend.id_to_token(index))}

    def _find_id_of(self, role: str, configs: list[Json]) -> int | None:
        """Finds "bos" or "eos" by its configured text, then by its configured id, then by its common names."""
        for config in configs:
            if (token := token_text(config.get(f"{role}_token"))) is not None:
                if self.backend.token_to_id(token) is None:
                    raise UserError(f"The {role}_token {token!r} is not in the vocabulary of {self.path}.")
                return self.backend.token_to_id(token)
        configured_ids = [config.get(f"{role}_token_id") for config in configs]
        candidates = [*configured_ids, *map(self.backend.token_to_id, _COMMON_NAMES[role])]
        if role == "eos":
            candidates += listed_ids(configured_ids[-1])  # the model's config.json may list several
        return next((index for index in candidates if type(index) is int and 0 <= index < self.vocab_size), None)

    def _special_tokens_reachable_from_text(self) -> set[str]:
        """The special tokens that ordinary text can encode to, as in a Unigram model whose vocabulary holds them."""
        reachable = set()
        for token, token_id in self.special_tokens.items():
            if len(token) == 1:
                continue  # a single character cannot be encoded in any other way
            text = f"{token} {token} a{token}a"
            encoding = self.backend.encode(text, add_special_tokens=False)
            for found_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                if found_id == token_id and token in text[start:end]:
                    reachable.add(token)
        return reachable

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The library does not pickle this flag.
        self.backend.encode_special_tokens = self._text_encoder.encode_special_tokens = True

    # Encoding and decoding

    def split_document(self, blocks: Iterable[str]) -> Iterator[str]:
        if self._needs_overlap:
            return overlapping_chunks(blocks, lambda text: self.encode_batch([text])[0].tolist())
        return super().split_document(blocks)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._text_encoder.encode_batch_fast(texts, add_special_tokens=False)
        starts = (text.prefix_tokens if isinstance(text, OverlappingChunk) else 0 for text in texts)
        return [np.array(encoding.ids, np.uint32)[start:] for encoding, start in zip(encodings, starts, strict=True)]

    def encode_marked(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        results = []
        for encoding in self._marked_text_encoder.encode_batch(texts, add_special_tokens=False):
            offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64)  # faster than np.array
            results.append((np.array(encoding.ids, np.uint32), offsets.reshape(-1, 2)))
        return results

    @cached_property
    def _marked_text_encoder(self) -> tokenizers.Tokenizer:
        definition = _with_marked_tokens(json.loads(self._json_text), set(self.special_tokens))
        definition["post_processor"] = None  # it would trim the offsets
        backend = self._open_backend(json.dumps(definition))
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens(sorted({SPECIAL_MARK + token for token in self.special_tokens} - added))
        backend.encode_special_tokens = False
        return backend

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(list(tokens))

    # The vocabulary

    def token_ids(self) -> list[int]:
        return sorted(set(self.backend.get_vocab().values()))

    def token_bytes(self) -> np.ndarray:
        is_byte_level = '"ByteLevel"' in json.dumps(json.loads(self._json_text).get("decoder"))
        model = self.backend.model
        subword_prefix = model.continuing_subword_prefix if isinstance(model, tokenizers.models.WordPiece) else None
        lengths = np.zeros(self.vocab_size, np.int64)
        for token, index in self.backend.get_vocab().items():
            if is_byte_level:
                lengths[index] = len(token)
            elif subword_prefix:  # WordPiece drops spaces, so count one for each token that starts a word
                starts_word = token[:1].isalnum()
                lengths[index] = len(token.removeprefix(subword_prefix).encode()) + int(starts_word)
            elif re.fullmatch("<0x..>", token):  # byte fallback
                lengths[index] = 1
            else:
                lengths[index] = len(token.replace("▁", " ").encode())
        for index, added in self.backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if added.special else len(added.content.encode())
        return lengths

    # Saving in a checkpoint

    def files(self) -> dict[str, bytes]:
        compact = json.dumps(json.loads(self._json_text), ensure_ascii=False, separators=(",", ":"))
        return {TOKENIZER_FILE: compact.encode(), CONFIG_FILE: json.dumps(self.bos_eos_tokens()).encode()}

    @cached_property
    def fingerprint(self) -> str:
        """Equals the fingerprint in "format 1" mode, unless the vocabulary or the tokens of some text differ."""
        files_fingerprint = super().fingerprint
        if self._text_encoder is self.backend and not self._needs_overlap:
            return files_fingerprint
        return hashlib.sha256(f"{files_fingerprint} 2".encode()).hexdigest()[:32]

    # Working with transformers

    def hugging_face_files(self) -> dict[str, bytes]:
        """Includes the folder's settings and chat templates. The result does not depend on a model's config.json."""
        files = read_files(self.folder, TOKENIZER_FILES) | {TOKENIZER_FILE: self.files()[TOKENIZER_FILE]}
        folder_settings = json_if_present(self.folder / CONFIG_FILE)
        settings = self.bos_eos_tokens() | (folder_settings if self.has_extra_settings() else DEFAULT_SETTINGS)
        settings.pop("auto_map", None)  # it names custom code, which the run did not tokenize with
        if self.load_mode == "format 1":  # that mode ignores these added tokens, so the model may have no rows for them
            files.pop(ADDED_TOKENS_FILE, None)
            settings.pop("added_tokens_decoder", None)
        if str(settings.get("tokenizer_class")).removesuffix("Fast") != self._export_class:
            settings["tokenizer_class"] = self._export_class
        return files | {CONFIG_FILE: json_bytes(settings)}

    def can_be_exported_as(self, other: Tokenizer) -> bool:
        return self.fingerprint == other.fingerprint

    def config_token_ids(self) -> dict[str, Any]:
        """Adds the pad token and any further EOS tokens that the folder names."""
        ids = super().config_token_ids()
        settings = TokenizerSettings(self.folder)
        generation = settings.model_config | json_if_present(self.folder / GENERATION_FILE)
        eos_ids = listed_ids(generation.get("eos_token_id"))
        if len(eos_ids) > 1 and self.eos_id in eos_ids:
            ids["eos_token_id"] = eos_ids
        pad_token = token_text(settings.values.get("pad_token"))
        if pad_token and (pad_id := self.backend.token_to_id(pad_token)) is not None:
            ids["pad_token_id"] = pad_id
        return ids

    def has_extra_settings(self) -> bool:
        extra_keys = json_if_present(self.folder / CONFIG_FILE).keys() - {"bos_token", "eos_token"}
        return bool(extra_keys) or any(self.folder.glob("*chat_template*"))

    def transformers_mismatch(self) -> str | None:
        if self._unsupported_class is None:
            return None
        return (
            f"{self.name} names the class {self._unsupported_class}, with which transformers may give other tokens "
            f"than {TOKENIZER_FILE} alone. To use that file as it is, set model.tokenizer_path to {self.path}."
        )


def _with_marked_tokens(definition: Json, tokens: set[str]) -> Json:
    """A copy in which `tokens` start with SPECIAL_MARK, so ordinary text cannot match them, and BPE dropout is off."""

    def marked(token: str) -> str:
        return SPECIAL_MARK + token if token in tokens else token

    model = dict(definition["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {marked(token): index for token, index in model["vocab"].items()}
    else:  # Unigram
        model["vocab"] = [[marked(token), score] for token, score in model["vocab"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if tokens.isdisjoint([*pair, "".join(pair)])]
        model["dropout"] = None
    if model.get("unk_token"):
        model["unk_token"] = marked(model["unk_token"])
    added = [token | {"content": marked(token["content"])} for token in definition.get("added_tokens", [])]
    return definition | {"model": model, "added_tokens": added}


def _splits_at_word_boundaries(backend: tokenizers.Tokenizer) -> bool:
    """Whether the text before and after a single space or line break is always encoded independently."""
    for token in backend.get_added_tokens_decoder().values():
        spans_words = re.search(r"\s\S|\S\s", token.content)
        if not token.special and (token.lstrip or token.rstrip or spans_words):
            return False
    if not backend.pre_tokenizer:
        return False

    def words(text: str) -> list[str]:
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    for before, after in itertools.product(("one", "A", "1", ".", "日"), ("two", "B", "本")):
        for left, right in ((before, f" {after}"), (f"{before}\n", after)):
            if words(left + right) != words(left) + words(right):
                return False
    return True
