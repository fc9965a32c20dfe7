"""Adam and AdamW on PyTorch's kernels, and the inverse of their update."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchtitan.optim.rounding import SLOWEST_DECAY, as_rows, drawn, store
from torchtitan.optim.rules.base import Group, UpdateRule
from torchtitan.optim.weight import SMALLEST_FACTOR, Gradients, Weight

# Undoing an update divides by both betas and by 1 − lr × weight_decay, and needs β1² < β2.
MIN_BETA = 0.1
MAX_BETA_RATIO = 0.995
MAX_DECAY_PER_STEP = 0.5
# Elements of the float32 temporaries. On a CPU, the smaller chunk stays in cache from one operation to the next.
_CACHED_CHUNK, _LARGE_CHUNK = 1 << 17, 1 << 24
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Adam(UpdateRule):
    """Adds its weight decay to the gradient."""

    options = ("betas", "eps", "weight_decay", "implementation", "state_dtype", "compile.optimizer_backend")
    decays_the_weight = False

    def make_state(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        step = torch.zeros((), device=weight.device if group["implementation"] == "fused" else "cpu")
        return {"step": step, **{key: torch.zeros_like(weight, dtype=group["state_dtype"]) for key in _MOMENTS}}

    def apply(self, gradients: Gradients, factor: float, found_inf: Tensor | None) -> None:
        first = next(iter(gradients))
        if not first.values.dtype == first.group["state_dtype"] == torch.float32:
            for weight, gradient in gradients.items():
                self._apply_in_chunks(weight, gradient, factor, found_inf)
            return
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

    def _apply_in_chunks(self, weight: Weight, gradient: Tensor, factor: float, found_inf: Tensor | None) -> None:
        """For bfloat16 moments or weights: computes in float32, and rounds only to store."""
        group, (beta1, beta2) = weight.group, weight.group["betas"]
        # All scalars are tensors, which `taken` turns into those of an update that changes nothing.
        taken = torch.ones_like(weight.step) if found_inf is None else 1 - found_inf
        count = weight.step.add_(taken).clamp(min=1).double()
        decay, rate = taken * group["weight_decay"], taken * group["lr"]
        for_moments = (
            taken * factor,
            None if self.decays_the_weight else decay,
            taken * (1 - beta1),
            taken * (1 - beta2),
        )
        root = (1 - beta2**count).sqrt()
        shrink = 1 - rate * decay * self.decays_the_weight
        for_weight = shrink, (rate * root / (1 - beta1**count)).float(), (root * group["eps"]).float()

        slow = [key for key, beta in zip(_MOMENTS, (beta1, beta2), strict=True) if beta > SLOWEST_DECAY]
        bits = [*(weight.random_bits(key) if key in slow else None for key in _MOMENTS), weight.random_bits()]
        move_moments, move_weight = _kernels(backend := group["compile.optimizer_backend"])
        shards = weight.values, gradient, *_moments(weight)
        for rows, (values, g, m, v) in _chunks(*shards, is_compiled=backend is not None):
            first_bits, second_bits, weight_bits = (drawn(each, rows) for each in bits)
            move_moments(values, g, m, v, *for_moments, first_bits, second_bits)
            move_weight(values, m, v, *for_weight, weight_bits)

    def why_no_undo(self, group: Group) -> str | None:
        beta1, beta2 = group["betas"]
        if min(beta1, beta2) < MIN_BETA:
            return f"an update with a beta under {MIN_BETA} cannot be undone safely"
        if beta1**2 > MAX_BETA_RATIO * beta2:
            return f"an update with beta1² over {MAX_BETA_RATIO} × beta2 cannot be undone safely"
        return why_decay_is_final(group) if self.decays_the_weight else None

    def revert_weights(self, steps: Mapping[Weight, int]) -> None:
        for weight, step in steps.items():
            group, lr, (beta1, beta2) = weight.group, weight.group["lr"], weight.group["betas"]
            for _, (values, m, v) in _chunks(weight.values, *_moments(weight)):
                denominator = v.float().sqrt().div_(math.sqrt(1 - beta2**step)).add_(group["eps"])
                values.addcdiv_(m.float(), denominator, value=lr / (1 - beta1**step))
                if self.decays_the_weight:
                    values.div_(1 - lr * group["weight_decay"])

    def revert_state(self, weight: Weight, gradient: Tensor, step: int) -> None:
        group, (beta1, beta2) = weight.group, weight.group["betas"]
        if step == 1:
            for moment in _moments(weight):
                moment.zero_()
            return
        rounding = max(4 * torch.finfo(torch.float32).eps, torch.finfo(group["state_dtype"]).eps)
        for _, (values, g, stored_m, stored_v) in _chunks(weight.values, gradient, *_moments(weight)):
            m, v = stored_m.float(), stored_v.float()
            if not self.decays_the_weight:
                g = g.add(values, alpha=group["weight_decay"])
            noise = v * rounding
            v.addcmul_(g, g, value=beta2 - 1)
            store(stored_v, v.masked_fill_(v <= noise, 0).div_(beta2))  # a moment that was zero is zero again
            # A replayed gradient differs a little from the first, so v can vanish where m does not.
            bound = torch.sqrt(v, out=noise).mul_(moment_bound(beta1, beta2, step - 1))
            store(stored_m, m.sub_(g, alpha=1 - beta1).div_(beta1).clamp_(-bound, bound))


class AdamW(Adam):
    decays_the_weight = True


def _move_moments(
    values: Tensor,
    gradient: Tensor,
    m: Tensor,
    v: Tensor,
    factor: Tensor,
    decay: Tensor | None,
    first_rate: Tensor,
    second_rate: Tensor,
    first_bits: Tensor | None,
    second_bits: Tensor | None,
) -> None:
    # A gradient that is not finite comes with a factor of zero. Each form is the faster one in its mode.
    g = gradient.float()
    g = (torch.where(factor > 0, g, 0) if torch.compiler.is_compiling() else g.nan_to_num()).mul_(factor)
    if decay is not None:
        g.addcmul_(values, decay)
    store(m, m.float().lerp_(g, first_rate), first_bits)
    store(v, v.float().lerp_(g.mul_(g), second_rate), second_bits)


def _move_weight(
    values: Tensor, m: Tensor, v: Tensor, shrink: Tensor, rate: Tensor, eps: Tensor, bits: Tensor | None
) -> None:
    """By the moments as they are stored, so that they can restore it. One kernel for both would skip that rounding."""
    direction = m.to(torch.float32, copy=True).div_(v.to(torch.float32, copy=True).sqrt_().add_(eps))
    store(values, values.float().mul_(shrink).addcmul_(direction, rate, value=-1), bits)


@cache
def _kernels(backend: str | None) -> tuple[Callable[..., None], ...]:
    """Uncompiled, each operation is a pass over the chunk, which takes four times as long as the fused kernel."""
    kernels: tuple[Callable[..., None], ...] = (_move_moments, _move_weight)
    return tuple(torch.compile(kernel, backend=backend, dynamic=True) for kernel in kernels) if backend else kernels


def why_decay_is_final(group: Group) -> str | None:
    if group["lr"] * group["weight_decay"] > MAX_DECAY_PER_STEP:
        return f"an update with lr × weight_decay over {MAX_DECAY_PER_STEP} cannot be undone safely"
    return None


def moment_bound(beta1: float, beta2: float, steps: float = math.inf) -> float:
    """After this many steps, true moments have |m| ≤ this × √v, by the Cauchy-Schwarz inequality."""
    ratio = beta1**2 / beta2
    young = min(1, 1.5 * (1 - ratio**steps))  # after one step they lie on the exact bound, so leave room to round
    return (1 - beta1) * math.sqrt(young / ((1 - beta2) * (1 - ratio)))


def _moments(weight: Weight) -> list[Tensor]:
    return [weight.local_state[key] for key in _MOMENTS]


def _chunks(*shards: Tensor, is_compiled: bool = False) -> Iterator[tuple[slice, list[Tensor]]]:
    """The same rows of each, flattened, and few enough that temporaries do not raise the peak."""
    matrices = [as_rows(shard) for shard in shards]
    height, width = matrices[0].shape
    at_once = max(1, (_CACHED_CHUNK if shards[0].is_cpu and not is_compiled else _LARGE_CHUNK) // max(1, width))
    for rows in (slice(start, start + at_once) for start in range(0, height * bool(width), at_once)):
        yield rows, [matrix[rows].view(-1).detach() for matrix in matrices]
