"""Qwen3's block."""

from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

from torchtitan.models.llama.model import Block, Llama
from torchtitan.models.llama.tensor_plan import block_plan
from torchtitan.models.qwen2.family import QwenShape
from torchtitan.models.qwen3.family import Qwen3Format


class Qwen3(Llama):
    shape_type, hugging_face = QwenShape, Qwen3Format

    def make_block(self) -> nn.Module:
        return Block(self.shape, qk_norm=True)

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        return block_plan(qk_norm=True)
