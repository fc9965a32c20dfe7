"""What transformers 5's AutoTokenizer makes of a tokenizer.json, given the files beside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers

from torchtitan.errors import UserError
from torchtitan.utils.files import read_json_object

TOKENIZER_FILE, CONFIG_FILE, SPECIAL_TOKENS_FILE = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
ADDED_TOKENS_FILE, MODEL_CONFIG_FILE, GENERATION_FILE = "added_tokens.json", "config.json", "generation_config.json"
# All that belongs to a tokenizer in a model's folder, as globs.
TOKENIZER_FILES = (
    *(TOKENIZER_FILE, CONFIG_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE),
    *("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "tokenization_*.py"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
PLAIN_CLASS = "PreTrainedTokenizerFast"  # takes tokenizer.json as it is written

Json = dict[str, Any]

_PLAIN_NAMES = ("PreTrainedTokenizer", "TokenizersBackend", "PythonBackend")
_REBUILDING_CLASSES = ("LlamaTokenizer", "GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer")
_CLASS_OF_MODEL = {
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
}
# For these models, the class that the folder names is overruled.
_FORCED_CLASS = {"qwen2": "Qwen2Tokenizer", "mistral": PLAIN_CLASS, "mixtral": PLAIN_CLASS, "phi3": PLAIN_CLASS}
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def json_if_present(path: Path) -> Json:
    return read_json_object(path) if path.exists() else {}


def token_text(token: Any) -> str | None:
    """A token is spelled as its text, or as an object with flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def listed_ids(value: Any) -> list[int]:
    """A key such as eos_token_id holds one id, several or none."""
    return [index for index in (value if isinstance(value, list) else [value]) if type(index) is int]


