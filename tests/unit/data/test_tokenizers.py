import base64
import hashlib
import json
import pickle

import pytest
import tiktoken
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiktoken import registry

from tests.support import tokenizers as made
from torchtitan.data.tokens.encoders import TextEncoder
from torchtitan.errors import UserError
from torchtitan.tokenizers import chunking
from torchtitan.tokenizers.loading import find_tokenizer
from torchtitan.tokenizers.tiktoken import byte_tokenizer


def load(path):
    return find_tokenizer(str(path), "model.tokenizer_path")


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    found = {"bytes": byte_tokenizer(), "ranks": load(made.write_rank_file(tmp_path_factory.mktemp("t") / "ranks"))}
    for name, make in JSON_KINDS.items():
        tokenizer = make()
        tokenizer.enable_truncation(8)  # as in some published files
        folder = tmp_path_factory.mktemp("t")
        tokenizer.save(str(folder / "tokenizer.json"))
        found[name] = load(folder)
    return found


JSON_KINDS = {
    "byte-level": made.byte_level,
    "spanning": made.spanning_words,
    "sentencepiece": made.sentencepiece_style,
    "metaspace": made.metaspace,
    "unigram": made.unigram,
    "wordpiece": made.word_piece,
}
KINDS = ["bytes", "ranks", *JSON_KINDS]


def encode_documents(documents, tokenizer):
    """The tokens that the token cache stores for one file of documents."""
    return [tokens for _, tokens in TextEncoder(tokenizer).encode([documents])]


def library_tokens(tokenizer, text):
    """The library's own tokens for the whole text."""
    return tokenizer.backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("kind", KINDS)
def test_the_text_of_a_special_token_is_encoded_as_ordinary_text(kinds, kind):
    text = "a <|begin_of_text|><|end_of_text|><|endoftext|> </s><s> <unk> [SEP] [CLS] b"
    for tokenizer in (kinds[kind], pickle.loads(pickle.dumps(kinds[kind]))):
        tokens = tokenizer.encode(text)
        assert not {tokenizer.bos_id, tokenizer.eos_id} & set(tokens)
        if kind == "wordpiece":  # it does not keep spaces
            assert tokenizer.decode(tokens).replace(" ", "") == text.replace(" ", "")
        else:
            assert tokenizer.decode(tokens) == text


def test_merges_cannot_form_a_special_token_and_bpe_dropout_is_off(tmp_path):
    vocabulary = {token: index for index, token in enumerate([*"</s>", "</", "s>", "</s>"])}
    model = tokenizers.models.BPE(vocabulary, [("<", "/"), ("s", ">"), ("</", "s>")], dropout=0.1)
    tokenizer = load(made.write_folder(tmp_path, {"tokenizer.json": tokenizers.Tokenizer(model)}))
    assert tokenizer.eos_id == 6 and tokenizer.encode("</s>" * 100) == [4, 5] * 100


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(block=st.integers(1, 3000), start=st.integers(0, 200_000))
def test_a_long_text_gives_the_same_tokens_in_chunks(kinds, monkeypatch, kind, block, start):
    monkeypatch.setattr(chunking, "CHUNK_CHARACTERS", 700)
    tokenizer, text = kinds[kind], made.TEXT[start : start + 4000]
    chunks = list(tokenizer.split_document(text[at : at + block] for at in range(0, len(text), block)))
    assert chunks == list(tokenizer.split_document([text])) and max(map(len, chunks)) <= 700
    assert tokenizer.encode(text) == tokenizer.encode_batch([text])[0].tolist()


@pytest.mark.parametrize("kind", JSON_KINDS)
@pytest.mark.parametrize("text", [made.CHINESE, made.TEXT[:6000].replace(" ", "\n"), made.AWKWARD * 80], ids=len)
def test_the_cache_gets_the_whole_texts_tokens_however_it_is_spaced(kinds, monkeypatch, kind, text):
    monkeypatch.setattr(chunking, "CHUNK_CHARACTERS", 700)
    (tokens,) = encode_documents([[text]], kinds[kind])
    assert tokens[1:-1].tolist() == library_tokens(kinds[kind], text)


def test_an_added_token_is_not_split_between_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_CHARACTERS", 700)
    raw = made.byte_level()
    raw.add_tokens(["New York"])
    text = "New York," * 500
    assert load(made.write_folder(tmp_path, {"tokenizer.json": raw})).encode(text) == raw.encode(text).ids


@pytest.mark.parametrize("kind", ["spanning", "metaspace", "unigram"])
@pytest.mark.parametrize("unit", ["e", "=", "日"])
def test_a_run_of_one_character_keeps_its_text(kinds, monkeypatch, kind, unit):
    monkeypatch.setattr(chunking, "CHUNK_CHARACTERS", 700)
    assert max(map(len, kinds[kind].split_document([unit * 2000]))) <= 700
    assert kinds[kind].decode(kinds[kind].encode(unit * 2000)) == unit * 2000


