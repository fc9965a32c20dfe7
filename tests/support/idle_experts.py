"""Qwen3-MoE with routers that start by sending no token to some of 12 experts."""

import torch

from torchtitan import register_model
from torchtitan.models.qwen3_moe.family import FLAVORS
from torchtitan.models.qwen3_moe.model import Qwen3Moe

# By layer. In the first, whole ranks get nothing at degrees 2 and 4.
BUSY = {0: [0, 1, 2, 3, 4, 5], 2: [0, 2, 3, 5, 6, 7, 10, 11]}


class IdleExperts(Qwen3Moe):
    def block_init(self, layer, name):
        if name != "moe.router.weight":
            return super().block_init(layer, name)
        # Of each pair of opposite rows one has a large logit, so two of them beat the small rows.
        busy, generator = BUSY[layer], torch.Generator().manual_seed(layer)
        weight = 0.002 * torch.randn(12, self.shape.dim, generator=generator)
        rows = 0.2 * torch.randn(len(busy) // 2, self.shape.dim, generator=generator)
        weight[busy] = torch.cat([rows, -rows])
        return weight


register_model("idle_experts", IdleExperts, FLAVORS)