class TokenizerSettings:
    """The files beside a tokenizer.json."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model_config = json_if_present(folder / MODEL_CONFIG_FILE)
        self.values = json_if_present(folder / CONFIG_FILE)
        if "added_tokens_decoder" not in self.values:  # which supersedes two older files
            self.values |= json_if_present(folder / SPECIAL_TOKENS_FILE)

    def tokenizer_class(self, definition: Json) -> str:
        model_type = str(self.model_config.get("model_type"))
        stated = self.values.get("tokenizer_class") or self.model_config.get("tokenizer_class")
        name = str(_FORCED_CLASS.get(model_type) or stated or _CLASS_OF_MODEL.get(model_type, PLAIN_CLASS))
        name = name.removesuffix("Fast")
        steps = [*_steps(definition.get("pre_tokenizer")), *_steps(definition.get("decoder"))]
        is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        return PLAIN_CLASS if name in _PLAIN_NAMES or (name == "LlamaTokenizer" and is_byte_level) else name

    def apply(self, definition: Json, tokenizer_class: str) -> Json:
        """The definition as transformers uses it. Parts that would encode the same are left as they are written."""
        is_rebuilt = can_rebuild(tokenizer_class, definition)
        try:
            added = self._added_tokens(definition, starts_empty=is_rebuilt)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"The added tokens in {self.folder / CONFIG_FILE} or {ADDED_TOKENS_FILE} are not as transformers "
                f"writes them ({error!r})."
            ) from None
        if _effect_of_added(added) != _effect_of_added(definition.get("added_tokens", [])):
            definition = definition | {"added_tokens": added}
        if is_rebuilt:
            rebuilt = definition | _pipeline(tokenizer_class, self.values, definition["model"])
            if _effect_of_pipeline(rebuilt) != _effect_of_pipeline(definition):
                return rebuilt
        return definition

    def _added_tokens(self, definition: Json, *, starts_empty: bool) -> list[Json]:
        vocabulary = vocabulary_of(definition["model"])
        in_file = definition.get("added_tokens", [])
        tokens = {} if starts_empty else {token["content"]: token for token in in_file}
        named = list(self._named_tokens())
        unlisted = [{"content": text, "special": True} for text in named if text not in vocabulary]
        listed = self._listed_tokens(in_file, named)
        known = {*tokens, *(token["content"] for token in listed)}
        # An id that the settings state only gives the order: a new token takes the next free one.
        free = max([len(vocabulary), *(token["id"] + 1 for token in tokens.values())])
        for token in [*listed, *(token for token in unlisted if token["content"] not in known)]:
            text = token["content"]
            if not isinstance(text, str):
                raise TypeError(text)
            index = tokens[text]["id"] if text in tokens else vocabulary.get(text, free)
            free = max(free, index + 1)
            flags = {flag: bool(token.get(flag, flag == "normalized" and not token.get("special"))) for flag in _FLAGS}
            tokens[text] = {"id": index, "content": text, **flags}
            tokens[text]["special"] |= text in map(token_text, map(self.values.get, _ROLES))
        # People name a pad token without giving the model a row for it. No text encodes to it, so it can stay out.
        needed = {*(token["content"] for token in in_file), *map(token_text, map(self.values.get, _ROLES[:2]))}
        rows = next(iter(listed_ids(self.model_config.get("vocab_size"))), free)
        ordered = sorted(tokens.values(), key=lambda token: token["id"])
        while ordered and ordered[-1]["special"] and ordered[-1]["id"] >= rows and ordered[-1]["content"] not in needed:
            ordered.pop()
        return ordered

    def _listed_tokens(self, in_file: list[Json], named: list[str]) -> list[Json]:
        if "added_tokens_decoder" in self.values:
            by_id = {int(index): token for index, token in self.values["added_tokens_decoder"].items()}
        else:
            older = json_if_present(self.folder / ADDED_TOKENS_FILE)
            by_id = {int(index): {"content": text, "special": text in named} for text, index in older.items()}
            by_id |= {token["id"]: token for token in in_file}
        return [by_id[index] for index in sorted(by_id)]

    def _named_tokens(self) -> Iterator[str]:
        extra = self.values.get("extra_special_tokens") or self.values.get("additional_special_tokens") or []
        own_roles = [key for key in self.values if key.endswith("_token") and key not in _ROLES]
        tokens = [*map(self.values.get, [*_ROLES, *own_roles]), *(extra.values() if isinstance(extra, dict) else extra)]
        return filter(None, map(token_text, tokens))


def vocabulary_of(model: Json) -> dict[str, int]:
    entries = model["vocab"]
    return entries if isinstance(entries, dict) else {piece: index for index, (piece, _) in enumerate(entries)}


def can_rebuild(tokenizer_class: str, definition: Json) -> bool:
    return tokenizer_class in _REBUILDING_CLASSES and "merges" in definition["model"]


def _pipeline(tokenizer_class: str, values: Json, written: Json) -> Json:
    """These classes keep only the file's vocabulary, merges and post-processor."""
    is_llama = tokenizer_class == "LlamaTokenizer"
    model = {"type": "BPE", "vocab": written["vocab"], "merges": written["merges"]}
    model |= {"fuse_unk": is_llama, "byte_fallback": is_llama}
    adds_space = is_llama if values.get("add_prefix_space") is None else bool(values["add_prefix_space"])
    if is_llama:
        scheme = ("always" if values.get("legacy") else "first") if adds_space else "never"
        spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
        return {
            "model": model,
            "normalizer": None,
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
            "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]},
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


def _steps(part: Json | None) -> list[Json]:
    """A normalizer, pre-tokenizer or decoder as a flat list."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    inner = part.get("normalizers") or part.get("pretokenizers") or part.get("decoders") or []
    return [step for each in inner for step in _steps(each)]


def _effect_of_pipeline(definition: Json) -> list[Any]:
    model = definition["model"]
    steps = [*_steps(definition.get("normalizer")), *_steps(definition.get("pre_tokenizer"))]
    options = ["dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"]
    if any(step["type"] == "ByteLevel" for step in steps):
        knows_all = all(letter in model["vocab"] for letter in pre_tokenizers.ByteLevel.alphabet())
    else:
        knows_all = model.get("byte_fallback") and all(f"<0x{value:02X}>" in model["vocab"] for value in range(256))
    if not knows_all:
        options += ["unk_token", "byte_fallback"]
    stated = [{"use_regex": True, **step, "trim_offsets": None} for step in steps]
    return [*stated, {name: model[name] for name in options if model.get(name)}]


def _effect_of_added(tokens: list[Json]) -> dict[int, list[Any]]:
    """A special token is never matched in text, so its other flags do nothing."""
    return {token["id"]: [token["content"], token["special"] or [token[flag] for flag in _FLAGS]] for token in tokens}
