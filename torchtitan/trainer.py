"""The training loop."""

import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchtitan.checkpoint.saver import Saver
from torchtitan.config.schema import TrainingConfig
from torchtitan.data.loader import Loader
from torchtitan.distributed.device import seed_generators
from torchtitan.distributed.garbage import collecting_every
from torchtitan.distributed.signals import StopRequest
from torchtitan.distributed.world import World
from torchtitan.errors import JobError
from torchtitan.log import logger
from torchtitan.metrics.record import StepRecord, TrainState
from torchtitan.metrics.reporter import Reporter
from torchtitan.optim.container import OptimizerContainer
from torchtitan.optim.schedule import SchedulerContainer
from torchtitan.parallel.executor import Executor, OnFinal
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
    validator: Validator | None
    profile_step: Callable[[int], None]
    stop_request: StopRequest
    was_stopped: bool = False

    def run(self) -> None:
        for _ in self.steps():
            pass

    def steps(self) -> Iterator[StepRecord]:
        """Train to the last step, or until a signal asks to stop, and yield each step's record."""
        first_step = self.state.step + 1
        with collecting_every(self.config.gc_freq, debug=self.config.gc_debug) as collect_garbage:
            while self.state.step < self.config.steps and not self.was_stopped:
                record, is_overdue = self._train_step()
                is_last = record.step == self.config.steps
                self._stop_if_diverged()
                if is_last or self.was_stopped or is_overdue or self.saver.is_due(record.step):
                    self.saver.save(record.step, is_last=is_last)
                self.saver.raise_if_failed()
                if self.validator and (is_last or self.validator.is_due(record.step)):
                    validation = self.validator.run(record.step)
                    self.reporter.validation(validation)
                    record = replace(record, validation=validation)
                if record.step == first_step:
                    self.world.shorten_timeouts()
                collect_garbage(record.step)
                self.profile_step(record.step)
                yield record
        self.saver.wait()

    def _train_step(self) -> tuple[StepRecord, bool]:
        """Returns the record, and whether any rank's clock asks for a save."""
        started, step = time.perf_counter(), self.state.step + 1
        batch = self.loader.next_batch()
        data_seconds = time.perf_counter() - started
        loss_share = torch.zeros(())

        def run(on_final: OnFinal) -> Tensor:
            nonlocal loss_share
            # For models that draw, as with dropout: a replay and a resume then draw the same.
            seed_generators(self.world.device, hash((self.seed, step, self.world.rank)))
            loss_share = self.executor.forward_backward(batch, on_final)
            # The votes travel with the loss, so that agreeing on them takes no collective of its own.
            votes = (self.stop_request.signal_number != 0, self.saver.is_overdue())
            return torch.stack([loss_share, *(torch.full_like(loss_share, vote) for vote in votes)])

        outcome = self.optimizers.step(run)
        loss, stop_votes, save_votes = outcome.sums
        record = StepRecord(
            step=step,
            loss=loss,
            grad_norm=outcome.grad_norm,
            lr=self.schedulers.lr,
            tokens_seen=self.state.ntokens_seen + self.world.layout.tokens_per_step,
            clipped=outcome.clipped,
            replayed=outcome.replayed,
            skipped=outcome.skipped,
            partial=outcome.partial,
            seconds=time.perf_counter() - started,
            data_seconds=data_seconds,
        )
        self.schedulers.step()
        self.state.count(record)
        self.was_stopped = stop_votes > 0 and step < self.config.steps
        self.reporter.step(record, loss_share, is_last=self.was_stopped or step == self.config.steps)
        if self.was_stopped:
            number = self.stop_request.signal_number
            logger.warning(f"Stopping after step {step} on {signal.Signals(number).name if number else 'a signal'}.")
        return record, save_votes > 0

    def _stop_if_diverged(self) -> None:
        if self.state.skipped_in_a_row >= self.config.max_skipped_steps:
            self.saver.wait()
            raise JobError(
                f"The gradient was not finite in {self.state.skipped_in_a_row} steps in a row, up to step "
                f"{self.state.step}, so they were skipped and the run has stopped. Lower optimizer.lr, or "
                "check the data and the loaded weights. training.max_skipped_steps sets the limit."
            )
