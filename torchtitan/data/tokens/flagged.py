# TRANSITIONAL
from torchtitan.data.tokens.cache import FlaggedShard

__all__ = ["FlaggedShard"]
