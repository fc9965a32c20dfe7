"""The output head, which fuses the vocabulary projection with the loss.

The head works on chunks of tokens, and computes each chunk's gradients during forward. The full logits, which are
[batch, seq, vocab_size], therefore never exist. To change the loss, call `register_loss` instead of editing the head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan.batch import IGNORED_LABEL
from torchtitan.distributed.device import has_float32_output_gemm
from torchtitan.errors import UserError
from torchtitan.models.layers import Linear
from torchtitan.models.loss_terms import LossTerms
from torchtitan.models.objective import Objective
from torchtitan.models.token_scores import TokenScores

LogitTransform = Callable[[Tensor], Tensor]  # elementwise, in float32

_MIXED_PRECISION_ROWS = 16_384  # mixed-precision operations take this many rows at a time, to bound their temporaries
_CPU_LOGIT_COLUMNS = 512  # this many columns of logits stay in the CPU's cache during the matmul, which is 20% faster
_HOW_TO_CHANGE_THE_LOSS = "To change the loss, use torchtitan.register_loss and training.loss, or training.z_loss."


@dataclass(frozen=True)
class VocabularyShard:
    """This rank's slice of the vocabulary, when tensor parallelism shards the loss."""

    first_row: int  # the first token id in the slice
    gather: Callable[[Tensor], Tensor]  # all-gathers a tensor along a new first dimension


