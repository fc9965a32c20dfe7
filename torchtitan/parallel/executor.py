"""Executors run a step's forward and backward, and report each gradient once it is final.

There is one loss convention: sum the loss over tokens, divide by the step's count of target tokens on all ranks, and
sum gradients over microbatches and ranks. Each rank returns its share of the loss, and the shares add up to the mean.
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
from torchtitan.models.token_scores import TokenScores
from torchtitan.parallel.context import SequenceSharding, shard_positions

# Called with a parameter whose .grad is final: accumulated over all microbatches, and reduced over ranks.
OnFinal = Callable[[nn.Parameter], None]


class Executor(ABC):
    """`parts` are this rank's model parts: one for each of its pipeline stages, or the whole model."""

    def __init__(
        self, parts: Sequence[Decoder], world: World, sequence: SequenceSharding, objective: Objective
    ) -> None:
        self.parts = parts
        self.world = world
        self.sequence = sequence
        term_names = [*objective.term_names, *parts[0].loss_term_names]
        self.loss_terms = LossTerms(term_names, parts[0].choice_counts, world.mesh.get_local_rank("tensor"))
        for part in parts:
            part.make_attention = sequence.make_attention
            part.loss_terms = self.loss_terms
            if part.output is not None:
                part.output.objective = objective
                part.output.loss_terms = self.loss_terms
        # Each part's trainable parameters, listed now because FSDP swaps in unsharded ones while a module runs.
        self.parameters = [[weight for weight in part.parameters() if weight.requires_grad] for part in parts]

    def forward_backward(self, batch: Batch, on_final: OnFinal) -> Tensor:
        """Returns this rank's share of the loss, and calls `on_final` once for each trainable parameter."""
        layout = self.world.layout
        is_target = batch.labels != IGNORED_LABEL
        is_token = torch.ones_like(is_target) if batch.documents is None else batch.documents != PADDING
        counts = self.world.sum(torch.stack([is_target.sum(), is_token.sum()])) // layout.ranks_with_same_rows
        # Auxiliary losses are averaged over all non-padding tokens, including prompt tokens, which have no label.
        loss_scale, auxiliary_scale = 1 / counts.clamp(min=1)

        local_batches = batch.split(layout.local_batch_size)
        losses = []
        # Keep backward on this thread. Autograd's GPU threads would not see the compiler's thread-local settings.
        with torch.autograd.set_multithreading_enabled(False), self.loss_terms.counting(auxiliary_scale):
            for local_batch in local_batches:
                is_last = local_batch is local_batches[-1]
                with self._skipping_ignored_labels(local_batch):
                    losses.append(self._accumulate(local_batch, loss_scale, on_final if is_last else None))
        return torch.stack(losses).sum()

    def end_step(self, summed_totals: Sequence[float], *, applied: bool) -> dict[str, float]:
        """Passes the sums of `loss_terms.totals` over all ranks to the model, and returns the step's metrics."""
        metrics, counts = self.loss_terms.results(summed_totals)
        for part in self.parts:
            metrics |= part.end_step(counts, applied=applied)
        return metrics

    @contextmanager
    def evaluating(self) -> Iterator[Callable[[Batch], Tensor]]:
        """Puts the model in eval mode, and yields a function from a batch to this rank's share of its summed loss."""

        def loss_share(batch: Batch) -> Tensor:
            with self._skipping_ignored_labels(batch):
                return self._evaluate(batch, self.world.layout.microbatch_size)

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
                        module.reshard()  # in training, backward does this

    def score(self, batch: Batch, targets: Tensor, microbatch_size: int) -> Tensor:
        """Returns this rank's share of `TokenScores.values`, for a batch whose labels are slots of `targets`.

        Call it inside `evaluating`.
        """
        scores = TokenScores(targets)
        heads = [part.output for part in self.parts if part.output is not None]
        for head in heads:
            head.scores = scores
        try:
            self._evaluate(batch, microbatch_size)
        finally:
            for head in heads:
                head.scores = None
        return scores.values

    @contextmanager
    def _skipping_ignored_labels(self, batch: Batch) -> Iterator[None]:
        """Tells the head the most target tokens in any microbatch, so that it can skip the logits of ignored labels.

        The bound comes from the host's copy of the label mask, so it costs no host sync.
        """
        head = next((part.output for part in self.parts if part.output is not None), None)
        if head is None or batch.is_trained is None or batch.is_trained.all():
            yield
            return
        layout, sequence = self.world.layout, self.sequence
        batch_size, seq_len = batch.is_trained.shape
        positions = shard_positions(seq_len, sequence.ranks, sequence.balancer)[sequence.rank]
        targets = batch.is_trained[:, positions.numpy()].sum(1)  # [batch]
        size = layout.microbatch_size if layout.pipeline > 1 else batch_size
        head.max_target_tokens = max(int(targets[start : start + size].sum()) for start in range(0, batch_size, size))
        try:
            yield
        finally:
            head.max_target_tokens = None

    @abstractmethod
    def _accumulate(self, batch: Batch, loss_scale: Tensor, on_final: OnFinal | None) -> Tensor:
        """Adds one local batch's gradients, and returns its scaled loss. Only a step's last call gets `on_final`."""

    @abstractmethod
    def _evaluate(self, batch: Batch, microbatch_size: int) -> Tensor:
        """This rank's share of the batch's summed loss. Only a pipeline splits the batch into microbatches."""

    def _model_inputs(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The tokens at this rank's positions, [batch, seq_len / cp], and the model's keyword arguments."""
        batch_size, seq_len = batch.inputs.shape
        positions = self.sequence.positions(seq_len)
        kwargs = {"positions": positions.expand(batch_size, -1), "labels": batch.labels[:, positions]}
        if batch.documents is not None:
            kwargs["documents"] = batch.documents  # [batch, seq_len]: the attention mask needs every key's document
        return batch.inputs[:, positions], kwargs


def reduce_partial_gradient(parameter: nn.Parameter) -> None:
    """Gives a gradient its weight's placements under TP when there is no FSDP. A norm's is a partial sum until then."""
    gradient = parameter.grad
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor) and gradient.placements != parameter.placements:
        with torch.no_grad():
            parameter.grad = gradient.redistribute(placements=parameter.placements)


class LocalExecutor(Executor):
    """Runs the whole model, without a pipeline. With `in_backward`, autograd hooks report the gradients."""

    def __init__(
        self, model: Decoder, world: World, sequence: SequenceSharding, objective: Objective, *, in_backward: bool
    ) -> None:
        super().__init__([model], world, sequence, objective)
        self.model = model
        self.in_backward = in_backward
        self.replicated_groups = list(parameter_groups(model)) if world.layout.replicate > 1 else []

    def _accumulate(self, batch: Batch, loss_scale: Tensor, on_final: OnFinal | None) -> Tensor:
        def report(parameter: nn.Parameter) -> None:
            if on_final and parameter.grad is not None:
                reduce_partial_gradient(parameter)
                on_final(parameter)
            release_all_reduced_gradients(self.replicated_groups)

        if self.replicated_groups and isinstance(self.model, FSDPModule):
            # Replicas all-reduce only in the last backward of gradient accumulation.
            self.model.set_requires_all_reduce(on_final is not None)
        (parameters,) = self.parameters
        tokens, kwargs = self._model_inputs(batch)
        loss = self.model(tokens, **kwargs) * loss_scale
        with ExitStack() as hooks:
            if on_final and self.in_backward:
                for parameter in parameters:
                    hooks.callback(parameter.register_post_accumulate_grad_hook(report).remove)
            loss.backward()
        if not self.in_backward:
            for parameter in parameters:
                report(parameter)
        return loss.detach()

    def _evaluate(self, batch: Batch, microbatch_size: int) -> Tensor:
        tokens, kwargs = self._model_inputs(batch)
        return self.model(tokens, **kwargs)
