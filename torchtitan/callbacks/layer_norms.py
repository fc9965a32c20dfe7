"""The callback for metrics.layer_norms: each layer's gradient, weight and update norm, on the steps that are logged."""

from typing import TYPE_CHECKING

from torchtitan.callbacks.base import Callback
from torchtitan.metrics.record import StepRecord
from torchtitan.optim.norm import LayerNorms

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer


class LayerNormsCallback(Callback):
    def on_build(self, trainer: "Trainer") -> None:
        self.norms = LayerNorms(trainer.optimizers)

    def before_step(self, trainer: "Trainer", step: int) -> None:
        # Update norms cost a copy of each weight, so they are measured only on steps that are known to be logged.
        self.measures_updates = trainer.reporter.is_due(step) or step == trainer.config.steps
        self.norms.watch_updates(self.measures_updates)

    def after_step(self, trainer: "Trainer", record: StepRecord) -> dict[str, float] | None:
        is_logged = self.measures_updates or record.skipped or trainer.was_stopped
        if record.skipped_listed or not is_logged:
            return None
        kinds = {"grad_norm": self.norms.of_gradients(), "weight_norm": self.norms.of_weights()}
        if record.skipped and not record.partial:  # any update that was made has been undone
            kinds["update_norm"] = dict.fromkeys(self.norms.layers, 0.0)
        elif self.measures_updates:
            kinds["update_norm"] = self.norms.of_updates()
        return {f"{kind}/{layer}": norm for kind, norms in kinds.items() for layer, norm in norms.items()}