class OutputHead(Linear):
    """Returns the logits, or with labels the loss summed over tokens.

    The value of that loss is always the cross-entropy, which is what gets logged. Its gradient is that of `objective`.
    """

    def __init__(self, dim: int, vocab_size: int) -> None:
        super().__init__(dim, vocab_size)
        self.chunk_tokens = 256
        self.objective = Objective()
        self.loss_terms = LossTerms()
        self.transform: LogitTransform | None = None  # the model sets its `transform_logits` here, if it has one
        self.vocabulary_shard: VocabularyShard | None = None
        # An upper bound on the labels in one call that are not ignored. With it, the head skips most ignored tokens.
        self.max_target_tokens: int | None = None
        self.scores: TokenScores | None = None  # while it is set, the head fills it instead of computing a loss
        self._chunk_loss = _chunk_loss

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "softmax":  # the first release had this attribute, and replacing it would now have no effect
            raise UserError(f"The head has no softmax to replace. {_HOW_TO_CHANGE_THE_LOSS}")
        super().__setattr__(name, value)

    def register_forward_hook(self, hook: Any, **options: Any) -> Any:
        return super().register_forward_hook(partial(_run_observing_hook, hook), **options)

    def compile_loss(self, compiler: Callable[[Any], Any]) -> None:
        self._chunk_loss = compiler(self._chunk_loss)

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is not None:
            return self.chunked_loss(input, self.weight, labels)
        logits = super().forward(input)
        return logits if self.transform is None else self.transform(logits.float())

    def chunked_loss(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """The summed loss, from hidden [batch, seq, dim], weight [vocab_size, dim] and labels [batch, seq].

        The gradients of `hidden` and `weight` are computed here, chunk by chunk, and backward only scales them.
        """
        if self.scores is not None:
            self._score(hidden, weight, labels, self.scores)
            return hidden.new_zeros((), dtype=torch.float32)
        is_training = torch.is_grad_enabled()
        trains_weight = is_training and weight.requires_grad
        objective = self.objective if is_training else Objective()
        with torch.no_grad():
            rows = hidden.flatten(0, -2)  # [tokens, dim]
            labels = labels.flatten()  # [tokens]
            selected = self._select_tokens(labels)
            if selected is not None:
                has_all_targets = (labels != IGNORED_LABEL).sum() <= len(selected)
                rows, labels = rows[selected], labels[selected]
            cast_weight = weight.to(rows.dtype)
            sums = rows.new_zeros(2 + len(objective.term_names), dtype=torch.float32)
            # All chunks reuse this buffer, because touching newly allocated pages is slow on a CPU.
            logits_buffer = rows.new_empty(min(self.chunk_tokens, len(rows)), len(cast_weight))
            if is_training:
                rows_gradient = torch.empty_like(rows)
            if trains_weight:
                allocate = torch.empty_like if len(rows) else torch.zeros_like  # the first chunk overwrites it
                weight_gradient = allocate(weight, dtype=torch.float32)

            for start in range(0, len(rows), self.chunk_tokens):
                chunk = slice(start, start + self.chunk_tokens)
                logits = _compute_logits(rows[chunk], cast_weight, out=logits_buffer[: len(rows) - start])
                chunk_sums, logits_gradient = self._chunk_loss(
                    logits, labels[chunk], objective, self.vocabulary_shard, self.transform
                )
                sums += chunk_sums
                if is_training:
                    torch.mm(logits_gradient, cast_weight, out=rows_gradient[chunk])
                if trains_weight:
                    _addmm_float32(weight_gradient, logits_gradient.T, rows[chunk], beta=1 if start else 0)
                del logits_gradient

            if selected is not None:
                # A model that passes labels of its own may exceed the bound. Report NaN instead of dropping them.
                sums = sums.where(has_all_targets, torch.nan)
                if is_training:
                    rows_gradient = torch.zeros_like(hidden.flatten(0, -2)).index_copy_(0, selected, rows_gradient)
            loss, n_tokens, *terms = sums
            for name, total in zip(objective.term_names, terms, strict=True):
                self.loss_terms.count(name, total, n_tokens)

        # A zero-bubble pipeline computes input and weight gradients in separate passes, so each has its own node.
        if is_training:
            loss = loss + _PrecomputedGradient.apply(hidden, rows_gradient.view_as(hidden))
        if trains_weight:
            loss = loss + _PrecomputedGradient.apply(weight, weight_gradient.to(weight.dtype))
        return loss

    def _score(self, hidden: Tensor, weight: Tensor, slots: Tensor, scores: TokenScores) -> None:
        """Computes the logits in float32, because choices would tie in bfloat16."""
        is_scored = slots != IGNORED_LABEL
        rows, slots, weight = hidden[is_scored].float(), slots[is_scored], weight.float()
        shard = self.vocabulary_shard
        logits_buffer = rows.new_empty(min(self.chunk_tokens, len(rows)), len(weight))
        for start in range(0, len(rows), self.chunk_tokens):
            chunk = slice(start, start + self.chunk_tokens)
            logits = _compute_logits(rows[chunk], weight, out=logits_buffer[: len(rows) - start])
            if self.transform is not None:
                logits = self.transform(logits)
            scores.add(logits, slots[chunk], shard.first_row if shard else 0, shard.gather if shard else None)

    def _select_tokens(self, labels: Tensor) -> Tensor | None:
        """Returns the indices of the tokens to compute logits for, or None for all of them.

        The target tokens come first. Ignored ones fill up to a count that the host knows, which avoids a host sync.
        """
        count = len(labels) if self.max_target_tokens is None else self.max_target_tokens
        if self._chunk_loss is not _chunk_loss:  # it is compiled, and each new chunk size would recompile it
            count += -count % max(1, self.chunk_tokens // 2)
        if count >= len(labels):
            return None
        return (labels == IGNORED_LABEL).byte().argsort(stable=True)[:count]


def _run_observing_hook(hook: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a forward hook of the head, and refuses one that changes the loss, which it would take for the logits."""
    output = arguments[-1]
    is_pytorchs = getattr(hook, "__module__", "").startswith("torch.")  # such as FSDP's
    if is_pytorchs or not isinstance(output, Tensor) or output.ndim:
        return hook(*arguments)
    node = output.grad_fn  # an in-place operation replaces it
    result = hook(*arguments)
    if (result is not None and result is not output) or output.grad_fn is not node:
        raise UserError(
            "A forward hook on the output head changes its output, which in training is the summed loss and not the "
            f"logits. To scale or cap the logits, override the model's transform_logits. {_HOW_TO_CHANGE_THE_LOSS}"
        )
    return result


def _chunk_loss(
    logits: Tensor,
    labels: Tensor,
    objective: Objective,
    shard: VocabularyShard | None,
    transform: LogitTransform | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns a chunk's sums over tokens, and the gradient of its logits [tokens, vocab_size], which it may overwrite.

    The sums are [cross-entropy, number of tokens, *objective's terms]. If the vocabulary is sharded, a token is counted
    on the rank that holds its label.
    """
    dtype, slope = logits.dtype, None
    if transform is not None:
        # The transform is elementwise, so this is its derivative. It comes first, as the softmax overwrites the logits.
        logits, transform_backward = torch.func.vjp(transform, logits.float())  # type: ignore[misc]
        (slope,) = transform_backward(logits.new_ones(()).expand_as(logits))
        del transform_backward
    local_labels = labels if shard is None else labels - shard.first_row
    label_columns = local_labels.clamp(0, logits.shape[1] - 1)[:, None]  # [tokens, 1]
    is_local = label_columns[:, 0] == local_labels
    is_target = labels != IGNORED_LABEL
    label_logit = logits.gather(1, label_columns)[:, 0].float().where(is_local, 0)  # [tokens]
    probabilities, local_log_sum_exp = _softmax(logits)
    log_sum_exp = local_log_sum_exp
    if shard is not None:
        gathered = shard.gather(torch.stack([local_log_sum_exp, label_logit]))  # [ranks, 2, tokens]
        log_sum_exp = gathered[:, 0].logsumexp(0)
        label_logit = gathered[:, 1].sum(0)

    # Autograd differentiates the objective with respect to these two vectors.
    def per_token(log_sum_exp: Tensor, label_logit: Tensor) -> tuple[Tensor, list[Tensor]]:
        return objective(log_sum_exp, label_logit, labels.clamp(min=0))

    losses, backward, terms = torch.func.vjp(per_token, log_sum_exp, label_logit, has_aux=True)  # type: ignore[misc]
    log_sum_exp_gradient, label_logit_gradient = backward(torch.ones_like(losses))

    # By the chain rule, the logits' gradient is log_sum_exp_gradient × softmax + label_logit_gradient × one_hot(label).
    scale = log_sum_exp_gradient
    if shard is not None:  # `probabilities` is a softmax over this rank's slice only
        scale = scale * (local_log_sum_exp - log_sum_exp).exp()
    gradient = probabilities.mul_(scale.where(is_target, 0)[:, None])
    at_label = label_logit_gradient.where(is_local, 0)[:, None]
    if torch.compiler.is_compiling():  # a scatter would make the compiler store the gradient in float32 first
        gradient += at_label.where(torch.arange(logits.shape[1], device=logits.device) == label_columns, 0)
    else:
        gradient.scatter_add_(1, label_columns, at_label)
    if slope is not None:
        gradient.mul_(slope)

    logged = torch.stack([log_sum_exp - label_logit, torch.ones_like(log_sum_exp), *terms])  # [2 + terms, tokens]
    return logged.where(is_local, 0).sum(1), gradient.to(dtype)


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the probabilities in float32, which may overwrite the logits, and each token's log-sum-exp."""
    if torch.compiler.is_compiling():  # in this form, the compiler never stores the probabilities
        log_sum_exp = logits.float().logsumexp(-1)
        return (logits - log_sum_exp[:, None]).exp(), log_sum_exp
    max_logit = logits.amax(-1).float()
    out = logits if logits.dtype == torch.float32 else None
    probabilities = torch.softmax(logits, -1, dtype=torch.float32, out=out)
    # log-sum-exp = logit - log(probability) for any column, which saves a second pass of exponentials. The largest
    # probability is used, because the label's could underflow.
    return probabilities, max_logit - probabilities.amax(-1).log()


def _compute_logits(rows: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    width = _CPU_LOGIT_COLUMNS if rows.is_cpu else len(weight)
    for weight_slice, out_slice in zip(weight.split(width), out.split(width, dim=1), strict=True):
        torch.mm(rows, weight_slice.T, out=out_slice)
    return out


def _addmm_float32(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    """total = beta × total + left @ right, where total is float32. If beta is 0, total may be uninitialized."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    elif has_float32_output_gemm(total.device):
        torch.addmm(total, left, right, torch.float32, beta=beta, out=total)
    else:
        accumulate = Tensor.add_ if beta else Tensor.copy_
        slices = zip(total.split(_MIXED_PRECISION_ROWS), left.split(_MIXED_PRECISION_ROWS), strict=True)
        for total_slice, left_slice in slices:
            accumulate(total_slice, left_slice @ right)


class _PrecomputedGradient(torch.autograd.Function):
    """Returns a scalar zero, whose gradient with respect to `tensor` is the given one."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return tensor.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        # Once no other reference exists, autograd uses the tensor as `.grad` without copying it.
        gradient = ctx.gradient
        del ctx.gradient
        # A GPU would round a zero-dimensional scale to the gradient's dtype, and so bias every gradient.
        for gradient_slice in gradient.split(_MIXED_PRECISION_ROWS) if gradient.is_cpu else [gradient]:
            gradient_slice.mul_(scale[None])
        return gradient, None


def __getattr__(name: str) -> Any:
    if name == "softmax_loss":  # the first release had this function
        raise UserError(f"There is no softmax_loss to wrap. {_HOW_TO_CHANGE_THE_LOSS}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
