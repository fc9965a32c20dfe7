# TRANSITIONAL
from torchtitan.tokenizers.base import Tokenizer


def hugging_face_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    return tokenizer.hugging_face_files()
