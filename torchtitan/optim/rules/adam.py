"""Adam and AdamW on PyTorch's kernels, and the inverse of their update."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchtitan.optim.rules.base import Group, State, UpdateRule
from torchtitan.optim.weight import SMALLEST_FACTOR, Gradients

# Undoing an update divides by both betas and by 1 − lr × weight_decay, and needs β1² < β2.
MIN_BETA = 0.1
MAX_BETA_RATIO = 0.995
MAX_DECAY_PER_STEP = 0.5
_CHUNK = 1 << 22  # elements; bounds the temporaries, so that a repair does not raise the peak
_ROUNDING = 4 * torch.finfo(torch.float32).eps


class Adam(UpdateRule):
    """Adds its weight decay to the gradient."""

    options = ("betas", "eps", "weight_decay", "implementation")
    decays_the_weight = False

    def make_state(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        return {
            "step": torch.zeros((), device=weight.device if group["implementation"] == "fused" else "cpu"),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }

    def apply(self, gradients: Gradients, factor: float, found_inf: Tensor | None) -> None:
        first = next(iter(gradients))
        group, divisor = first.group, None
        is_fused = group["implementation"] == "fused"
        if factor != 1.0 and is_fused and factor >= SMALLEST_FACTOR:
            divisor = torch.full_like(first.step, 1 / factor)
        elif factor != 1.0:
            for gradient in gradients.values():
                gradient.mul_(factor)
        adam(
            [weight.values for weight in gradients],
            list(gradients.values()),
            [weight.local_state["exp_avg"] for weight in gradients],
            [weight.local_state["exp_avg_sq"] for weight in gradients],
            [],
            [weight.step for weight in gradients],
            fused=is_fused,
            foreach=group["implementation"] == "foreach",
            grad_scale=divisor,
            found_inf=found_inf,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            decoupled_weight_decay=self.decays_the_weight,
            amsgrad=False,
            maximize=False,
        )

    def why_no_undo(self, group: Group) -> str | None:
        beta1, beta2 = group["betas"]
        if min(beta1, beta2) < MIN_BETA:
            return f"an update with a beta under {MIN_BETA} cannot be undone safely"
        if beta1**2 > MAX_BETA_RATIO * beta2:
            return f"an update with beta1² over {MAX_BETA_RATIO} × beta2 cannot be undone safely"
        if self.decays_the_weight and group["lr"] * group["weight_decay"] > MAX_DECAY_PER_STEP:
            return f"an update with lr × weight_decay over {MAX_DECAY_PER_STEP} cannot be undone safely"
        return None

    def undo_weight(self, weight: Tensor, state: State, group: Group, step: int) -> None:
        lr, (beta1, beta2) = group["lr"], group["betas"]
        for values, m, v in _chunks(weight, state["exp_avg"], state["exp_avg_sq"]):
            denominator = v.sqrt().div_(math.sqrt(1 - beta2**step)).add_(group["eps"])
            values.addcdiv_(m, denominator, value=lr / (1 - beta1**step))
            if self.decays_the_weight:
                values.div_(1 - lr * group["weight_decay"])

    def undo_state(self, weight: Tensor, gradient: Tensor, state: State, group: Group, step: int) -> None:
        beta1, beta2 = group["betas"]
        if step == 1:
            state["exp_avg"].zero_()
            state["exp_avg_sq"].zero_()
            return
        for values, g, m, v in _chunks(weight, gradient, state["exp_avg"], state["exp_avg_sq"]):
            if not self.decays_the_weight:
                g = g.add(values, alpha=group["weight_decay"])
            noise = v * _ROUNDING
            v.addcmul_(g, g, value=beta2 - 1)
            v.masked_fill_(v <= noise, 0).div_(beta2)  # a moment that was zero comes back as zero
            # A replayed gradient differs a little from the first, so v can vanish where m does not.
            bound = torch.sqrt(v, out=noise).mul_(moment_bound(beta1, beta2, step - 1))
            m.sub_(g, alpha=1 - beta1).div_(beta1).clamp_(-bound, bound)


class AdamW(Adam):
    decays_the_weight = True


def moment_bound(beta1: float, beta2: float, steps: float = math.inf) -> float:
    """After this many steps, true moments have |m| ≤ this × √v, by the Cauchy-Schwarz inequality."""
    ratio = beta1**2 / beta2
    young = min(1, 1.5 * (1 - ratio**steps))  # after one step they lie on the exact bound, so leave room to round
    return (1 - beta1) * math.sqrt(young / ((1 - beta2) * (1 - ratio)))


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.view(-1).split(_CHUNK) for tensor in tensors), strict=True)
