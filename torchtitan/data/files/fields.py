# TRANSITIONAL
from typing import Any

from torchtitan.data.files.rows import RowKind as Kind
from torchtitan.data.files.rows import columns_to_read
from torchtitan.data.files.rows import get_field as value_at
from torchtitan.data.files.rows import parse_row as content_of
from torchtitan.data.tokens.encoders import TokenIdsEncoder

__all__ = ["Kind", "columns_to_read", "content_of", "value_at"]


def as_token_ids(vocab_size: int, content: Any) -> Any:
    return TokenIdsEncoder(vocab_size).convert(content)
