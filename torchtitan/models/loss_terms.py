"""Auxiliary losses, such as a router's: how blocks return them, and how they get gradients and reach the metrics."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan.batch import PADDING
from torchtitan.errors import UserError
from torchtitan.models.carried import Carrying


class BlockOutput(NamedTuple):
    """What a block with auxiliary losses returns instead of a plain tensor.

    They are return values and not side effects, so activation checkpointing and torch.compile need no special handling.
    """

    hidden: Tensor  # [batch, seq, dim]
    terms: dict[str, tuple[Tensor, float]]  # by name, each token's loss [batch, seq] and the loss's coefficient
    choices: Tensor | None = None  # [batch, seq, k] expert indices, which are counted for Decoder.end_step


def add_loss(output: Tensor | BlockOutput | Carrying, name: str, per_token: Tensor, coefficient: float) -> Any:
    """Return this from a block to add coefficient × per_token to the loss. `loss_term_names` must list `name`.

    `per_token` is [batch, seq], with the same positions as the block's output, so that each token counts once.
    """
    if isinstance(output, Carrying):
        return Carrying(add_loss(output.output, name, per_token, coefficient), output.carried)
    hidden, terms, choices = output if isinstance(output, BlockOutput) else BlockOutput(output, {})
    if per_token.shape != hidden.shape[:2]:
        raise UserError(
            f"add_loss: {name} must be {list(hidden.shape[:2])}, one value per token, not {list(per_token.shape)}."
        )
    return BlockOutput(hidden, {**terms, name: (per_token.float(), coefficient)}, choices)


class LossTerms:
    """Sums the auxiliary losses and the tokens per expert over one rank's blocks and microbatches.

    All sums are in one flat tensor, `totals`, so that they can share the step's single collective.
    """

    def __init__(self, names: Sequence[str] = (), choices: tuple[int, int] = (0, 0), tensor_rank: int = 0) -> None:
        """`choices` is (n_layers, n_experts)."""
        self.names = list(names)
        self._counts_shape = choices
        self._tensor_rank = tensor_rank
        self._scale: Tensor | None = None  # None outside a training step

    @contextmanager
    def counting(self, scale: Tensor) -> Iterator[None]:
        """Wraps one pass over a step's batch. `scale` is 1 / the number of non-padding tokens in the global batch."""
        self._scale = scale
        self.totals = scale.new_zeros(2 * len(self.names) + math.prod(self._counts_shape), dtype=torch.float64)
        try:
            yield
        finally:
            self._scale = None

    def count(self, name: str, total: Tensor, tokens: Tensor | int) -> None:
        """Records for the metrics that a term adds up to `total` over this many tokens."""
        if self._scale is None:
            return
        if name not in self.names:
            raise UserError(f"A block adds the loss {name!r}, which the model's loss_term_names does not list.")
        terms, _ = self._split(self.totals)
        row = terms[self.names.index(name)]
        row[0].add_(total.detach())
        row[1].add_(tokens)

    def attach(self, output: Tensor | BlockOutput, layer: int, positions: Tensor, documents: Tensor | None) -> Tensor:
        """Records a block's output and returns its hidden state, whose backward also runs that of the block's terms."""
        if isinstance(output, Tensor):
            return output
        hidden, terms, choices = output
        if self._scale is None:
            return hidden
        # Between blocks, each tensor-parallel rank holds one shard of the sequence.
        local_positions = positions.view(-1, hidden.shape[1])[self._tensor_rank]
        if documents is None:
            is_token = hidden.new_ones(hidden.shape[:2]).bool()  # [batch, seq]
        else:
            is_token = documents[:, local_positions] != PADDING
        for name, (per_token, coefficient) in terms.items():
            total = per_token.where(is_token, 0).sum()
            self.count(name, total, is_token.sum())
            hidden = _AttachAuxiliaryLoss.apply(hidden, total, self._scale * coefficient)
        if choices is not None:
            increments = is_token[..., None].expand_as(choices).double()
            _, counts = self._split(self.totals)
            counts[layer].index_add_(0, choices.flatten(), increments.flatten())
        return hidden

    def results(self, summed_totals: Sequence[float]) -> tuple[dict[str, float], Tensor]:
        """From `totals` summed over all ranks: each term's mean over tokens and blocks, and the tokens per expert."""
        terms, counts = self._split(torch.tensor(summed_totals, dtype=torch.float64))
        rows = zip(self.names, terms.tolist(), strict=True)
        return {name: total / tokens for name, (total, tokens) in rows if tokens}, counts

    def _split(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        """Views of each term's sum and token count [n_terms, 2], and of the tokens per expert [n_layers, n_experts]."""
        terms, counts = totals.tensor_split([2 * len(self.names)])
        return terms.view(len(self.names), 2), counts.view(self._counts_shape)


class _AttachAuxiliaryLoss(torch.autograd.Function):
    """Returns `hidden` unchanged, and in backward gives `term` the gradient `scale`.

    Only a pipeline's last stage has a loss that a term could be added to, but every stage has a hidden state.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, term: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale
        return hidden.detach()  # not a view, because a pipeline detaches its outputs in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.scale, None
