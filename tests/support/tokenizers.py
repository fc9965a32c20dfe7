"""Small real tokenizers, trained on the spot."""

import base64
from pydoc_data.topics import topics

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

TEXT = "\n".join(text for _, text in sorted(topics.items()))[:300_000]
AWKWARD = "Ünïcode 日本語 🙂, 1234567 don't\t\ttabs  and   spaces \n\n\n end  "


def byte_level(size=400, special=("<|endoftext|>",)):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=list(special), initial_alphabet=alphabet)
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def sentencepiece_style():
    """As Llama 2's tokenizer.json: no splitting into words, and a space put before the text."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>", "</s>"]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([]), decoders.Metaspace()
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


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
