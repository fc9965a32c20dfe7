# TRANSITIONAL
from torchtitan.data.tokens.loading import EncodingOptions as Tokenizing

__all__ = ["Tokenizing"]
