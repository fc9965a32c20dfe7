"""The hooks of a callback, in the order in which a run calls them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchtitan.config.schema import Config
from torchtitan.errors import UserError
from torchtitan.metrics.record import StepRecord, ValidationRecord
from torchtitan.optim.weight import Weight
from torchtitan.utils.plugins import Registry

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer


class Callback:
    """Subclass this, override the hooks that you need, and call `register_callback`.

    Every rank has its own instance. All hooks except `on_gradient` are called at the same points on all ranks, so they
    may use collectives.
    """

    def __init__(self, config: Config) -> None:
        self.config = config

    def on_build(self, trainer: "Trainer") -> None:
        """Create this callback's state here. The model's weights are ready, and `load_state_dict` comes next."""

    def before_run(self, trainer: "Trainer") -> None:
        """Called once all state is loaded, before the first step that this job trains."""

    def before_step(self, trainer: "Trainer", step: int) -> None:
        """Called when the step's learning rates are set, and before its batch is read."""

    def on_gradient(self, weight: Weight, gradient: Tensor) -> None:
        """Called with this rank's shard of each final gradient, before clipping, once per step even if it is replayed.

        The gradient is read-only, and may be freed on return. With CPU offload, this runs on the optimizer's thread.
        """

    def after_step(self, trainer: "Trainer", record: StepRecord) -> Mapping[str, float | Tensor] | None:
        """Called after the update. It may return metrics to log with the step; rank 0's values are written."""
        return None

    def before_save(self, trainer: "Trainer") -> None:
        """Called before a checkpoint of the latest step is written."""

    def before_validation(self, trainer: "Trainer") -> None:
        """Called after the step's checkpoint, if it has one. To validate other weights, swap them in here."""

    def after_validation(self, trainer: "Trainer", record: ValidationRecord) -> Mapping[str, float | Tensor] | None:
        """Called with the result, to which it may add metrics. If `before_validation` swapped weights, swap back."""
        return None

    def after_reload(self, trainer: "Trainer") -> None:
        """Called when `Trainer.request_reload` has taken effect, with all state, this callback's too, restored."""

    def after_run(self, trainer: "Trainer") -> None:
        """Called when the run has finished or was asked to stop, after its last checkpoint is written.

        It is not called after an error, or in a job that had nothing left to do.
        """

    def state_dict(self) -> dict[str, Any]:
        """The state to checkpoint: tensors and JSON values, nested in any way, under the same keys from `on_build` on.

        A DTensor is saved in shards and resumes in any layout. Other values must be equal on all ranks with that key.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. By default, each key is taken as the name of an attribute."""
        for key, value in state.items():
            if not hasattr(self, key):
                raise UserError(f"{type(self).__name__} saves {key!r}, which is not an attribute. Add load_state_dict.")
            setattr(self, key, value)


CALLBACKS: Registry[type[Callback]] = Registry("callback", {})


def register_callback(name: str, callback: type[Callback]) -> None:
    """Add a callback to every trainer that is built from now on. Checkpoints store its state under `name`."""
    if not name.isidentifier() or not (isinstance(callback, type) and issubclass(callback, Callback)):
        raise UserError(f"register_callback takes a plain name and a subclass of Callback, not {name!r}, {callback!r}.")
    CALLBACKS.register(name, callback)
