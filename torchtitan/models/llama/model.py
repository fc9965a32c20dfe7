# TRANSITIONAL
from torchtitan.models.transformer import Block, Llama

__all__ = ["Block", "Llama"]
