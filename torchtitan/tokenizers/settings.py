"""Reproduces how transformers 5's AutoTokenizer changes a tokenizer.json, given the other files in its folder.

It makes two changes. It adds the tokens that tokenizer_config.json lists. And for some tokenizer classes it *rebuilds*
the pipeline: it keeps the file's vocabulary and merges, but uses the class's normalizer, pre-tokenizer and decoder.
A *definition* is the parsed JSON of a tokenizer.json.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers

from torchtitan.errors import UserError
from torchtitan.utils.files import read_json_object

Json = dict[str, Any]

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
MODEL_CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
# Globs for all the files in a model's folder that belong to its tokenizer.
TOKENIZER_FILES = (
    *(TOKENIZER_FILE, CONFIG_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE),
    *("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "tokenization_*.py"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)

GENERIC_CLASS = "PreTrainedTokenizerFast"  # the class that uses the pipeline in tokenizer.json unchanged
# The tokenizer_config.json for exporting a tokenizer that came without settings.
DEFAULT_SETTINGS: Json = {
    "tokenizer_class": GENERIC_CLASS,
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}

_GENERIC_ALIASES = ("PreTrainedTokenizer", "TokenizersBackend", "PythonBackend")
_REBUILDING_CLASSES = ("LlamaTokenizer", "GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer")
# By model_type: the class to use if the folder names none.
_DEFAULT_CLASS = {
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
}
# By model_type: the class to use even if the folder names another.
_FORCED_CLASS = {"qwen2": "Qwen2Tokenizer", "mistral": GENERIC_CLASS, "mixtral": GENERIC_CLASS, "phi3": GENERIC_CLASS}
_SPECIAL_TOKEN_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def json_if_present(path: Path) -> Json:
    return read_json_object(path) if path.exists() else {}


def token_text(token: Any) -> str | None:
    """The text of a token, which transformers stores either as a string or as an object with flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def listed_ids(value: Any) -> list[int]:
    """The integers in a value such as eos_token_id, which may be one id, a list or null."""
    return [index for index in (value if isinstance(value, list) else [value]) if type(index) is int]


class TokenizerSettings:
    """The settings in a tokenizer's folder. `values` is tokenizer_config.json, and `model_config` is config.json."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model_config = json_if_present(folder / MODEL_CONFIG_FILE)
        self.values = json_if_present(folder / CONFIG_FILE)
        if "added_tokens_decoder" not in self.values:  # it supersedes special_tokens_map.json and added_tokens.json
            self.values |= json_if_present(folder / SPECIAL_TOKENS_FILE)

    def tokenizer_class(self, definition: Json) -> str:
        """The class that AutoTokenizer would choose."""
        model_type = str(self.model_config.get("model_type"))
        configured = self.values.get("tokenizer_class") or self.model_config.get("tokenizer_class")
        name = str(_FORCED_CLASS.get(model_type) or configured or _DEFAULT_CLASS.get(model_type, GENERIC_CLASS))
        name = name.removesuffix("Fast")
        steps = [*_flatten_steps(definition.get("pre_tokenizer")), *_flatten_steps(definition.get("decoder"))]
        is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        if name in _GENERIC_ALIASES or (name == "LlamaTokenizer" and is_byte_level):
            return GENERIC_CLASS
        return name

    def apply(self, definition: Json, tokenizer_class: str) -> Json:
        """Returns the definition that transformers uses.

        A change that cannot affect any text's tokens is not made, so that it does not change the fingerprint.
        """
        rebuilds = can_rebuild(tokenizer_class, definition)
        try:
            added = self._added_tokens(definition, rebuilds=rebuilds)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"The added tokens in {self.folder / CONFIG_FILE} or {ADDED_TOKENS_FILE} are not in the format that "
                f"transformers writes ({error!r})."
            ) from None
        if _comparable_added_tokens(added) != _comparable_added_tokens(definition.get("added_tokens", [])):
            definition = definition | {"added_tokens": added}
        if rebuilds:
            rebuilt = definition | _pipeline_of_class(tokenizer_class, self.values, definition["model"])
            if _comparable_pipeline(rebuilt) != _comparable_pipeline(definition):
                return rebuilt
        return definition

    def _added_tokens(self, definition: Json, *, rebuilds: bool) -> list[Json]:
        """The definition's added_tokens after transformers has added those of the settings, in order of id."""
        vocabulary = _vocabulary(definition["model"])
        in_file = definition.get("added_tokens", [])
        tokens = {} if rebuilds else {token["content"]: token for token in in_file}  # a rebuild starts with none

        special_texts = list(self._special_token_texts())
        to_add = self._listed_tokens(in_file, special_texts)
        known = {*tokens, *(token["content"] for token in to_add)}
        missing = [text for text in special_texts if text not in vocabulary and text not in known]
        to_add += [{"content": text, "special": True} for text in missing]

        # The ids in the settings give only the order. Each new token takes the next free id.
        next_id = max([len(vocabulary), *(token["id"] + 1 for token in tokens.values())])
        always_special = self._texts_under(_SPECIAL_TOKEN_KEYS)
        for token in to_add:
            text = token["content"]
            if not isinstance(text, str):
                raise TypeError(text)
            index = tokens[text]["id"] if text in tokens else vocabulary.get(text, next_id)
            next_id = max(next_id, index + 1)
            flags = {flag: bool(token.get(flag)) for flag in _ADDED_TOKEN_FLAGS}
            flags["normalized"] = bool(token.get("normalized", not token.get("special")))
            flags["special"] |= text in always_special
            tokens[text] = {"id": index, "content": text, **flags}

        # Folders often name a pad token for which the model has no row. No text encodes to it, so it is dropped.
        required = {*(token["content"] for token in in_file), *self._texts_under(("bos_token", "eos_token"))}
        model_rows = next(iter(listed_ids(self.model_config.get("vocab_size"))), next_id)
        ordered = sorted(tokens.values(), key=lambda token: token["id"])
        while ordered:
            last = ordered[-1]
            if not last["special"] or last["id"] < model_rows or last["content"] in required:
                break
            ordered.pop()
        return ordered

    def _listed_tokens(self, in_file: list[Json], special_texts: list[str]) -> list[Json]:
        """The added tokens that the folder lists with an id, in order of id."""
        if "added_tokens_decoder" in self.values:
            by_id = {int(index): token for index, token in self.values["added_tokens_decoder"].items()}
        else:
            legacy = json_if_present(self.folder / ADDED_TOKENS_FILE)
            by_id = {int(index): {"content": text, "special": text in special_texts} for text, index in legacy.items()}
            by_id |= {token["id"]: token for token in in_file}
        return [by_id[index] for index in sorted(by_id)]

    def _special_token_texts(self) -> Iterator[str]:
        """The tokens under the standard keys, then under model-specific keys such as image_token, then the extras."""
        custom_keys = [key for key in self.values if key.endswith("_token") and key not in _SPECIAL_TOKEN_KEYS]
        yield from self._texts_under((*_SPECIAL_TOKEN_KEYS, *custom_keys))
        extra = self.values.get("extra_special_tokens") or self.values.get("additional_special_tokens") or []
        yield from filter(None, map(token_text, extra.values() if isinstance(extra, dict) else extra))

    def _texts_under(self, keys: tuple[str, ...]) -> list[str]:
        return [text for key in keys if (text := token_text(self.values.get(key)))]