@pytest.mark.parametrize("kind", ["sentencepiece", "metaspace", "unigram", "wordpiece"])
def test_streamed_text_and_byte_counts_keep_the_spaces_between_words(kinds, kind):
    tokenizer, text = kinds[kind], "the unbelievable value of an expression"
    tokens = tokenizer.encode(text)
    assert tokenizer.token_bytes()[tokens].sum() == len(f" {text}")
    assert tokenizer.decode(tokens[:1]) + "".join(tokenizer.stream_text(tokens[:1], tokens[1:])) == text


@pytest.mark.parametrize("kind", JSON_KINDS)
def test_the_fingerprint_is_that_of_format_1_unless_tokens_differ(kinds, kind):
    tokenizer = kinds[kind]
    written = json.dumps(json.loads(tokenizer.path.read_text()), ensure_ascii=False, separators=(",", ":"))
    bos_eos = {
        f"{role}_token": tokenizer.backend.id_to_token(getattr(tokenizer, f"{role}_id")) for role in ("bos", "eos")
    }
    released = hashlib.sha256((written + json.dumps(bos_eos)).encode()).hexdigest()[:32]
    assert find_tokenizer(str(tokenizer.path), "", "format 1").fingerprint == released
    assert (tokenizer.fingerprint == released) == (kind in ("byte-level", "wordpiece"))


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("unit", ["e", " ", "\n", "日", "1"])
def test_a_text_without_word_boundaries_is_still_split(kinds, kind, unit):
    text = unit * 200_000
    assert max(map(len, kinds[kind].split_document([text]))) == chunking.CHUNK_CHARACTERS
    assert kinds[kind].decode(kinds[kind].encode(text)) == text


@pytest.mark.parametrize("kind", KINDS[:3])
def test_streamed_text_and_byte_counts_add_up(kinds, kind):
    tokenizer = kinds[kind]
    tokens = tokenizer.encode(made.AWKWARD)
    assert tokenizer.token_bytes()[[*tokens, tokenizer.eos_id]].sum() == len(made.AWKWARD.encode())
    assert "".join(tokenizer.stream_text([1], [*tokens, tokenizer.eos_id, *tokens])) == made.AWKWARD


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_tokenizer_is_the_same_tokenizer(kinds, kind, tmp_path):
    made.save(kinds[kind], tmp_path)
    assert load(tmp_path).fingerprint == kinds[kind].fingerprint
    assert len({tokenizer.fingerprint for tokenizer in kinds.values()}) == len(KINDS)


FRAGMENTS = st.sampled_from(["<|end_of_text|>", "<|begin_of_text|>", "<|end_of", "_text|>", " ", "\n", "the", "é1"])


@given(st.lists(st.lists(FRAGMENTS, max_size=4).map("".join), max_size=5))
def test_a_batch_encodes_as_its_texts_do_separately(kinds, chunks):
    together = [tokens.tolist() for tokens in kinds["ranks"].encode_batch(chunks)]
    assert together == [kinds["ranks"].encoding.encode_ordinary(chunk) for chunk in chunks]


def test_the_fast_path_for_bytes_matches_tiktoken(kinds):
    assert kinds["bytes"].encode(made.AWKWARD) == kinds["bytes"].encoding.encode_ordinary(made.AWKWARD)


def test_a_rank_file_gets_llama_3s_special_tokens(kinds):
    tokenizer = kinds["ranks"]
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (856, 600, 601)
    assert tokenizer.special_tokens["<|eot_id|>"] == 609


def test_one_token_can_be_both_bos_and_eos(kinds):
    tokenizer = kinds["byte-level"]
    (tokens,) = encode_documents([["a"], ["b"]], tokenizer)
    assert tokens.tolist() == [0, *tokenizer.encode("a"), 0, 0, *tokenizer.encode("b"), 0]


def test_a_named_encoding_comes_from_tiktokens_registry(kinds, monkeypatch):
    tiktoken.list_encoding_names()
    source = kinds["ranks"]
    found = {"pat_str": source.pattern, "mergeable_ranks": source.ranks, "special_tokens": {"<|endoftext|>": 605}}
    monkeypatch.setitem(registry.ENCODING_CONSTRUCTORS, "cl100k_base", lambda: found)  # the real one downloads
    tokenizer = load("cl100k_base")
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size) == (605, 605, 606)
    assert tokenizer.token_ids() == [*range(600), 605]
    assert tokenizer.encode(made.AWKWARD) == source.encode(made.AWKWARD)


def test_configured_bos_and_eos_take_precedence_over_common_names(tmp_path):
    made.byte_level(special=("<|endoftext|>", "<go>", "<stop>")).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": {"content": "<go>"}, "eos_token": "<stop>"})
    )
    assert (load(tmp_path).bos_id, load(tmp_path).eos_id) == (1, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\x0e\n\x05<unk>\x15\x00\x00\x00\x00\x18\x02\n\x0c\n\x03<s>", "is a SentencePiece model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "is a Git LFS pointer"),
        (base64.b64encode(b"a") + b" 0\n", "all 256 bytes"),
        (b"<html>Not found</html>", "line 1"),
        (b'{"a": 1}', "not a Hugging Face tokenizer.json"),
        (b"", "all 256 bytes"),
    ],
)
def test_the_error_for_a_wrong_file_names_its_kind(tmp_path, content, message):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path)
