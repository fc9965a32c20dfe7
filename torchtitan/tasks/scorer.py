"""Scores the current weights on validation.tasks, without changing any state of the training run."""

import importlib.util
import itertools
import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from torchtitan._compat.compiler import raise_recompile_limit
from torchtitan.batch import IGNORED_LABEL, Batch
from torchtitan.config.schema import Config
from torchtitan.distributed.world import World
from torchtitan.errors import UserError
from torchtitan.models.shape import Shape
from torchtitan.parallel.executor import Executor
from torchtitan.tasks.batches import BatchShapes, ScoringBatch, make_batches
from torchtitan.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from torchtitan.tasks.harness import Answer, Harness

_MAX_COMPILED_SHAPES = 3


class TaskScorer:
    """Rank 0 holds the tasks, and each rank holds its own batches of their requests. All methods are collective."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None, shape: Shape, world: World) -> None:
        if tokenizer is None:
            raise UserError(
                "validation.tasks needs a tokenizer that fits the model's vocabulary. Set model.tokenizer_path to the "
                "one that made the training tokens."
            )
        self.options = config.validation
        self.world = world
        self.shapes = _batch_shapes(config, shape, world)
        if self.shapes.max_shapes:
            raise_recompile_limit()  # past the limit, a training step that is not compiled yet would run eagerly
        self._harness: Harness | None = None

        def load() -> tuple[int, list[list[ScoringBatch]]]:
            self._harness = _harness_class()(self.options, tokenizer, self.shapes.max_length)
            requests = self._harness.requests
            return len(requests), make_batches(requests, self.shapes, world.layout.data)

        self.n_requests, batches = world.host.on_rank_zero_without_timeout(load)
        self.batches = batches[world.data_rank]
        self.n_targets = np.zeros(self.n_requests)  # of each request
        for batch in itertools.chain(*batches):
            np.add.at(self.n_targets, batch.requests[batch.targets != IGNORED_LABEL], 1)

    def is_due(self, step: int) -> bool:
        return step % (self.options.task_freq or self.options.freq) == 0

    def run(self, executor: Executor) -> dict[str, float]:
        """Returns the tasks' metrics, under names such as tasks/hellaswag/acc_norm."""
        answers = self.answers(executor)

        def compute_metrics() -> dict[str, float]:
            assert self._harness is not None
            return self._harness.metrics(answers)

        return self.world.host.on_rank_zero_without_timeout(compute_metrics)

    def answers(self, executor: Executor) -> list["Answer"]:
        """Each request's log-likelihood, and whether greedy decoding gives its targets."""
        world = self.world
        # For each request: its log-likelihood, its targets that are not the greedy choice, and those that were scored.
        totals = np.zeros((self.n_requests, 3))
        with world.with_init_timeout(), executor.evaluating():
            for batch in self.batches:
                inputs, slots, targets = (torch.from_numpy(array).to(world.device).long() for array in batch[:3])
                length_ratio = self.shapes.max_length // inputs.shape[1]
                scores = executor.score(Batch(inputs, slots), targets, world.layout.microbatch_size * length_ratio)
                is_target = batch.targets != IGNORED_LABEL
                np.add.at(totals, batch.requests[is_target], scores.cpu().numpy()[:, is_target].T)
            totals = world.all_reduce(torch.tensor(totals, device=world.device)).cpu().numpy()
        log_likelihoods, n_not_greedy, n_scored = totals.T
        if (n_scored != self.n_targets).any():
            raise UserError("validation.tasks needs a model that passes its labels to the output head once, unchanged.")
        return list(zip(log_likelihoods.tolist(), (n_not_greedy == 0).tolist(), strict=True))


def _harness_class() -> type["Harness"]:
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError('validation.tasks needs lm-evaluation-harness. In the checkout, run: pip install ".[tasks]"')
    from torchtitan.tasks.harness import Harness

    return Harness


def _batch_shapes(config: Config, shape: Shape, world: World) -> BatchShapes:
    options, layout = config.validation, world.layout
    # CP gives each rank two chunks of a sequence, TP splits a rank's part evenly, and float8 takes 16 tokens at a time.
    chunks = 2 if layout.context > 1 else 1
    multiple = layout.context * math.lcm(chunks, layout.tensor, 16 if config.model.converters else 1)
    # A GPU compiles attention with a mask even without compile.enable.
    has_flex_attention = world.device.type == "cuda" and (layout.context > 1 or shape.sliding_window > 0)
    return BatchShapes(
        rows=options.local_batch_size or layout.local_batch_size,
        max_length=options.seq_len or layout.seq_len,
        length_multiple=multiple,
        max_shapes=_MAX_COMPILED_SHAPES if config.compile.compiles("model") or has_flex_attention else None,
    )