def can_rebuild(tokenizer_class: str, definition: Json) -> bool:
    return tokenizer_class in _REBUILDING_CLASSES and "merges" in definition["model"]


def _vocabulary(model: Json) -> dict[str, int]:
    entries = model["vocab"]  # a Unigram model lists [token, score] pairs
    return entries if isinstance(entries, dict) else {token: index for index, (token, _) in enumerate(entries)}


def _pipeline_of_class(tokenizer_class: str, values: Json, original_model: Json) -> Json:
    """The entries of the definition that a rebuilding class replaces. It keeps the file's post-processor."""
    is_llama = tokenizer_class == "LlamaTokenizer"
    model = {"type": "BPE", "vocab": original_model["vocab"], "merges": original_model["merges"]}
    model |= {"fuse_unk": is_llama, "byte_fallback": is_llama}
    adds_space = is_llama if values.get("add_prefix_space") is None else bool(values["add_prefix_space"])
    if is_llama:
        scheme = "never"
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if adds_space:
            scheme = "always" if values.get("legacy") else "first"
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "model": model,
            "normalizer": None,
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
    byte_level: Json = {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": True, "use_regex": True}
    steps = [byte_level]
    if tokenizer_class == "Qwen2Tokenizer":
        split = {"type": "Split", "pattern": {"Regex": _QWEN_PATTERN}, "behavior": "Isolated", "invert": False}
        steps = [split, byte_level | {"use_regex": False}]
    return {
        "model": model,
        "normalizer": None if tokenizer_class == "GPT2Tokenizer" else {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": byte_level,
    }


def _flatten_steps(component: Json | None) -> list[Json]:
    """The steps of a normalizer, pre-tokenizer or decoder, with nested Sequences flattened."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    children = component.get("normalizers") or component.get("pretokenizers") or component.get("decoders") or []
    return [step for child in children for step in _flatten_steps(child)]


def _comparable_pipeline(definition: Json) -> list[Any]:
    """The parts of a pipeline that can affect the token ids, in a form that can be compared."""
    model = definition["model"]
    steps = [*_flatten_steps(definition.get("normalizer")), *_flatten_steps(definition.get("pre_tokenizer"))]
    if any(step["type"] == "ByteLevel" for step in steps):
        covers_all_bytes = all(letter in model["vocab"] for letter in pre_tokenizers.ByteLevel.alphabet())
    else:
        has_byte_tokens = all(f"<0x{value:02X}>" in model["vocab"] for value in range(256))
        covers_all_bytes = model.get("byte_fallback") and has_byte_tokens
    options = ["dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"]
    if not covers_all_bytes:
        options += ["unk_token", "byte_fallback"]
    comparable_steps = [{"use_regex": True, **step, "trim_offsets": None} for step in steps]
    return [*comparable_steps, {name: model[name] for name in options if model.get(name)}]


def _comparable_added_tokens(tokens: list[Json]) -> dict[int, list[Any]]:
    """The same for added tokens. A special token is never matched in text, so its other flags have no effect."""
    return {
        token["id"]: [token["content"], token["special"] or [token[flag] for flag in _ADDED_TOKEN_FLAGS]]
        for token in tokens
    }
