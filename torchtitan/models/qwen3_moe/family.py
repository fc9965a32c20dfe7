# TRANSITIONAL
from torchtitan.models.families.qwen3_moe import FLAVORS

__all__ = ["FLAVORS"]
