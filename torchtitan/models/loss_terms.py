"""Terms that are minimized or logged beside the cross-entropy, such as z-loss or a router's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan.batch import PADDING
from torchtitan.errors import UserError


class BlockOutput(NamedTuple):
    """Returned and not noted on the side, so that recomputation and compiling need know nothing of it."""

    hidden: Tensor
    terms: dict[str, tuple[Tensor, float]]
    choices: Tensor | None = None  # [rows, positions, k] indices, which are counted for Decoder.end_step


def add_loss(output: Tensor | BlockOutput, name: str, per_token: Tensor, coefficient: float) -> BlockOutput:
    """What a block returns to add coefficient × a term to the loss. The model lists the name in `loss_term_names`.

    `per_token` is [rows, positions], for the positions of the block's output, so that each token counts once.
    """
    hidden, terms, choices = output if isinstance(output, BlockOutput) else BlockOutput(output, {})
    if per_token.shape != hidden.shape[:2]:
        raise UserError(f"add_loss: {name} must be {list(hidden.shape[:2])}, one a token, not {list(per_token.shape)}.")
    return BlockOutput(hidden, {**terms, name: (per_token.float(), coefficient)}, choices)


class LossTerms:
    """Sums the terms and choices over one rank's microbatches and blocks, and gives the blocks' terms gradients."""

    def __init__(self, names: Sequence[str] = (), choices: tuple[int, int] = (0, 0), tensor_rank: int = 0) -> None:
        """`choices` is the number of layers, and of the values that a choice can take."""
        self.names, self._choices, self._tensor_rank = list(names), choices, tensor_rank
        self._scale: Tensor | None = None  # None outside a training step

    @contextmanager
    def counting(self, scale: Tensor) -> Iterator[None]:
        """For one pass over a step's batch. `scale` is one over the whole job's tokens that are not padding."""
        self._scale = scale
        self.totals = scale.new_zeros(2 * len(self.names) + math.prod(self._choices), dtype=torch.float64)
        try:
            yield
        finally:
            self._scale = None

    def _split(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        """For each term its sum and the tokens in it; and the counts of choices."""
        terms, counts = totals.tensor_split([2 * len(self.names)])
        return terms.view(len(self.names), 2), counts.view(self._choices)

    def count(self, name: str, total: Tensor, tokens: Tensor | int) -> None:
        if self._scale is None:
            return
        if name not in self.names:
            raise UserError(f"A block adds the loss {name!r}, which the model's loss_term_names does not list.")
        row = self._split(self.totals)[0][self.names.index(name)]
        row[0].add_(total.detach())
        row[1].add_(tokens)

    def attach(self, output: Tensor | BlockOutput, layer: int, positions: Tensor, documents: Tensor | None) -> Tensor:
        """A block's hidden state, whose backward also starts that of the block's terms."""
        if isinstance(output, Tensor):
            return output
        hidden, terms, choices = output
        if self._scale is None:
            return hidden
        own = positions.view(-1, hidden.shape[1])[self._tensor_rank]  # between blocks, TP ranks divide the positions
        is_token = hidden.new_ones(hidden.shape[:2]).bool() if documents is None else documents[:, own] != PADDING
        for name, (per_token, coefficient) in terms.items():
            self.count(name, total := per_token.where(is_token, 0).sum(), is_token.sum())
            hidden = _AlsoMinimize.apply(hidden, total, self._scale * coefficient)
        if choices is not None:
            ones = is_token[..., None].expand_as(choices).double()
            self._split(self.totals)[1][layer].index_add_(0, choices.flatten(), ones.flatten())
        return hidden

    def results(self, summed_totals: Sequence[float]) -> tuple[dict[str, float], Tensor]:
        """From `totals` summed over ranks: each term's mean over its tokens and blocks, and the counts of choices."""
        terms, counts = self._split(torch.tensor(summed_totals, dtype=torch.float64))
        rows = zip(self.names, terms.tolist(), strict=True)
        return {name: total / tokens for name, (total, tokens) in rows if tokens}, counts


class _AlsoMinimize(torch.autograd.Function):
    """A pipeline's earlier stages have no loss to add a term to, so it rides on the hidden state."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, term: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return hidden.detach()  # not a view, which a pipeline could not detach in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.weight, None
