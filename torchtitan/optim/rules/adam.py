"""Adam and AdamW on PyTorch's kernels, and the inverse of their update."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchtitan._compat.compiler import compile_for_any_rows
from torchtitan.optim.rounding import SLOWEST_DECAY, as_rows, drawn, rounding_error, store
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
    amplifies_residue = False  # its inverse clamps the first moment by the second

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
        backend = group["compile.optimizer_backend"]
        found_inf = torch.zeros_like(weight.step) if found_inf is None else found_inf
        options = factor, group["lr"], beta1, beta2, 1 - beta1, 1 - beta2, group["eps"], group["weight_decay"]
        begin_update = compile_for_any_rows(_begin_update, backend)
        scalars = begin_update(weight.step, found_inf, *map(float, options), decoupled=self.decays_the_weight)

        slow = [key for key, beta in zip(_MOMENTS, (beta1, beta2), strict=True) if beta > SLOWEST_DECAY]
        bits = [*(weight.random_bits(key) if key in slow else None for key in _MOMENTS), weight.random_bits()]
        update = compile_for_any_rows(_update, backend)
        shards = weight.values, gradient, *_moments(weight)
        for rows, chunks in _chunks(*shards, is_compiled=backend is not None, has_random_bits=any(bits)):
            update(*chunks, *(drawn(each, rows) for each in bits), scalars=scalars, decoupled=self.decays_the_weight)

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
            backend = group["compile.optimizer_backend"]
            shrink = 1.0 - lr * group["weight_decay"] if self.decays_the_weight else None
            scalars = lr / (1 - beta1**step), math.sqrt(1 - beta2**step), float(group["eps"]), shrink
            for _, chunks in _chunks(weight.values, *_moments(weight), is_compiled=backend is not None):
                compile_for_any_rows(_undo_weight, backend)(*chunks, *scalars)

    def revert_state(self, weight: Weight, gradient: Tensor, step: int) -> None:
        group, (beta1, beta2) = weight.group, weight.group["betas"]
        if step == 1:
            for moment in _moments(weight):
                moment.zero_()
            return
        backend = group["compile.optimizer_backend"]
        decay = None if self.decays_the_weight else float(group["weight_decay"])
        scalars = beta1, beta2, beta1 - 1, beta2 - 1, moment_bound(beta1, beta2, step - 1), decay
        for _, chunks in _chunks(weight.values, gradient, *_moments(weight), is_compiled=backend is not None):
            compile_for_any_rows(_undo_moments, backend)(*chunks, *scalars)


class AdamW(Adam):
    decays_the_weight = True


def _begin_update(
    step: Tensor,
    found_inf: Tensor,
    factor: float,
    lr: float,
    beta1: float,
    beta2: float,
    first_rate: float,
    second_rate: float,
    eps: float,
    weight_decay: float,
    *,
    decoupled: bool,
) -> Tensor:
    """Counts the update in `step`, and returns the scalars of `_update`, on the device.

    Where `found_inf` declines the update, they make it change nothing.
    """
    taken = 1 - found_inf
    count = step.add_(taken).clamp(min=1).double()
    decay, rate = taken * weight_decay, taken * lr
    root = (1 - beta2**count).sqrt()
    for_moments = taken * factor, decay, taken * first_rate, taken * second_rate
    for_weight = 1 - rate * decay * decoupled, rate * root / (1 - beta1**count), root * eps
    return torch.stack([scalar.float() for scalar in (*for_moments, *for_weight)])  # compiled, one kernel


def _update(
    values: Tensor,
    gradient: Tensor,
    m: Tensor,
    v: Tensor,
    m_bits: Tensor | None,
    v_bits: Tensor | None,
    weight_bits: Tensor | None,
    *,
    scalars: Tensor,
    decoupled: bool,
) -> None:
    factor, decay, first_rate, second_rate, shrink, step_size, eps = scalars.unbind()
    # A gradient that is not finite comes with a factor of zero. Each form is the faster one in its mode.
    g = gradient.float()
    g = (torch.where(factor > 0, g, 0) if torch.compiler.is_compiling() else g.nan_to_num()).mul_(factor)
    if not decoupled:
        g.addcmul_(values, decay)
    store(m, m.float().lerp_(g, first_rate), m_bits)
    store(v, v.float().lerp_(g.mul_(g), second_rate), v_bits)
    # The weight moves by the moments as they are stored, so that they can restore it.
    direction = m.to(torch.float32, copy=True).div_(v.to(torch.float32, copy=True).sqrt_().add_(eps))
    store(values, values.float().mul_(shrink).addcmul_(direction, step_size, value=-1), weight_bits)


def _undo_weight(
    values: Tensor, m: Tensor, v: Tensor, step_size: float, root: float, eps: float, shrink: float | None
) -> None:
    values.addcdiv_(m.float(), v.float().sqrt().div_(root).add_(eps), value=step_size)
    if shrink is not None:
        values.div_(shrink)


def _undo_moments(
    values: Tensor,
    g: Tensor,
    stored_m: Tensor,
    stored_v: Tensor,
    beta1: float,
    beta2: float,
    beta1_minus_one: float,
    beta2_minus_one: float,
    bound: float,
    coupled_decay: float | None,
) -> None:
    m, v = stored_m.float(), stored_v.float()
    if coupled_decay is not None:
        g = g + values * coupled_decay
    noise = v * rounding_error(stored_v.dtype)
    v.addcmul_(g, g, value=beta2_minus_one)
    store(stored_v, v.masked_fill_(v <= noise, 0).div_(beta2))  # a moment that was zero is zero again
    # A replayed gradient differs a little from the first, so v can vanish where m does not.
    largest_m = v.sqrt().mul_(bound)
    store(stored_m, m.add_(g, alpha=beta1_minus_one).div_(beta1).clamp_(-largest_m, largest_m))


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


def _chunks(*shards: Tensor, is_compiled: bool, has_random_bits: bool = False) -> Iterator[tuple[slice, list[Tensor]]]:
    """The same rows of each, few enough that temporaries do not raise the peak."""
    matrices = [as_rows(shard) for shard in shards]
    height, width = matrices[0].shape
    if not is_compiled:
        elements = _CACHED_CHUNK if shards[0].is_cpu else _LARGE_CHUNK
    else:  # a fused kernel's only temporaries are the random bits
        elements = _LARGE_CHUNK if has_random_bits else height * width
    at_once = max(1, elements // max(1, width))
    for rows in (slice(start, start + at_once) for start in range(0, height * bool(width), at_once)):
        yield rows, [matrix[rows].detach() for matrix in matrices]
