# TRANSITIONAL
from typing import Any

from torchtitan.data.tokens.encoders import TextEncoder


def encode_document(document: Any, tokenizer: Any) -> Any:
    return TextEncoder(tokenizer).encode_document(document)


def encode_documents(documents: Any, tokenizer: Any) -> Any:
    return (tokens for _, tokens in TextEncoder(tokenizer).encode([documents]))
