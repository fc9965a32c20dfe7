"""Qwen3-MoE with routers that start by sending no token to some of 12 experts."""

import torch

from torchtitan import register_model
from torchtitan.models.families.qwen3_moe import FLAVORS
from torchtitan.models.moe import Qwen3Moe

# By layer. In the first, whole ranks get nothing at degrees 2 and 4.
BUSY = {0: [0, 1, 2, 3, 4, 5], 2: [0, 2, 3, 5, 6, 7, 10, 11]}


class IdleExperts(Qwen3Moe):
    def block_init(self, layer, name):
        if name != "moe.router.weight":
            return super().block_init(layer, name)
        # The rows lie on two circles in one plane. Two of the outer beat all of the inner, whatever the token.
        is_busy = torch.isin(torch.arange(12), torch.tensor(BUSY[layer]))
        points = torch.zeros(12, 2)
        for members, radius in ((is_busy, 0.2), (~is_busy, 0.08)):
            angles = torch.arange(members.sum()) * 2 * torch.pi / members.sum()
            points[members] = radius * torch.stack([angles.cos(), angles.sin()], -1)
        return points @ torch.randn(2, self.shape.dim, generator=torch.Generator().manual_seed(layer))


register_model("idle_experts", IdleExperts, FLAVORS)
