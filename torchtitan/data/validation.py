# TRANSITIONAL
from torchtitan.data.batches import ValidationBatches

__all__ = ["ValidationBatches"]
