# TRANSITIONAL
from torchtitan.models.moe import Qwen3Moe

__all__ = ["Qwen3Moe"]
