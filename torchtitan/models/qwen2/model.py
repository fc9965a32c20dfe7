"""Qwen2's block."""

from torch import nn

from torchtitan.models.llama.model import Block, Llama
from torchtitan.models.qwen2.family import Qwen2Format, QwenShape


class Qwen2(Llama):
    shape_type, hugging_face = QwenShape, Qwen2Format

    def make_block(self) -> nn.Module:
        return Block(self.shape, qkv_bias=True)
