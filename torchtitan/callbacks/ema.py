"""The callback for ema.decay: updates `trainer.ema` after each step, and validates it beside the weights."""

from typing import TYPE_CHECKING

from torchtitan.callbacks.base import Callback
from torchtitan.metrics.record import StepRecord, ValidationRecord

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer


class EmaCallback(Callback):
    """The EMA is not this callback's state. Like the optimizer's, it is an entry of its own in a checkpoint."""

    def on_build(self, trainer: "Trainer") -> None:
        assert trainer.ema is not None
        self.ema = trainer.ema

    def after_step(self, trainer: "Trainer", record: StepRecord) -> None:
        if not record.skipped:
            self.ema.update()

    def after_validation(self, trainer: "Trainer", record: ValidationRecord) -> dict[str, float] | None:
        if trainer.validator is None or record.loss is None:
            return None
        with self.ema.in_model():
            loss = trainer.validator.run(record.step).loss
        assert loss is not None
        return {"validation_loss_ema": loss}
