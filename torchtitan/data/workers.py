# TRANSITIONAL
from torchtitan.data.batches import Workers

__all__ = ["Workers"]
