"""The callback for rollback.max_attempts: when the run diverges, roll back and skip the steps around the divergence.

It only decides. The decision is stored with the archived checkpoints, and the trainer skips the steps that the run's
history lists, with or without this callback. It reads nothing but the step's record, so a step has no extra collective.
"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torchtitan.callbacks.base import Callback
from torchtitan.checkpoint.rollbacks import Rollback
from torchtitan.errors import JobError
from torchtitan.metrics.record import StepRecord
from torchtitan.optim.divergence import LossHistory
from torchtitan.utils.log import logger

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer


class RollbackCallback(Callback):
    def on_build(self, trainer: "Trainer") -> None:
        self.options = self.config.rollback
        self.reset_step: int | None = None  # the checkpoint after which exclude_from_loading last reset some state
        self._forget_steps()

    def _forget_steps(self) -> None:
        self.step = 0  # the last one that was seen
        self.data: list[Any] = []  # the batch size and the mix that the losses belong to
        self.losses = LossHistory()
        self.non_finite_onset: int | None = None  # the first of the steps that count toward max_skipped_steps

    def before_run(self, trainer: "Trainer") -> None:
        start = trainer.outputs.start
        if start.excluded and not start.weights_only:
            self.reset_step = start.step

    def before_step(self, trainer: "Trainer", step: int) -> None:
        if step != self.step + 1:  # the loaded checkpoint has no state of this callback, or the step count was reset
            self._forget_steps()
        self.step = step

    def after_step(self, trainer: "Trainer", record: StepRecord) -> None:
        if record.skipped_listed:
            if any(record.step in rollback.skipped for rollback in trainer.rollbacks):
                # Any streak from before had ended among these steps, or the rollback would have skipped it too.
                self.losses.end_streak()
                self.non_finite_onset = None
            return
        mix = sorted([source.identity, source.weight] for source in trainer.loader.state.history.current.sources)
        # A scheduled change of the batch size keeps the baseline. Otherwise a divergence just before it would become
        # the new baseline, and a fine ramp would never have one.
        data = [trainer.world.layout.tokens_per_step, mix]
        if data != self.data:
            self.data, self.losses = data, LossHistory()
        self.losses.record(record.step, record.loss, self.options.margin)
        non_finite_steps = trainer.state.skipped_in_a_row
        if not non_finite_steps:
            self.non_finite_onset = None
        elif self.non_finite_onset is None:
            self.non_finite_onset = record.step - non_finite_steps + 1  # some may precede a resume that turned this on

        if non_finite_steps >= self.config.training.max_skipped_steps:
            self._roll_back(trainer, f"the gradient was not finite in {non_finite_steps} steps in a row")
        elif self.losses.streak >= self.options.patience:
            self._roll_back(trainer, self._describe_streak())

    def before_save(self, trainer: "Trainer") -> None:
        trainer.saver.rollback_step = self._first_to_skip(self._onset or self.step + 1) - 1
        if not self.step or not (name := trainer.saver.find_non_finite()):
            return
        if self.non_finite_onset and not trainer.is_finished:
            # Waiting for max_skipped_steps keeps the skipped range independent of when checkpoints fall due.
            logger.warning(f"Step {self.step} is not saved, because {name} holds values that are not finite.")
            trainer.cancel_save()
        else:
            self._roll_back(trainer, f"{name} held values that are not finite")

    def after_run(self, trainer: "Trainer") -> None:
        if trainer.is_finished and self.losses.streak:
            logger.warning(
                f"In the run's last steps, {self._describe_streak()}. That is under rollback.patience, so it was not "
                "rolled back."
            )

    @property
    def _onset(self) -> int | None:
        return min(filter(None, (self.losses.onset, self.non_finite_onset)), default=None)

    def _first_to_skip(self, onset: int) -> int:
        return max(1, onset - self.options.lead)

    def _describe_streak(self) -> str:
        return (
            f"the loss was more than {self.options.margin:g} above its baseline of {self.losses.baseline:.4f} in "
            f"{self.losses.streak} steps in a row"
        )

    def _roll_back(self, trainer: "Trainer", cause: str) -> None:
        onset = self._onset or self.step
        rollback = Rollback(cause, onset, self._first_to_skip(onset), self.step)
        diverged = f"The run has diverged in steps {onset}-{self.step}: {cause}."
        used, allowed = len(trainer.rollbacks), self.options.max_attempts
        if obstacle := self._obstacle(trainer, rollback):
            advice = "Lower optimizer.lr or check the data, and restart from before the divergence."
            if self.losses.streak >= self.options.patience:
                advice += " If this loss is expected, raise rollback.margin."
            raise JobError(f"{diverged} {obstacle} {advice}")
        logger.warning(f"{diverged} This is attempt {used + 1} of {allowed} to recover.")
        trainer.request_reload(rollback.first_skipped - 1, rollback)

    def _obstacle(self, trainer: "Trainer", rollback: Rollback) -> str | None:
        """Why the run cannot roll back, if it cannot. Collective."""
        trainer.saver.wait()
        if len(trainer.rollbacks) >= self.options.max_attempts:
            ranges = ", ".join(f"{earlier.first_skipped}-{earlier.last_skipped}" for earlier in trainer.rollbacks)
            return (
                f"No attempt is left of rollback.max_attempts = {self.options.max_attempts}: earlier rollbacks "
                f"skipped steps {ranges}."
            )
        steps = trainer.world.host.on_rank_zero(trainer.saver.storage.steps)
        newest = max((step for step in steps if 0 < step < rollback.first_skipped), default=None)
        if newest is None:
            return f"It cannot roll back, because it has no checkpoint before step {rollback.first_skipped}."
        if self.reset_step is not None and newest <= self.reset_step:
            return f"Rolling back to step {newest} would undo what checkpoint.exclude_from_loading has reset since."
        return None

    def state_dict(self) -> dict[str, Any]:
        names = ("reset_step", "step", "data", "non_finite_onset")
        return {"losses": asdict(self.losses), **{name: getattr(self, name) for name in names}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state | {"losses": LossHistory(**state["losses"])})
