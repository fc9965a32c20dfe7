"""Any of our tokenizers as the files that AutoTokenizer reads."""

import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.data.tokenizers.hugging_face import CONFIG_FILE, TOKENIZER_FILE
from torchtitan.data.tokenizers.ranks import RankTokenizer


def hugging_face_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    if isinstance(tokenizer, RankTokenizer):
        definition = _from_ranks(tokenizer).to_str().encode()
        markers = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    else:
        files = tokenizer.files()
        definition, markers = files[TOKENIZER_FILE], json.loads(files[CONFIG_FILE])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **markers,
    }
    return {TOKENIZER_FILE: definition, CONFIG_FILE: json.dumps(config, indent=2).encode()}


def _byte_alphabet() -> list[str]:
    """Byte-level BPE shows a printable byte as itself, and the others as the characters from 256 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return [chr(value if value in printable else next(stand_ins)) for value in range(256)]


def _from_ranks(source: RankTokenizer) -> tokenizers.Tokenizer:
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
