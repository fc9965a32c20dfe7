"""The output projection and the loss, in chunks of tokens, so that whole logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtitan.batch import IGNORED_LABEL
from torchtitan.distributed.device import has_float32_output_gemm
from torchtitan.errors import UserError
from torchtitan.models.layers import Linear
from torchtitan.models.loss_terms import LossTerms
from torchtitan.models.objective import Objective

_BAND_ROWS = 16_384  # of a gradient; bounds the temporaries where two precisions meet
_CPU_BAND_COLUMNS = 512  # of the logits; so many stay in cache while they are summed, which is a fifth faster
_USE_THE_SEAM = "To change the loss, use torchtitan.register_loss and training.loss, or training.z_loss."


@dataclass(frozen=True)
class VocabularyShard:
    """Where other ranks hold the other columns of the logits."""

    first_row: int
    gather: Callable[[Tensor], Tensor]  # every rank's tensor, stacked


class OutputHead(Linear):
    """Gives the logits, or with labels the cross-entropy summed over tokens, whose gradient is the objective's."""

    def __init__(self, dim: int, vocab_size: int) -> None:
        super().__init__(dim, vocab_size)
        self.chunk_tokens = 256
        self.objective, self.loss_terms = Objective(), LossTerms()
        self.vocabulary_shard: VocabularyShard | None = None
        self.most_trained: int | None = None  # no call has more labels that count, so the other rows can be skipped
        self._score_chunk = _score_chunk

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "softmax":
            raise UserError(f"The head has no softmax to replace. {_USE_THE_SEAM}")
        super().__setattr__(name, value)

    def compile_loss(self, compiler: Callable[[Any], Any]) -> None:
        self._score_chunk = compiler(self._score_chunk)

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        return super().forward(input) if labels is None else self.chunked_loss(input, self.weight, labels)

    def chunked_loss(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """Makes both gradients while each chunk's logits are at hand, so backward has nothing to recompute."""
        is_training, trains_weight = torch.is_grad_enabled(), torch.is_grad_enabled() and weight.requires_grad
        objective = self.objective if is_training else Objective()
        with torch.no_grad():
            rows, labels = hidden.flatten(0, -2), labels.flatten()
            kept = self._rows_to_score(labels)
            if kept is not None:
                are_all_kept = (labels != IGNORED_LABEL).sum() <= len(kept)
                rows, labels = rows[kept], labels[kept]
            matrix = weight.to(rows.dtype)
            sums = rows.new_zeros(2 + len(objective.term_names), dtype=torch.float32)
            buffer = rows.new_empty(min(self.chunk_tokens, len(rows)), len(matrix))  # fresh pages are slow on a CPU
            if is_training:
                rows_gradient = torch.empty_like(rows)
            if trains_weight:
                allocate = torch.empty_like if len(rows) else torch.zeros_like  # the first chunk overwrites it
                weight_gradient = allocate(weight, dtype=torch.float32)
            for start in range(0, len(rows), self.chunk_tokens):
                chunk = slice(start, start + self.chunk_tokens)
                logits = _project(rows[chunk], matrix, buffer[: len(rows) - start])
                chunk_sums, logits_gradient = self._score_chunk(logits, labels[chunk], objective, self.vocabulary_shard)
                sums += chunk_sums
                if is_training:
                    torch.mm(logits_gradient, matrix, out=rows_gradient[chunk])
                if trains_weight:
                    _add_matmul(weight_gradient, logits_gradient.T, rows[chunk], beta=1 if start else 0)
                del logits_gradient
            if kept is not None:
                sums = sums.where(are_all_kept, torch.nan)  # a model that brought labels of its own must not lose them
                if is_training:
                    rows_gradient = torch.zeros_like(hidden.flatten(0, -2)).index_copy_(0, kept, rows_gradient)
            loss, tokens, *terms = sums
            for name, total in zip(objective.term_names, terms, strict=True):
                self.loss_terms.count(name, total, tokens)
        # Two nodes, so that each half of a pipeline's split backward runs its own once.
        if is_training:
            loss = loss + _KnownGradient.apply(hidden, rows_gradient.view_as(hidden))
        if trains_weight:
            loss = loss + _KnownGradient.apply(weight, weight_gradient.to(weight.dtype))
        return loss

    def _rows_to_score(self, labels: Tensor) -> Tensor | None:
        """The rows whose labels count, and others up to a number that the host knows. None for all rows."""
        count = len(labels) if self.most_trained is None else self.most_trained
        if self._score_chunk is not _score_chunk:
            count += -count % max(1, self.chunk_tokens // 2)  # each size of chunk is compiled anew
        return (labels == IGNORED_LABEL).byte().argsort(stable=True)[:count] if count < len(labels) else None


def _score_chunk(
    logits: Tensor, labels: Tensor, objective: Objective, shard: VocabularyShard | None
) -> tuple[Tensor, Tensor]:
    """From logits [tokens, vocabulary], which it may overwrite: sums over tokens, and the logits' gradient.

    The sums are of the cross-entropy, of 1, and of each term. A token counts on the rank that has its label's column.
    """
    own_labels = labels if shard is None else labels - shard.first_row
    columns = own_labels.clamp(0, logits.shape[1] - 1)[:, None]
    is_here, is_valid = columns[:, 0] == own_labels, labels != IGNORED_LABEL
    label_logit = logits.gather(1, columns)[:, 0].float().where(is_here, 0)
    probabilities, own_log_sum_exp = _softmax(logits)
    log_sum_exp = own_log_sum_exp
    if shard is not None:
        ranks = shard.gather(torch.stack([own_log_sum_exp, label_logit]))
        log_sum_exp, label_logit = ranks[:, 0].logsumexp(0), ranks[:, 1].sum(0)

    # Autograd differentiates the objective for the two small vectors, and the chain rule does the rest.
    def per_token(log_sum_exp: Tensor, label_logit: Tensor) -> tuple[Tensor, list[Tensor]]:
        return objective(log_sum_exp, label_logit, labels.clamp(min=0))

    losses, pull_back, terms = torch.func.vjp(per_token, log_sum_exp, label_logit, has_aux=True)  # type: ignore[misc]
    by_log_sum_exp, by_label_logit = pull_back(torch.ones_like(losses))
    share = by_log_sum_exp if shard is None else by_log_sum_exp * (own_log_sum_exp - log_sum_exp).exp()
    gradient = probabilities.mul_(share.where(is_valid, 0)[:, None])
    at_label = by_label_logit.where(is_here, 0)[:, None]
    if torch.compiler.is_compiling():  # a scatter would make the compiler store the gradient in float32 first
        gradient += at_label.where(torch.arange(logits.shape[1], device=logits.device) == columns, 0)
    else:
        gradient.scatter_add_(1, columns, at_label)
    logged = torch.stack([log_sum_exp - label_logit, torch.ones_like(log_sum_exp), *terms])
    return logged.where(is_here, 0).sum(1), gradient.to(logits.dtype)


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities in float32, which may overwrite the logits, and each token's log-sum-exp."""
    if torch.compiler.is_compiling():  # the probabilities are then never stored
        log_sum_exp = logits.float().logsumexp(-1)
        return (logits - log_sum_exp[:, None]).exp(), log_sum_exp
    largest, in_place = logits.amax(-1).float(), logits if logits.dtype == torch.float32 else None
    probabilities = torch.softmax(logits, -1, dtype=torch.float32, out=in_place)
    # The largest probability cannot underflow, as the label's can, and this saves a second pass of exponentials.
    return probabilities, largest - probabilities.amax(-1).log()


def __getattr__(name: str) -> Any:
    if name == "softmax_loss":
        raise UserError(f"There is no softmax_loss to wrap. {_USE_THE_SEAM}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _project(rows: Tensor, matrix: Tensor, logits: Tensor) -> Tensor:
    band = _CPU_BAND_COLUMNS if rows.is_cpu else len(matrix)
    for weights, columns in zip(matrix.split(band), logits.split(band, dim=1), strict=True):
        torch.mm(rows, weights.T, out=columns)
    return logits


def _add_matmul(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    """total = beta × total + left @ right, for a float32 total. With a beta of 0, the total is not read."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    elif has_float32_output_gemm(total.device):
        torch.addmm(total, left, right, torch.float32, beta=beta, out=total)
    else:
        accumulate = Tensor.add_ if beta else Tensor.copy_
        for band, left_band in zip(total.split(_BAND_ROWS), left.split(_BAND_ROWS), strict=True):
            accumulate(band, left_band @ right)


class _KnownGradient(torch.autograd.Function):
    """A zero whose gradient with respect to a tensor has been worked out already."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return tensor.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        # Giving up our reference lets autograd adopt the tensor without a copy.
        gradient = ctx.gradient
        del ctx.gradient
        # A GPU would round a scale without dimensions to the gradient's type, and so bias every gradient.
        for band in gradient.split(_BAND_ROWS) if gradient.is_cpu else [gradient]:
            band.mul_(scale[None])
        return gradient, None
