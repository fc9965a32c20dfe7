"""The output projection and the loss, in chunks of tokens, so that whole logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtitan.batch import IGNORED_LABEL
from torchtitan.models.layers import Linear

# Takes logits [tokens, vocabulary], which it may overwrite, and labels [tokens].
# Returns the summed loss and the logits' gradient.
Softmax = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_BAND_ROWS = 16_384  # of a gradient; bounds the temporaries where two precisions meet
_CPU_BAND_COLUMNS = 512  # of the logits; so many stay in cache while they are summed, which is a fifth faster


class OutputHead(Linear):
    """Gives the logits, or with labels the loss summed over tokens."""

    def __init__(self, dim: int, vocab_size: int) -> None:
        super().__init__(dim, vocab_size)
        self.chunk_tokens = 256
        self.softmax: Softmax = softmax_loss

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            return super().forward(input)
        return chunked_loss(input, self.weight, labels, self.chunk_tokens, self.softmax)


def softmax_loss(
    logits: Tensor, labels: Tensor, over_vocabulary: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """A label outside these columns adds nothing to the loss.

    Where other ranks hold more columns, `over_vocabulary` turns these columns' log-sum-exp into that of all.
    """
    columns = labels.clamp(0, logits.shape[1] - 1)[:, None]
    is_here = columns == labels[:, None]
    labelled, largest = logits.gather(1, columns).float(), logits.amax(-1, keepdim=True).float()
    chances = torch.softmax(logits, -1, dtype=torch.float32, out=logits if logits.dtype == torch.float32 else None)
    # The largest chance cannot underflow, as the label's can, and this saves a second pass of exponentials.
    log_total = largest - chances.amax(-1, keepdim=True).log()
    if over_vocabulary is not None:
        own, log_total = log_total, over_vocabulary(log_total)
        chances.mul_((own - log_total).exp())
    loss = (log_total - labelled).where(is_here, 0).sum()
    return loss, chances.scatter_add_(1, columns, -is_here.float()).to(logits.dtype)


def chunked_loss(hidden: Tensor, weight: Tensor, labels: Tensor, chunk_tokens: int, softmax: Softmax) -> Tensor:
    """Makes both gradients while each chunk's logits are at hand, so backward has nothing to recompute."""
    training = torch.is_grad_enabled()
    with torch.no_grad():
        rows, labels = hidden.flatten(0, -2), labels.flatten()
        matrix = weight.to(rows.dtype)
        loss = rows.new_zeros((), dtype=torch.float32)
        buffer = rows.new_empty(min(chunk_tokens, len(rows)), len(matrix))  # fresh pages are slow on a CPU
        if training:
            rows_gradient = torch.empty_like(rows)
            weight_gradient = torch.zeros_like(weight, dtype=torch.float32)
        for start in range(0, len(rows), chunk_tokens):
            chunk = slice(start, start + chunk_tokens)
            logits = _project(rows[chunk], matrix, buffer[: len(rows) - start])
            chunk_loss, logits_gradient = softmax(logits, labels[chunk])
            loss += chunk_loss
            if training:
                # Masking the narrow factors is cheaper than masking the logits' gradient.
                counts = (labels[chunk] != IGNORED_LABEL)[:, None]
                rows_gradient[chunk] = (logits_gradient @ matrix) * counts
                _add_product(weight_gradient, logits_gradient.T, rows[chunk] * counts)
            del logits_gradient
    if not training:
        return loss
    # Two nodes, so that each half of a pipeline's split backward runs its own once.
    loss = loss + _KnownGradient.apply(hidden, rows_gradient.view_as(hidden))
    return loss + _KnownGradient.apply(weight, weight_gradient.to(weight.dtype))


def _project(rows: Tensor, matrix: Tensor, logits: Tensor) -> Tensor:
    band = _CPU_BAND_COLUMNS if rows.is_cpu else len(matrix)
    for weights, columns in zip(matrix.split(band), logits.split(band, dim=1), strict=True):
        torch.mm(rows, weights.T, out=columns)
    return logits


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        for band, left_band in zip(total.split(_BAND_ROWS), left.split(_BAND_ROWS), strict=True):
            band += left_band @ right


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
        if gradient.dtype == scale.dtype:
            return gradient.mul_(scale), None
        for band in gradient.split(_BAND_ROWS):
            band.copy_(band.float().mul_(scale))  # a GPU would round the scale first, and so bias every gradient
        return gradient, None
