"""The training loop. `build.py` assembles the parts that it calls."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchtitan.batch import Batch
from torchtitan.callbacks.manager import CallbackManager
from torchtitan.checkpoint.compatibility import check_start
from torchtitan.checkpoint.rollbacks import Rollback
from torchtitan.checkpoint.saver import Saver
from torchtitan.checkpoint.start import Start, choose_rollback
from torchtitan.checkpoint.state import CheckpointReader
from torchtitan.config.parsing import step_range
from torchtitan.config.schema import TrainingConfig
from torchtitan.data.loader import Loader
from torchtitan.distributed.device import manual_garbage_collection, seed_generators
from torchtitan.distributed.signals import StopRequest
from torchtitan.distributed.world import World
from torchtitan.errors import JobError, UserError
from torchtitan.metrics.record import Sink, StepRecord, TrainState, ValidationRecord
from torchtitan.metrics.reporter import Reporter
from torchtitan.optim.container import OptimizerContainer
from torchtitan.optim.ema import Ema
from torchtitan.optim.route import StepOutcome
from torchtitan.optim.schedule import SchedulerContainer
from torchtitan.outputs import Outputs
from torchtitan.parallel.executor import Executor, OnFinal
from torchtitan.tasks.scorer import TaskScorer
from torchtitan.utils.log import logger
from torchtitan.validator import Validator


@dataclass
class Trainer:
    """One rank's training loop. Every rank has one, and all take the same decisions at the same steps."""

    config: TrainingConfig
    seed: int
    world: World
    executor: Executor
    optimizers: OptimizerContainer
    schedulers: SchedulerContainer
    ema: Ema | None
    loader: Loader
    state: TrainState
    saver: Saver
    restore: Callable[[Start], CheckpointReader | None]  # loads a checkpoint into all state but the callbacks'
    reporter: Reporter
    outputs: Outputs
    callbacks: CallbackManager
    validator: Validator | None
    flops_per_token: Callable[[int], int]  # by the sequence length
    tasks: TaskScorer | None
    parameter_count: int
    profile_step: Callable[[int], None]
    stop_request: StopRequest

    was_stopped: bool = field(default=False, init=False)  # some rank got a signal to stop
    steps_trained: int = field(default=0, init=False)  # by this job, which may have resumed a longer run
    loss_share: Tensor = field(init=False)  # of the latest step; its sum over all ranks is the mean loss
    _save_timer_expired: bool = field(default=False, init=False)  # some rank reached checkpoint.interval_seconds
    _reload: tuple[int, Rollback | None] | None = field(default=None, init=False)  # the arguments of request_reload
    _is_save_cancelled: bool = field(default=False, init=False)
    _output_sinks: list[Sink] = field(default_factory=list, init=False)  # the reporter's sinks that write files
    _has_started: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._set_rollbacks(self.outputs.start.rollbacks)

    def _set_rollbacks(self, rollbacks: list[Rollback]) -> None:
        """The run's automatic rollbacks go into every checkpoint, and their steps are skipped like skip_steps."""
        self.rollbacks = rollbacks
        self.saver.run = self.saver.run.with_rollbacks(rollbacks)
        self._skipped_ranges = [*map(step_range, self.config.skip_steps), *(each.skipped for each in rollbacks)]

    @property
    def is_finished(self) -> bool:
        return self.state.step >= self.config.steps

    def run(self) -> None:
        for _ in self.steps():
            pass

    def steps(self) -> Iterator[StepRecord]:
        """Train to the last step, or until a signal asks to stop, and yield each step's record."""
        if self.saver.options.create_seed_checkpoint:
            self._save_seed_checkpoint()
            return
        if not self._has_started:
            self._before_first_step()
        with manual_garbage_collection(self.config.gc_freq, debug=self.config.gc_debug) as collect_garbage:
            self._reload_if_requested()
            while not (self.is_finished or self.was_stopped):
                record = self._train_step()
                if self._reload is None:  # otherwise this step is about to be discarded
                    self._stop_if_diverged()
                    self._save_if_due()
                if self._reload is None and self._is_validation_due():
                    record = replace(record, validation=self._validate())
                if not record.skipped_listed:  # until a step has really run, the next one may still have to compile
                    self.world.shorten_timeouts()
                collect_garbage(record.step)
                self.profile_step(record.step)
                yield record
                self._reload_if_requested()
        self._after_last_step()

    def request_reload(self, step: int, rollback: Rollback | None = None) -> None:
        """Before the next step, roll back to the newest intact checkpoint at or before `step`.

        Every rank must call this at the same point: in a callback's hook, or between the records of `steps`. As with
        checkpoint.load_step, all state is restored, and the later checkpoints and metrics are archived.
        A `rollback` is added to the run's history, and its steps are skipped from then on.
        """
        if not self.saver.is_on:
            raise UserError("request_reload needs a run that writes checkpoints. Set checkpoint.enable.")
        self._reload = step, rollback

    def cancel_save(self) -> None:
        """Leave out the checkpoint that is about to be written. Every rank must call this in `before_save`."""
        self._is_save_cancelled = True

    def _reload_if_requested(self) -> None:
        if self._reload is None:
            return
        (step, rollback), self._reload = self._reload, None
        saver, host = self.saver, self.world.host
        saver.wait()
        start = replace(choose_rollback(saver.storage, step, host), rollbacks=self.rollbacks)
        if rollback:
            start = start.as_automatic_rollback(rollback, saver.config)
        purpose = f"to skip steps {rollback.first_skipped}-{rollback.last_skipped}" if rollback else "as requested"
        logger.warning(f"Rolling back from step {self.state.step} to step {start.step}, {purpose}.")
        # An earlier job may have written that checkpoint, with other settings.
        check_start(start, saver.config, saver.run, saver.tokenizer if saver.run.data["has_text"] else None)
        self.callbacks.load_from(self.restore(start), host)
        saver.last_saved = start.path
        self._set_rollbacks(start.rollbacks)
        for sink in self._output_sinks:
            self.reporter.sinks.remove(sink)
            sink.close()
        self.outputs.restart_from(start)
        self._open_outputs()  # archives the later checkpoints now, so that a restart cannot resume from them
        for callback in self.callbacks:
            callback.after_reload(self)

    def _before_first_step(self) -> None:
        self._has_started = True
        for callback in self.callbacks:
            callback.before_run(self)
        # A step saves before it validates, so a job that was killed in between must validate when it resumes.
        if self._is_validation_due() and self.outputs.lacks_resumed_validation():
            self._validate()

    def _after_last_step(self) -> None:
        self.saver.wait()
        self._forget_one_time_keys_once_saved()
        if self.outputs.is_open:
            for callback in self.callbacks:
                callback.after_run(self)

    def _train_step(self) -> StepRecord:
        started = time.perf_counter()
        step = self.state.step + 1
        for callback in self.callbacks:
            callback.before_step(self, step)
        batch = self.loader.next_batch()
        if self.config.reads_over_network:
            # A read can wait minutes for the hub or a bucket, which the step's collectives would report as a hang.
            self.world.host.barrier()
        data_seconds = time.perf_counter() - started

        is_listed = any(step in steps for steps in self._skipped_ranges)
        outcome, metrics = self._skip_batch() if is_listed else self._train_on(batch, step)
        loss, ranks_asking_to_stop, ranks_asking_to_save, *_ = outcome.sums
        sizes = self.loader.batch_sizes
        record = StepRecord(
            step=step,
            loss=loss,
            grad_norm=outcome.grad_norm,
            lr=self.optimizers.lr,
            tokens_seen=self.state.ntokens_seen + sizes.at(step) * self.world.layout.seq_len,
            clipped=outcome.clipped,
            replayed=outcome.replayed,
            skipped=outcome.skipped,
            partial=outcome.partial,
            seconds=time.perf_counter() - started,
            data_seconds=data_seconds,
            metrics=metrics,
            skipped_spike=outcome.is_spike,
            skipped_listed=is_listed,
            global_batch_size=sizes.at(step),
            flops_seen=float(sizes.flops_after(step, self.flops_per_token)),
            total_steps=self.config.steps,
            parameters=self.parameter_count,
        )
        self.schedulers.step()
        self.state.count(record)
        self.steps_trained += 1
        self.was_stopped = ranks_asking_to_stop > 0 and not self.is_finished
        self._save_timer_expired = ranks_asking_to_save > 0

        self.callbacks.after_step(self, record)
        if self.steps_trained == 1 and self.saver.is_on:
            self.callbacks.check_state(self.world.host)  # now, and not hundreds of steps later at the first checkpoint
        self._open_outputs()
        self.reporter.step(record, self.loss_share, is_last=self.is_finished or self.was_stopped)
        return record

    def _train_on(self, batch: Batch, step: int) -> tuple[StepOutcome, dict[str, float]]:
        """Run forward, backward and the optimizer. Returns the outcome, and the step's additional metrics."""

        def forward_backward(on_final: OnFinal) -> Tensor:
            """Returns this rank's [loss, stop flag, save flag, *loss terms], which the container sums over ranks."""
            # With dropout or other randomness, a replay and a resume must draw the same numbers.
            seed_generators(self.world.device, hash((self.seed, step, self.world.rank)))
            self.loss_share = self.executor.forward_backward(batch, on_final)
            # The flags travel with the loss, so that agreeing on them needs no collective of its own.
            flags = [torch.full_like(self.loss_share, flag) for flag in self._stop_and_save_flags()]
            return torch.cat([torch.stack([self.loss_share, *flags]), self.executor.loss_terms.totals])

        spike_limit = self.optimizers.spike_limit.current()
        self.optimizers.set_accumulation_steps(math.ceil(len(batch.inputs) / self.world.layout.local_batch_size))
        outcome = self.optimizers.step(forward_backward, self.callbacks.on_gradient)
        _loss, _stop, _save, *loss_terms = outcome.sums
        metrics = self.executor.end_step(loss_terms, applied=not outcome.skipped)
        if spike_limit < math.inf:
            metrics["spike_limit"] = spike_limit
        return outcome, metrics

    def _skip_batch(self) -> tuple[StepOutcome, dict[str, float]]:
        """For a step that training.skip_steps or a rollback lists. It has no loss, but ranks still exchange flags."""
        shares = torch.tensor([math.nan, *self._stop_and_save_flags()], device=self.world.device)
        self.loss_share = shares[0]
        return StepOutcome(math.nan, self.world.sum(shares).tolist()), {}

    def _stop_and_save_flags(self) -> tuple[bool, bool]:
        """Whether this rank got a signal to stop, and whether its clock says that a checkpoint is due."""
        return self.stop_request.signal_number != 0, self.saver.is_overdue()

    def _stop_if_diverged(self) -> None:
        if self.state.skipped_in_a_row >= self.config.max_skipped_steps:
            self.saver.wait()
            raise JobError(
                f"The gradient was not finite in {self.state.skipped_in_a_row} steps in a row, up to step "
                f"{self.state.step}, so they were skipped and the run has stopped. Lower optimizer.lr, or "
                "check the data and the loaded weights. training.max_skipped_steps sets the limit. With "
                "rollback.max_attempts, a run rolls back instead."
            )

    def _open_outputs(self) -> None:
        """Called at the first result to record, so that a job which produces none leaves the dump folder unchanged."""
        if not self.outputs.is_open:
            self._output_sinks = self.outputs.open()
            self.reporter.sinks += self._output_sinks

    def _save_if_due(self) -> None:
        step = self.state.step
        if self.was_stopped:
            logger.warning(f"Stopping after step {step} on {self.stop_request.cause}.")
        if self.is_finished or self.was_stopped or self._save_timer_expired or self.saver.is_due(step):
            self._save(is_last=self.is_finished)
        self.saver.raise_if_failed()
        self._forget_one_time_keys_once_saved()

    def _save_seed_checkpoint(self) -> None:
        self._save(is_last=False)
        self.world.host.on_rank_zero(self.outputs.write_config)
        self.saver.wait()

    def _save(self, *, is_last: bool) -> None:
        if self.saver.is_on:
            self._is_save_cancelled = False
            for callback in self.callbacks:
                callback.before_save(self)
            if self._is_save_cancelled or self._reload:
                return
            self.callbacks.check_state(self.world.host)
        self.saver.save(self.state.step, is_last=is_last)

    def _forget_one_time_keys_once_saved(self) -> None:
        if self.saver.last_saved and self.world.rank == 0:
            self.outputs.forget_one_time_keys()

    def _is_validation_due(self) -> bool:
        return self._is_due(self.validator) or self._is_due(self.tasks)

    def _is_due(self, evaluator: Validator | TaskScorer | None) -> bool:
        return evaluator is not None and (self.is_finished or evaluator.is_due(self.state.step))

    def _validate(self) -> ValidationRecord:
        for callback in self.callbacks:
            callback.before_validation(self)
        validation = ValidationRecord(self.state.step)
        if self.validator and self._is_due(self.validator):
            validation = self.validator.run(self.state.step)
        if self.tasks and self._is_due(self.tasks):
            validation.metrics.update(self.tasks.run(self.executor))
        self.callbacks.after_validation(self, validation)
        self._open_outputs()
        self.reporter.validation(validation)
        return validation
