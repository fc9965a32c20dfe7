"""Models that a user might register, for experimental.custom_import."""

from dataclasses import dataclass

import torch
from torch import nn

from torchtitan import register_model
from torchtitan.models.init import Normal
from torchtitan.models.shape import Shape
from torchtitan.models.transformer import Block, Llama

TINY = {"debugmodel": {"dim": 32, "n_layers": 2, "n_heads": 2}}


class WiderStart(Llama):
    def block_init(self, layer, name):
        return 1.0 if "norm" in name else Normal(0.1)


class Biased(Llama):
    def make_block(self):
        return Block(self.shape, qkv_bias=True)


@dataclass(frozen=True)
class BufferedShape(Shape):
    offset_std: float = 0.1


class BufferedBlock(Block):
    def __init__(self, shape):
        super().__init__(shape)
        self.register_buffer("offset", torch.empty(shape.dim))
        self.register_buffer("calls", torch.empty((), dtype=torch.long))
        self.register_buffer("gain", torch.empty(shape.dim), persistent=False)

    def forward(self, x, rotations, attend):
        self.calls = self.calls + 1
        return super().forward(x * self.gain + self.offset, rotations, attend)


class Buffered(Llama):
    shape_type = BufferedShape

    def make_block(self):
        return BufferedBlock(self.shape)

    def block_init(self, layer, name):
        own = {"offset": Normal(self.shape.offset_std), "calls": 1001, "gain": torch.linspace(0.5, 1, self.shape.dim)}
        return own[name] if name in own else super().block_init(layer, name)


class WithLayerNorm(Llama):
    def __init__(self, shape):
        super().__init__(shape)
        self.norm = nn.LayerNorm(shape.dim)


register_model("wider_start", WiderStart, TINY)
register_model("biased", Biased, TINY)
register_model("buffered", Buffered, {"debugmodel": TINY["debugmodel"] | {"offset_std": 0.5}})
