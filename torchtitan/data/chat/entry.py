# TRANSITIONAL
from torchtitan.data.tokens.cache import FlaggedShard

read_index = FlaggedShard.example_index
