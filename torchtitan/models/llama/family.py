# TRANSITIONAL
from torchtitan.models.families.llama import FLAVORS, LlamaFormat

__all__ = ["FLAVORS", "LlamaFormat"]
