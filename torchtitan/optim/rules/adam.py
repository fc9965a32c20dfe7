"""Adam and AdamW, and the inverse of their update.

In float32 the update is PyTorch's kernel. With bfloat16 moments or weights it is `_update_chunk`, which computes in
float32 and rounds only to store. The functions that end in `_chunk` are compiled if compile.components has "optimizer".
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchtitan._compat.compiler import compile_with_dynamic_rows
from torchtitan.optim.rounding import MAX_BETA_FOR_NEAREST, as_matrix, bits_of_rows, rounding_error, store
from torchtitan.optim.rules.base import Group, State, UpdateRule
from torchtitan.optim.weight import MIN_CLIP_FACTOR, Gradients, Weight

# Undoing an update divides by both betas and by 1 − lr × weight_decay, and needs β1² < β2.
MIN_BETA = 0.1
MAX_BETA_RATIO = 0.995
MAX_DECAY_PER_STEP = 0.5

# The size of the float32 temporaries, in elements. A CPU's chunk stays in cache from one operation to the next.
CPU_CHUNK_SIZE = 1 << 17
LARGE_CHUNK_SIZE = 1 << 24
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Adam(UpdateRule):
    """Adds its weight decay to the gradient."""

    options = ("betas", "eps", "weight_decay", "implementation", "state_dtype", "compile.optimizer_backend")
    decoupled_weight_decay = False
    amplifies_residue = False  # undo_state clamps the first moment by the second

    def make_state(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        step = torch.zeros((), device=weight.device if group["implementation"] == "fused" else "cpu")
        return {"step": step, **{key: torch.zeros_like(weight, dtype=group["state_dtype"]) for key in _MOMENTS}}

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        before_update = {**state, "step": state["step"] - 1}  # PyTorch's kernel counts the step itself
        self._torch_adam([weight], [gradient], [before_update], group)

    def undo_weight(self, weight: Tensor, state: State, group: Group, step: int) -> None:
        beta1, beta2 = group["betas"]
        backend = group["compile.optimizer_backend"]
        step_size = group["lr"] / (1 - beta1**step)
        bias_correction2_sqrt = math.sqrt(1 - beta2**step)
        decay_factor = 1.0 - group["lr"] * group["weight_decay"] if self.decoupled_weight_decay else None
        undo = compile_with_dynamic_rows(_undo_weight_chunk, backend)
        for _, chunks in _chunks(weight, *_moments(state), is_compiled=backend is not None):
            undo(*chunks, step_size, bias_correction2_sqrt, float(group["eps"]), decay_factor)

    def undo_state(self, weight: Tensor, gradient: Tensor, state: State, group: Group, step: int) -> None:
        if step == 1:
            for moment in _moments(state):
                moment.zero_()
            return
        beta1, beta2 = group["betas"]
        backend = group["compile.optimizer_backend"]
        bound = moment_bound(beta1, beta2, step - 1)
        coupled_decay = None if self.decoupled_weight_decay else float(group["weight_decay"])
        undo = compile_with_dynamic_rows(_undo_moments_chunk, backend)
        for _, chunks in _chunks(weight, gradient, *_moments(state), is_compiled=backend is not None):
            undo(*chunks, beta1, beta2, beta1 - 1, beta2 - 1, bound, coupled_decay)

    def why_no_undo(self, group: Group) -> str | None:
        beta1, beta2 = group["betas"]
        # The batched kernels move the weight by the moments as they are stored, so bfloat16 state is no obstacle.
        if not self.has_batched_kernels and (reason := super().why_no_undo(group)):
            return reason
        if min(beta1, beta2) < MIN_BETA:
            return f"an update with a beta under {MIN_BETA} cannot be undone safely"
        if beta1**2 > MAX_BETA_RATIO * beta2:
            return f"an update with beta1² over {MAX_BETA_RATIO} × beta2 cannot be undone safely"
        return why_weight_decay_is_irreversible(group) if self.decoupled_weight_decay else None

    def apply(self, gradients: Gradients, clip_factor: float, found_inf: Tensor | None) -> None:
        """`update` for many weights in one kernel, which also clips the gradients and honours `found_inf`."""
        weights = list(gradients)
        group = weights[0].group
        if weights[0].values.dtype != torch.float32 or group["state_dtype"] != torch.float32:
            for weight, gradient in gradients.items():
                self._low_precision_adam(weight, gradient, clip_factor, found_inf)
            return
        grad_scale = None  # the fused kernel divides the gradients by it
        if clip_factor != 1.0 and group["implementation"] == "fused" and clip_factor >= MIN_CLIP_FACTOR:
            grad_scale = torch.full_like(weights[0].step, 1 / clip_factor)
        elif clip_factor != 1.0:
            for gradient in gradients.values():
                gradient.mul_(clip_factor)
        values = [weight.values for weight in weights]
        states = [weight.local_state for weight in weights]
        self._torch_adam(values, list(gradients.values()), states, group, grad_scale, found_inf)

    # The undo methods accept bfloat16 moments, so these two need not make float32 copies as the default ones do.

    def revert_weights(self, steps: Mapping[Weight, int]) -> None:
        for weight, step in steps.items():
            self.undo_weight(weight.values, weight.local_state, weight.group, step)

    def revert_state(self, weight: Weight, gradient: Tensor, step: int) -> None:
        self.undo_state(weight.values, gradient, weight.local_state, weight.group, step)

    def _torch_adam(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: Sequence[State],
        group: Group,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        adam(
            params=weights,
            grads=gradients,
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=group["implementation"] == "fused",
            foreach=group["implementation"] == "foreach",
            grad_scale=grad_scale,
            found_inf=found_inf,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            decoupled_weight_decay=self.decoupled_weight_decay,
            amsgrad=False,
            maximize=False,
        )

    def _low_precision_adam(
        self, weight: Weight, gradient: Tensor, clip_factor: float, found_inf: Tensor | None
    ) -> None:
        group = weight.group
        beta1, beta2 = group["betas"]
        backend = group["compile.optimizer_backend"]
        decoupled = self.decoupled_weight_decay
        if found_inf is None:
            found_inf = torch.zeros_like(weight.step)
        options = clip_factor, group["lr"], beta1, beta2, 1 - beta1, 1 - beta2, group["eps"], group["weight_decay"]
        begin_update = compile_with_dynamic_rows(_begin_update, backend)
        scalars = begin_update(weight.step, found_inf, *map(float, options), decoupled=decoupled)

        random_bits = [
            weight.random_bits("exp_avg") if beta1 > MAX_BETA_FOR_NEAREST else None,
            weight.random_bits("exp_avg_sq") if beta2 > MAX_BETA_FOR_NEAREST else None,
            weight.random_bits(),
        ]
        update = compile_with_dynamic_rows(_update_chunk, backend)
        shards = weight.values, gradient, *_moments(weight.local_state)
        for rows, chunks in _chunks(*shards, is_compiled=backend is not None, has_random_bits=any(random_bits)):
            update(*chunks, *(bits_of_rows(bits, rows) for bits in random_bits), scalars=scalars, decoupled=decoupled)


class AdamW(Adam):
    """Decays the weight directly."""

    decoupled_weight_decay = True
    mup_like = "AdamW"


def _begin_update(
    step: Tensor,
    found_inf: Tensor,
    clip_factor: float,
    lr: float,
    beta1: float,
    beta2: float,
    one_minus_beta1: float,
    one_minus_beta2: float,
    eps: float,
    weight_decay: float,
    *,
    decoupled: bool,
) -> Tensor:
    """Increments `step`, and returns the scalars of `_update_chunk`. If `found_inf` is 1, they make it a no-op."""
    applies = 1 - found_inf
    count = step.add_(applies).clamp(min=1).double()
    applied_decay = applies * weight_decay
    applied_lr = applies * lr
    bias_correction2_sqrt = (1 - beta2**count).sqrt()
    scalars = (
        applies * clip_factor,
        applied_decay,
        applies * one_minus_beta1,
        applies * one_minus_beta2,
        1 - applied_lr * applied_decay * decoupled,
        applied_lr * bias_correction2_sqrt / (1 - beta1**count),
        bias_correction2_sqrt * eps,
    )
    return torch.stack([scalar.float() for scalar in scalars])  # one tensor, so that this compiles to one kernel


def _update_chunk(
    weight: Tensor,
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
    """`m` and `v` are the two moments. All tensors but `scalars` are [rows, columns]."""
    clip_factor, weight_decay, one_minus_beta1, one_minus_beta2, decay_factor, step_size, eps = scalars.unbind()
    # A non-finite gradient comes with a clip factor of zero, and must become zero. Each form is faster in its mode.
    g = gradient.float()
    g = torch.where(clip_factor > 0, g, 0) if torch.compiler.is_compiling() else g.nan_to_num()
    g.mul_(clip_factor)
    if not decoupled:
        g.addcmul_(weight, weight_decay)
    store(m, m.float().lerp_(g, one_minus_beta1), m_bits)
    store(v, v.float().lerp_(g.mul_(g), one_minus_beta2), v_bits)
    # Move the weight by the moments as they are stored, after rounding, so that undo_weight can restore it from them.
    direction = m.to(torch.float32, copy=True).div_(v.to(torch.float32, copy=True).sqrt_().add_(eps))
    store(weight, weight.float().mul_(decay_factor).addcmul_(direction, step_size, value=-1), weight_bits)


def _undo_weight_chunk(
    weight: Tensor,
    m: Tensor,
    v: Tensor,
    step_size: float,
    bias_correction2_sqrt: float,
    eps: float,
    decay_factor: float | None,
) -> None:
    weight.addcdiv_(m.float(), v.float().sqrt().div_(bias_correction2_sqrt).add_(eps), value=step_size)
    if decay_factor is not None:
        weight.div_(decay_factor)


def _undo_moments_chunk(
    weight: Tensor,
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
    m = stored_m.float()
    v = stored_v.float()
    if coupled_decay is not None:
        g = g + weight * coupled_decay
    noise = v * rounding_error(stored_v.dtype)
    v.addcmul_(g, g, value=beta2_minus_one)
    store(stored_v, v.masked_fill_(v <= noise, 0).div_(beta2))  # a moment that was zero becomes exactly zero again
    # A replayed gradient differs slightly from the first, so v can vanish where m does not. Clamp m, or the next
    # update would divide it by almost zero.
    max_m = v.sqrt().mul_(bound)
    store(stored_m, m.add_(g, alpha=beta1_minus_one).div_(beta1).clamp_(-max_m, max_m))


def why_weight_decay_is_irreversible(group: Group) -> str | None:
    if group["lr"] * group["weight_decay"] > MAX_DECAY_PER_STEP:
        return f"an update with lr × weight_decay over {MAX_DECAY_PER_STEP} cannot be undone safely"
    return None


def moment_bound(beta1: float, beta2: float, steps: float = math.inf) -> float:
    """After `steps` updates, Adam's moments satisfy |m| ≤ bound × √v, by the Cauchy-Schwarz inequality."""
    ratio = beta1**2 / beta2
    # The bound is tighter in the first steps. After one step the moments lie exactly on it, so 1.5 allows for rounding.
    early_factor = min(1, 1.5 * (1 - ratio**steps))
    return (1 - beta1) * math.sqrt(early_factor / ((1 - beta2) * (1 - ratio)))


def _moments(state: State) -> list[Tensor]:
    return [state[key] for key in _MOMENTS]


def _chunks(*shards: Tensor, is_compiled: bool, has_random_bits: bool = False) -> Iterator[tuple[slice, list[Tensor]]]:
    """Yields the same rows of each shard, in chunks so small that float32 temporaries do not raise peak memory."""
    matrices = [as_matrix(shard) for shard in shards]
    n_rows, n_columns = matrices[0].shape
    if n_columns == 0:
        return
    if not is_compiled:
        chunk_size = CPU_CHUNK_SIZE if shards[0].is_cpu else LARGE_CHUNK_SIZE
    else:  # a fused kernel's only temporaries are the random bits
        chunk_size = LARGE_CHUNK_SIZE if has_random_bits else n_rows * n_columns
    rows_per_chunk = max(1, chunk_size // n_columns)
    for start in range(0, n_rows, rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        yield rows, [matrix[rows].detach() for matrix in matrices]
