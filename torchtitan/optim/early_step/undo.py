"""The inverse of one Adam or AdamW update, in two halves: the weight needs no gradient, the moments do."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchtitan.optim.weight import Weight

_CHUNK = 1 << 22  # elements; bounds the temporaries, so that a repair does not raise the peak
_ROUNDING = 4 * torch.finfo(torch.float32).eps


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.view(-1).split(_CHUNK) for tensor in tensors), strict=True)


def moment_bound(beta1: float, beta2: float, steps: float = math.inf) -> float:
    """After this many steps, true moments have |m| ≤ this × √v, by the Cauchy-Schwarz inequality."""
    ratio = beta1**2 / beta2
    young = min(1, 1.5 * (1 - ratio**steps))  # after one step they lie on the exact bound, so leave room to round
    return (1 - beta1) * math.sqrt(young / ((1 - beta2) * (1 - ratio)))


@torch.no_grad()
def restore_values(weight: Weight, step: int) -> None:
    """Take update number `step` back out of the weight, using the moments that it left."""
    group = weight.group
    lr, (beta1, beta2) = group["lr"], group["betas"]
    for values, m, v in _chunks(weight.values, weight.exp_avg, weight.exp_avg_sq):
        denominator = v.sqrt().div_(math.sqrt(1 - beta2**step)).add_(group["eps"])
        values.addcdiv_(m, denominator, value=lr / (1 - beta1**step))
        if group["decoupled_weight_decay"]:
            values.div_(1 - lr * group["weight_decay"])


@torch.no_grad()
def restore_moments(weight: Weight, gradient: Tensor, step: int) -> None:
    """Take the gradient back out of the moments. The weight's values must be restored first."""
    group = weight.group
    beta1, beta2 = group["betas"]
    weight.step -= 1
    if step == 1:
        weight.exp_avg.zero_()
        weight.exp_avg_sq.zero_()
        return
    for values, g, m, v in _chunks(weight.values, gradient, weight.exp_avg, weight.exp_avg_sq):
        if not group["decoupled_weight_decay"]:
            g = g.add(values, alpha=group["weight_decay"])
        noise = v * _ROUNDING
        v.addcmul_(g, g, value=beta2 - 1)
        v.masked_fill_(v <= noise, 0).div_(beta2)  # a moment that was zero comes back as zero
        # A replayed gradient differs a little from the first, so v can vanish where m does not.
        bound = torch.sqrt(v, out=noise).mul_(moment_bound(beta1, beta2, step - 1))
        m.sub_(g, alpha=1 - beta1).div_(beta1).clamp_(-bound, bound)
