# TRANSITIONAL
from torchtitan.data.sources import Row

__all__ = ["Row"]
