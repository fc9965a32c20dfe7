"""Small real tokenizers, trained when a test needs them."""

import base64
import json
import math
from collections import Counter
from pydoc_data.topics import topics

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

TEXT = "\n".join(text for _, text in sorted(topics.items()))[:300_000]
AWKWARD = "Ünïcode 日本語 🙂, 1234567 don't\t\ttabs  and   spaces \n\n\n end  "
CHINESE = "".join("山川日月水火木金土人"[n * n % 97 % 10] + "。\n" * (n % 23 == 0) for n in range(4000))


def byte_level(size=400, special=("<|endoftext|>",)):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=list(special), initial_alphabet=alphabet)
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def sentencepiece_style():
    """Like Llama 2's tokenizer.json: it does not split into words, and it adds a prefix space."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>", "</s>"], initial_alphabet=list(set(CHINESE)))
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([]), decoders.Metaspace()
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


def _trained(model, trainer, pre_tokenizer, decoder):
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    tokenizer.train_from_iterator([*TEXT[:20_000].split("\n"), "".join(sorted(set(TEXT + AWKWARD + CHINESE)))], trainer)
    return tokenizer


def metaspace():
    """A BPE whose tokens span words, and which puts a space before the text only if it has none."""
    decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)])
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<unk>", "<s>", "</s>"])
    return _trained(models.BPE(), trainer, pre_tokenizers.Metaspace(prepend_scheme="first", split=False), decoder)


def spanning_words():
    """A byte-level BPE that does not split into words."""
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<s>", "</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _trained(models.BPE(), trainer, whole, decoders.ByteLevel())


def _counted_pieces():
    """The library's Unigram and WordPiece trainers are not deterministic, so those vocabularies come from counts."""
    words = ["▁" + word for word in TEXT[:20_000].split()]
    pieces = Counter(word[at : at + size] for word in words for size in (2, 3, 4) for at in range(len(word) - size + 1))
    return dict(pieces.most_common(250)) | dict.fromkeys(sorted(set(TEXT + AWKWARD + CHINESE + "▁") - {" "}), 1)


def _assembled(model, special, pre_tokenizer, decoder):
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    tokenizer.add_special_tokens(special)
    return tokenizer


def unigram():
    """The scores are eighths, whose sums are exact. Otherwise rounding would choose between `** *` and `* **`."""
    special = ["<unk>", "<s>", "</s>"]
    scores = [(piece, round(8 * math.log(count / 20_000)) / 8) for piece, count in _counted_pieces().items()]
    model = models.Unigram([*((token, 0.0) for token in special), *scores], unk_id=0)
    return _assembled(model, special, pre_tokenizers.Metaspace(), decoders.Metaspace())


def word_piece():
    special, pieces = ["[UNK]", "[CLS]", "[SEP]"], [piece.lstrip("▁") or piece for piece in _counted_pieces()]
    tokens = dict.fromkeys([*special, *pieces, *(f"##{piece}" for piece in pieces)])
    model = models.WordPiece({token: index for index, token in enumerate(tokens)})
    return _assembled(model, special, pre_tokenizers.BertPreTokenizer(), decoders.WordPiece(cleanup=False))


def write_folder(folder, files):
    """Writes files given by name. A value is text, a tokenizer, or anything that JSON can hold."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content.to_str() if isinstance(content, tokenizers.Tokenizer) else content
        (folder / name).write_text(text if isinstance(text, str) else json.dumps(text))
    return folder


def save(tokenizer, folder):
    """Writes one of our tokenizers as a checkpoint stores it."""
    return write_folder(folder, {name: content.decode() for name, content in tokenizer.files().items()})


def added_token(content, **flags):
    """An entry of added_tokens_decoder, as transformers 4 writes it."""
    return (
        {"content": content}
        | dict.fromkeys(("lstrip", "normalized", "rstrip", "single_word", "special"), False)
        | flags
    )


def write_rank_file(path, size=600):
    """The merges of a byte-level BPE, in tiktoken's format."""
    plain = [value for value in range(256) if chr(value) in pre_tokenizers.ByteLevel.alphabet()]
    byte_of = {chr(value): value for value in plain}
    byte_of |= {chr(256 + index): value for index, value in enumerate(sorted(set(range(256)) - set(plain)))}
    vocabulary = byte_level(size, special=()).get_vocab()
    lines = (
        f"{base64.b64encode(bytes(map(byte_of.get, token))).decode()} {rank}" for token, rank in vocabulary.items()
    )
    path.write_text("\n".join(lines))
    return path
