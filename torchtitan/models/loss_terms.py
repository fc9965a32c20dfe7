"""Terms that are minimized or logged beside the cross-entropy, such as z-loss or a router's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan.errors import UserError


class BlockOutput(NamedTuple):
    """Returned and not noted on the side, so that recomputation and compiling need know nothing of it."""

    hidden: Tensor
    terms: dict[str, tuple[Tensor, float]]


def add_loss(output: Tensor | BlockOutput, name: str, per_token: Tensor, coefficient: float) -> BlockOutput:
    """What a block returns to add coefficient × a term to the loss. The model lists the name in `loss_term_names`.

    `per_token` is [rows, positions], for the positions of the block's output, so that each token counts once.
    """
    hidden, terms = output if isinstance(output, BlockOutput) else (output, {})
    if per_token.shape != hidden.shape[:2]:
        raise UserError(f"add_loss: {name} must be {list(hidden.shape[:2])}, one a token, not {list(per_token.shape)}.")
    return BlockOutput(hidden, {**terms, name: (per_token.float(), coefficient)})


class LossTerms:
    """Sums the terms over one rank's microbatches and blocks, and gives the blocks' their gradients."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = list(names)
        self._scale: Tensor | None = None  # None outside a training step

    @contextmanager
    def counting(self, scale: Tensor) -> Iterator[None]:
        """For one pass over a step's batch. `scale` is one over its count of valid tokens in the whole job."""
        self._scale = scale
        self.totals = scale.new_zeros(len(self.names), 2, dtype=torch.float64)  # the sum, and the tokens in it
        try:
            yield
        finally:
            self._scale = None

    def count(self, name: str, total: Tensor, tokens: Tensor | int) -> None:
        if self._scale is None:
            return
        if name not in self.names:
            raise UserError(f"A block adds the loss {name!r}, which the model's loss_term_names does not list.")
        row = self.totals[self.names.index(name)]
        row[0].add_(total.detach())
        row[1].add_(tokens)

    def attach(self, output: Tensor | BlockOutput) -> Tensor:
        """A block's hidden state, whose backward also starts that of the block's terms."""
        if isinstance(output, Tensor):
            return output
        hidden, terms = output
        if self._scale is not None:
            for name, (per_token, coefficient) in terms.items():
                self.count(name, total := per_token.sum(), per_token.numel())
                hidden = _AlsoMinimize.apply(hidden, total, self._scale * coefficient)
        return hidden

    def means(self, summed_totals: Sequence[float]) -> dict[str, float]:
        """From `totals`, flattened and summed over ranks: each term's mean over its tokens and blocks."""
        rows = zip(self.names, summed_totals[::2], summed_totals[1::2], strict=True)
        return {name: total / tokens for name, total, tokens in rows if tokens}


class _AlsoMinimize(torch.autograd.Function):
    """A pipeline's earlier stages have no loss to add a term to, so it rides on the hidden state."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, term: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return hidden.clone()  # a pipeline detaches a stage's output in place, which a view does not allow

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.weight, None
