"""Any of our tokenizers as the files that AutoTokenizer reads."""

from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from torchtitan.tokenizers.base import Tokenizer
from torchtitan.tokenizers.hugging_face import HuggingFaceTokenizer
from torchtitan.tokenizers.settings import (
    ADDED_TOKENS_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    PLAIN_CLASS,
    TOKENIZER_FILE,
    TOKENIZER_FILES,
    TokenizerSettings,
    json_if_present,
    listed_ids,
    token_text,
)
from torchtitan.tokenizers.tiktoken import TiktokenTokenizer
from torchtitan.utils.hub import json_bytes, read_files

_DEFAULTS = {
    "tokenizer_class": PLAIN_CLASS,
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


def hugging_face_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """With the settings and chat templates of its folder. They read the same beside any model's config.json."""
    if isinstance(tokenizer, TiktokenTokenizer):
        settings = _DEFAULTS | {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        return {TOKENIZER_FILE: _from_ranks(tokenizer).to_str().encode(), CONFIG_FILE: json_bytes(settings)}
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    folder = tokenizer.path.parent
    files = read_files(folder, TOKENIZER_FILES) | {TOKENIZER_FILE: tokenizer.files()[TOKENIZER_FILE]}
    stated = json_if_present(folder / CONFIG_FILE)
    settings = tokenizer.markers() | (stated if has_own_settings(tokenizer) else _DEFAULTS)
    settings.pop("auto_map", None)  # its code was not what made the run's tokens
    if tokenizer.reading == "format 1":  # which did not add these tokens, so the model may have no rows for them
        files.pop(ADDED_TOKENS_FILE, None)
        settings.pop("added_tokens_decoder", None)
    if str(settings.get("tokenizer_class")).removesuffix("Fast") != tokenizer.tokenizer_class:
        settings["tokenizer_class"] = tokenizer.tokenizer_class
    return files | {CONFIG_FILE: json_bytes(settings)}


def has_own_settings(tokenizer: HuggingFaceTokenizer) -> bool:
    """Whether its folder says more than BOS and EOS, which is all that `save` writes."""
    folder = tokenizer.path.parent
    has_more_keys = json_if_present(folder / CONFIG_FILE).keys() - {"bos_token", "eos_token"}
    return bool(has_more_keys) or any(folder.glob("*chat_template*"))


def token_ids_by_role(tokenizer: Tokenizer) -> dict[str, Any]:
    """As config.json states them. The tokenizer's folder may name a pad token, and more tokens that end a text."""
    ids: dict[str, Any] = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        settings = TokenizerSettings(tokenizer.path.parent)
        stated = settings.model_config | json_if_present(settings.folder / GENERATION_FILE)
        ends = listed_ids(stated.get("eos_token_id"))
        if len(ends) > 1 and tokenizer.eos_id in ends:
            ids["eos_token_id"] = ends
        pad = token_text(settings.values.get("pad_token"))
        if pad and tokenizer.backend.token_to_id(pad) is not None:
            ids["pad_token_id"] = tokenizer.backend.token_to_id(pad)
    return ids


def _byte_alphabet() -> list[str]:
    """Byte-level BPE shows a printable byte as itself, and the others as the characters from 256 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return [chr(value if value in printable else next(stand_ins)) for value in range(256)]


def _from_ranks(source: TiktokenTokenizer) -> tokenizers.Tokenizer:
    alphabet, ranks = _byte_alphabet(), source.ranks
    spelled = {piece: "".join(alphabet[value] for value in piece) for piece in ranks}
    # tiktoken joins any two neighbours that make a token, lowest rank first: so every such split is a merge.
    merges = [
        (spelled[piece[:cut]], spelled[piece[cut:]])
        for piece in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    vocabulary = {spelled[piece]: rank for piece, rank in ranks.items()} | source.special
    result = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    # The two regex engines read a counted possessive, and the end of the text, differently.
    pattern = source.pattern.replace("{1,3}+", "{1,3}").replace("+$", r"+\z")
    result.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    result.decoder = decoders.ByteLevel()
    result.add_special_tokens(list(source.special))
    start = [(source.bos, source.bos_id)]
    result.post_processor = processors.TemplateProcessing(single=f"{source.bos} $A", special_tokens=start)
    return result
