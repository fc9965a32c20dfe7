"""Qwen3-MoE's block: the shared sparse one, with a norm on each head of the queries and keys."""

from torchtitan.models.qwen3_moe.family import Qwen3MoeFormat, Qwen3MoeShape
from torchtitan.models.sparse.model import SparseLlama


class Qwen3Moe(SparseLlama):
    shape_type, hugging_face = Qwen3MoeShape, Qwen3MoeFormat
    qk_norm = True
