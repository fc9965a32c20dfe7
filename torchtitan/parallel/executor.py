"""Runs a step's forward and backward, and says when each gradient is final.

There is one loss convention: sum over tokens, divide by the step's count of valid tokens in the whole
job, and sum gradients over microbatches and ranks. Each rank returns its share of the loss, and the
shares add up to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torchtitan._compat.fsdp import parameter_groups, release_all_reduced_gradients
from torchtitan.batch import IGNORED_LABEL, PADDING, Batch
from torchtitan.distributed.world import World
from torchtitan.models.decoder import Decoder
from torchtitan.models.loss_terms import LossTerms
from torchtitan.models.objective import Objective
from torchtitan.parallel.context import SequenceSplit, deal_positions

OnFinal = Callable[[nn.Parameter], None]


class Executor(ABC):
    def __init__(self, parts: Sequence[Decoder], world: World, split: SequenceSplit, objective: Objective) -> None:
        self.parts, self.world, self.split = parts, world, split
        names, choices = [*objective.term_names, *parts[0].loss_term_names], parts[0].choice_counts
        self.loss_terms = LossTerms(names, choices, world.mesh.get_local_rank("tensor"))
        for part in parts:
            part.make_attention, part.loss_terms = split.make_attention, self.loss_terms
            if part.output is not None:
                part.output.objective, part.output.loss_terms = objective, self.loss_terms
        # FSDP swaps a module's parameters while it runs; these are the ones that the optimizer holds.
        self.parameters = [[weight for weight in part.parameters() if weight.requires_grad] for part in parts]

    def forward_backward(self, batch: Batch, on_final: OnFinal) -> Tensor:
        """Calls `on_final` once for each weight, as its gradient becomes whole."""
        layout = self.world.layout
        is_valid = batch.labels != IGNORED_LABEL
        is_token = torch.ones_like(is_valid) if batch.documents is None else batch.documents != PADDING
        counts = self.world.sum(torch.stack([is_valid.sum(), is_token.sum()])) // layout.ranks_with_same_rows
        scale, scale_of_blocks = 1 / counts.clamp(min=1)  # a block works on a prompt's tokens too
        local_batches, losses = batch.split(layout.local_batch_size), []
        # Backward stays on this thread. A GPU's own would not see the compiler's settings, which are per thread.
        with torch.autograd.set_multithreading_enabled(False), self.loss_terms.counting(scale_of_blocks):
            for rows in local_batches:
                with self._skipping_untrained(rows):
                    losses.append(self._accumulate(rows, scale, on_final if rows is local_batches[-1] else None))
        return torch.stack(losses).sum()

    def end_step(self, summed_totals: Sequence[float], *, applied: bool) -> dict[str, float]:
        """Hands the model the sums of `loss_terms.totals` over all ranks. Returns the step's metrics."""
        metrics, counts = self.loss_terms.results(summed_totals)
        for part in self.parts:
            metrics |= part.end_step(counts, applied=applied)
        return metrics

    @contextmanager
    def evaluating(self) -> Iterator[Callable[[Batch], Tensor]]:
        """Yields a function from a batch to this rank's share of its summed loss."""

        def loss_share(batch: Batch) -> Tensor:
            with self._skipping_untrained(batch):
                return self._evaluate(batch)

        for part in self.parts:
            part.eval()
        try:
            with torch.no_grad():
                yield loss_share
        finally:
            for part in self.parts:
                part.train()
                for module in part.modules():
                    if isinstance(module, FSDPModule):
                        module.reshard()  # there is no backward to do it

    @contextmanager
    def _skipping_untrained(self, batch: Batch) -> Iterator[None]:
        """Tells the head how many labels count in this rank's fullest microbatch, from the host's copy of them."""
        head, layout = next((part.output for part in self.parts if part.output is not None), None), self.world.layout
        if head is None or batch.is_trained is None or batch.is_trained.all():
            yield
            return
        rows, seq_len = batch.is_trained.shape
        positions = deal_positions(seq_len, self.split.ranks, self.split.balancer)[self.split.rank]
        counts = batch.is_trained[:, positions.numpy()].sum(1)
        size = layout.microbatch_size if layout.pipeline > 1 else rows
        head.most_trained = max(int(counts[start : start + size].sum()) for start in range(0, rows, size))
        try:
            yield
        finally:
            head.most_trained = None

    @abstractmethod
    def _accumulate(self, batch: Batch, scale: Tensor, on_final: OnFinal | None) -> Tensor:
        """Add one local batch's gradients. `on_final` is given for the step's last."""

    @abstractmethod
    def _evaluate(self, batch: Batch) -> Tensor: ...

    def _model_inputs(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        rows, seq_len = batch.inputs.shape
        positions = self.split.positions(seq_len)
        extras = {"positions": positions.expand(rows, -1), "labels": batch.labels[:, positions]}
        if batch.documents is not None:
            extras["documents"] = batch.documents
        return batch.inputs[:, positions], extras


def settle_gradient(parameter: nn.Parameter) -> None:
    """Under tensor parallelism alone, a norm's gradient covers only this rank's positions."""
    gradient = parameter.grad
    if isinstance(gradient, DTensor) and any(placement.is_partial() for placement in gradient.placements):
        assert isinstance(parameter, DTensor)
        with torch.no_grad():
            parameter.grad = gradient.redistribute(placements=parameter.placements)


class LocalExecutor(Executor):
    """The whole model is one part. With `in_backward`, gradients are reported from hooks."""

    def __init__(
        self, model: Decoder, world: World, split: SequenceSplit, objective: Objective, *, in_backward: bool
    ) -> None:
        super().__init__([model], world, split, objective)
        self.model, self.in_backward = model, in_backward
        self.replicated_groups = list(parameter_groups(model)) if world.layout.replicate > 1 else []

    def _accumulate(self, batch: Batch, scale: Tensor, on_final: OnFinal | None) -> Tensor:
        def report(parameter: nn.Parameter) -> None:
            if on_final and parameter.grad is not None:
                settle_gradient(parameter)
                on_final(parameter)
            release_all_reduced_gradients(self.replicated_groups)

        if self.replicated_groups and isinstance(self.model, FSDPModule):
            self.model.set_requires_all_reduce(on_final is not None)  # replicas need meet only once
        tokens, extras = self._model_inputs(batch)
        loss = self.model(tokens, **extras) * scale
        with ExitStack() as hooks:
            if on_final and self.in_backward:
                for parameter in self.parameters[0]:
                    hooks.callback(parameter.register_post_accumulate_grad_hook(report).remove)
            loss.backward()
        if not self.in_backward:
            for parameter in self.parameters[0]:
                report(parameter)
        return loss.detach()

    def _evaluate(self, batch: Batch) -> Tensor:
        tokens, extras = self._model_inputs(batch)
        return self.model(tokens, **extras)
