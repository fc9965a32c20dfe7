"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchtitan.batch import Batch
from torchtitan.callbacks.base import Callbacks
from torchtitan.checkpoint.saver import Saver
from torchtitan.config.schema import TrainingConfig
from torchtitan.config.step_ranges import step_range
from torchtitan.data.loader import Loader
from torchtitan.distributed.device import seed_generators
from torchtitan.distributed.garbage import collecting_every
from torchtitan.distributed.signals import StopRequest
from torchtitan.distributed.world import World
from torchtitan.errors import JobError
from torchtitan.metrics.record import StepRecord, TrainState, ValidationRecord
from torchtitan.metrics.reporter import Reporter
from torchtitan.optim.container import OptimizerContainer
from torchtitan.optim.route import StepOutcome
from torchtitan.optim.schedule import SchedulerContainer
from torchtitan.outputs import Outputs
from torchtitan.parallel.executor import Executor, OnFinal
from torchtitan.utils.log import logger
from torchtitan.validator import Validator


@dataclass
class Trainer:
    config: TrainingConfig
    seed: int
    world: World
    executor: Executor
    optimizers: OptimizerContainer
    schedulers: SchedulerContainer
    loader: Loader
    state: TrainState
    saver: Saver
    reporter: Reporter
    outputs: Outputs
    callbacks: Callbacks
    validator: Validator | None
    profile_step: Callable[[int], None]
    stop_request: StopRequest
    # All ranks agree on these two, so that they stop or save at the same step.
    was_stopped: bool = False
    save_is_overdue: bool = False
    loss_share: Tensor = field(init=False)  # this rank's, in the latest step
    _first_step: int | None = field(default=None, init=False)  # of this start

    def __post_init__(self) -> None:
        self._listed = [step_range(item) for item in self.config.skip_steps]

    def run(self) -> None:
        for _ in self.steps():
            pass

    def steps(self) -> Iterator[StepRecord]:
        """Train to the last step, or until a signal asks to stop, and yield each step's record."""
        if self.saver.options.create_seed_checkpoint:
            self._save(is_last=False)
            self.world.host.on_first(self.outputs.write_config)
            self.saver.wait()
            return
        if self._first_step is None:
            self._start()
        with collecting_every(self.config.gc_freq, debug=self.config.gc_debug) as collect_garbage:
            while not (self.is_finished or self.was_stopped):
                record = self._train_step()
                self._stop_if_diverged()
                self._save_if_due()
                validation = self._validate() if self._is_validation_due() else None
                if not record.skipped_listed:  # or the first step that runs may have yet to compile
                    self.world.shorten_timeouts()
                collect_garbage(record.step)
                self.profile_step(record.step)
                yield replace(record, validation=validation)
        self.saver.wait()
        self._forget_request_once_saved()
        if self.outputs.has_begun:
            for callback in self.callbacks:
                callback.after_run(self)

    def _start(self) -> None:
        self._first_step = self.state.step + 1
        for callback in self.callbacks:
            callback.before_run(self)
        # Validation follows the checkpoint, so a job that was killed during it resumes with its result missing.
        if self._is_validation_due() and self.outputs.lacks_resumed_validation():
            self._validate()

    def _open_outputs(self) -> None:
        """At the first result to record, so that a start which produces none leaves the run's folder as it was."""
        if not self.outputs.has_begun:
            self.reporter.sinks += self.outputs.begin()

    @property
    def is_finished(self) -> bool:
        return self.state.step >= self.config.steps

    def _train_step(self) -> StepRecord:
        started, step = time.perf_counter(), self.state.step + 1
        for callback in self.callbacks:
            callback.before_step(self, step)
        batch = self.loader.next_batch()
        if self.config.has_stream:
            # A read can wait minutes for the hub. In the step's collectives, that would pass for a hang.
            self.world.host.barrier()
        data_seconds = time.perf_counter() - started
        is_listed = any(step in steps for steps in self._listed)
        outcome, metrics = (self._pass_over(), {}) if is_listed else self._learn_from(batch, step)
        loss, stop_votes, save_votes = outcome.sums[:3]
        record = StepRecord(
            step=step,
            loss=loss,
            grad_norm=outcome.grad_norm,
            lr=self.optimizers.lr,
            tokens_seen=self.state.ntokens_seen + self.world.layout.tokens_per_step,
            clipped=outcome.clipped,
            replayed=outcome.replayed,
            skipped=outcome.skipped,
            partial=outcome.partial,
            seconds=time.perf_counter() - started,
            data_seconds=data_seconds,
            metrics=metrics,
            skipped_spike=outcome.is_spike,
            skipped_listed=is_listed,
        )
        self.schedulers.step()
        self.state.count(record)
        self.was_stopped, self.save_is_overdue = stop_votes > 0 and not self.is_finished, save_votes > 0
        self.callbacks.after_step(self, record)
        if step == self._first_step and self.saver.is_on:
            self.callbacks.check_state(self.world.host)  # now, and not hundreds of steps later at the first checkpoint
        self._open_outputs()
        self.reporter.step(record, self.loss_share, is_last=self.is_finished or self.was_stopped)
        return record

    def _learn_from(self, batch: Batch, step: int) -> tuple[StepOutcome, dict[str, float]]:
        """The outcome, whose sums start with the loss and the two votes, and the step's further metrics."""

        def forward_backward(on_final: OnFinal) -> Tensor:
            # For models that draw, as with dropout: a replay and a resume then draw the same.
            seed_generators(self.world.device, hash((self.seed, step, self.world.rank)))
            self.loss_share = loss_share = self.executor.forward_backward(batch, on_final)
            # The votes travel with the loss, so that agreeing on them takes no collective of its own.
            shares = torch.stack([loss_share, *(torch.full_like(loss_share, vote) for vote in self._votes())])
            return torch.cat([shares, self.executor.loss_terms.totals])

        limit = self.optimizers.spike_limit.current()
        outcome = self.optimizers.step(forward_backward, self.callbacks.on_gradient)
        metrics = self.executor.end_step(outcome.sums[3:], applied=not outcome.skipped)
        return outcome, metrics | ({"spike_limit": limit} if limit < math.inf else {})

    def _pass_over(self) -> StepOutcome:
        """A step that runs nothing, and so has no loss and no norm. The ranks still vote."""
        shares = torch.tensor([math.nan, *self._votes()], device=self.world.device)
        self.loss_share = shares[0]
        return StepOutcome(math.nan, self.world.sum(shares).tolist())

    def _votes(self) -> tuple[bool, bool]:
        """Whether this rank has had a signal to stop, and whether its clock asks for a save."""
        return self.stop_request.signal_number != 0, self.saver.is_overdue()

    def _stop_if_diverged(self) -> None:
        if self.state.skipped_in_a_row >= self.config.max_skipped_steps:
            self.saver.wait()
            raise JobError(
                f"The gradient was not finite in {self.state.skipped_in_a_row} steps in a row, up to step "
                f"{self.state.step}, so they were skipped and the run has stopped. Lower optimizer.lr, or "
                "check the data and the loaded weights. training.max_skipped_steps sets the limit."
            )

    def _save_if_due(self) -> None:
        step = self.state.step
        if self.was_stopped:
            logger.warning(f"Stopping after step {step} on {self.stop_request.cause}.")
        if self.is_finished or self.was_stopped or self.save_is_overdue or self.saver.is_due(step):
            self._save(is_last=self.is_finished)
        self.saver.raise_if_failed()
        self._forget_request_once_saved()

    def _forget_request_once_saved(self) -> None:
        if self.saver.last_saved and self.world.rank == 0:
            self.outputs.forget_one_time_request()

    def _save(self, *, is_last: bool) -> None:
        if self.saver.is_on:
            for callback in self.callbacks:
                callback.before_save(self)
            self.callbacks.check_state(self.world.host)
        self.saver.save(self.state.step, is_last=is_last)

    def _is_validation_due(self) -> bool:
        return self.validator is not None and (self.is_finished or self.validator.is_due(self.state.step))

    def _validate(self) -> ValidationRecord:
        assert self.validator is not None
        for callback in self.callbacks:
            callback.before_validation(self)
        validation = self.validator.run(self.state.step)
        for callback in self.callbacks:
            callback.after_validation(self, validation)
        self._open_outputs()
        self.reporter.validation(validation)
        return validation
