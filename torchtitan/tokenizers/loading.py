"""Loads the tokenizer that a path, a hub name or the name of a tiktoken encoding refers to."""

import json
from pathlib import Path

import tiktoken

from torchtitan.config.schema import ModelConfig
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import LoadMode, Tokenizer
from torchtitan.tokenizers.hugging_face import HuggingFaceTokenizer
from torchtitan.tokenizers.settings import GENERATION_FILE, MODEL_CONFIG_FILE, TOKENIZER_FILE, TOKENIZER_FILES
from torchtitan.tokenizers.tiktoken import RANK_FILE, byte_tokenizer, from_encoding_name, from_rank_file
from torchtitan.utils.files import refuse_lfs_pointer, user_path
from torchtitan.utils.hub import local_folder
from torchtitan.utils.log import logger

_UPSTREAM_TEST_TOKENIZERS = (Path("tests/assets/tokenizer"), Path("tests/assets/test_tiktoken.model"))
_FILE_NAMES = (TOKENIZER_FILE, RANK_FILE, f"original/{RANK_FILE}")  # in a folder, in order of preference


def configured_tokenizer(model: ModelConfig, load_mode: LoadMode = "folder") -> Tokenizer | None:
    """Loads model.tokenizer_path, or else the tokenizer in model.hf_assets_path, or else the byte tokenizer.

    Returns None if model.hf_assets_path holds no tokenizer. A run on token files does not need one.
    """
    location = Path(model.tokenizer_path or model.hf_assets_path or "")
    if location in _UPSTREAM_TEST_TOKENIZERS and not location.exists():
        logger.warning(f"{location} is a test tokenizer in upstream's repository. Using the byte tokenizer instead.")
        return byte_tokenizer()
    if model.tokenizer_path:
        tokenizer = find_tokenizer(model.tokenizer_path, "model.tokenizer_path", load_mode)
        if tokenizer is None:
            raise UserError(f"model.tokenizer_path: {model.tokenizer_path} holds no {' or '.join(_FILE_NAMES)}.")
        return tokenizer
    if model.hf_assets_path:
        return find_tokenizer(model.hf_assets_path, "model.hf_assets_path", load_mode)
    return byte_tokenizer()


def find_tokenizer(location: str, key: str, load_mode: LoadMode = "folder") -> Tokenizer | None:
    """Returns None for a folder without a tokenizer. `key` names the source of `location` in error messages."""
    path = user_path(location)
    if path.is_file():
        return _from_file(path, location, "file" if load_mode == "folder" else load_mode)
    if not path.exists() and location in tiktoken.list_encoding_names():
        return from_encoding_name(location)
    folder = local_folder(location, key, [*TOKENIZER_FILES, MODEL_CONFIG_FILE, GENERATION_FILE])
    for name in _FILE_NAMES:
        if (folder / name).is_file():
            return _from_file(folder / name, location, load_mode)
    return None


def is_missing(location: str) -> bool:
    """Whether a path or name is found neither locally nor on the hub."""
    path = user_path(location)
    if path.exists() or path in _UPSTREAM_TEST_TOKENIZERS or location in tiktoken.list_encoding_names():
        return False
    try:
        local_folder(location, "", [MODEL_CONFIG_FILE])
    except UserError:
        return True
    return False


def _from_file(path: Path, name: str, load_mode: LoadMode) -> Tokenizer:
    """Chooses the back end by the file's content, because both tiktoken and SentencePiece use tokenizer.model."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        head = file.read(256)
    # A SentencePiece protobuf starts with field 1 (tag 0x0a), a message whose own field 1 is the first piece.
    if head[:1] == head[2:3] == b"\n" and b"\x15" in head:
        raise UserError(
            f"{path} is a SentencePiece model, as Llama 1 and 2 use, not a tiktoken rank file. Use the "
            f"model's {TOKENIZER_FILE}; transformers' AutoTokenizer writes one with save_pretrained."
        )
    if head.decode(json.detect_encoding(head), errors="ignore").lstrip().startswith("{"):
        return HuggingFaceTokenizer(path, name, load_mode)
    return from_rank_file(path)
