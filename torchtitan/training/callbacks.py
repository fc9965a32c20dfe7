"""Code that watches a run: it sees each step and each final gradient, adds metrics, and has saved state."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchtitan.config.schema import Config
from torchtitan.distributed.world import without_collectives
from torchtitan.errors import UserError
from torchtitan.metrics.record import BUILT_IN_FIELDS, StepRecord
from torchtitan.optim.layer_norms import LayerNorms
from torchtitan.optim.weight import Weight

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer


class Callback:
    """Every rank makes one. `before_step` and `after_step` come at the same points on all, and may use collectives."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def before_step(self, trainer: "Trainer", step: int) -> None:
        """The step's rates are set, and its batch is not yet read."""

    def on_gradient(self, weight: Weight, gradient: Tensor) -> None:
        """This rank's shard of a final gradient, before clipping: once a step, even if that is replayed.

        It is for reading only, and may be freed on return. With offload, this runs on the optimizer's thread.
        """

    def after_step(self, trainer: "Trainer", record: StepRecord) -> Mapping[str, float | Tensor] | None:
        """Returns metrics to log with the step, if any. Rank 0's are written."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values, under the same keys from the start. A key's value must be alike on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what state_dict returned. By default, its keys are the names of attributes."""
        for key, value in state.items():
            if not hasattr(self, key):
                raise UserError(f"{type(self).__name__} saves {key!r}, which is no attribute. Write load_state_dict.")
            setattr(self, key, value)


class NormsByLayer(Callback):
    """For metrics.layer_norms, on the steps that are logged."""

    norms: LayerNorms | None = None

    def before_step(self, trainer: "Trainer", step: int) -> None:
        self.norms = self.norms or LayerNorms(trainer.optimizers)
        self.is_watched = trainer.reporter.is_due(step) or step == trainer.config.steps
        self.norms.watch_updates(self.is_watched)

    def after_step(self, trainer: "Trainer", record: StepRecord) -> dict[str, float] | None:
        if record.skipped_listed or not (self.is_watched or record.skipped or trainer.was_stopped):
            return None
        assert self.norms
        kinds = {"grad_norm": self.norms.of_gradients(), "weight_norm": self.norms.of_weights()}
        if record.skipped and not record.partial:  # whatever stepped has been undone
            kinds["update_norm"] = dict.fromkeys(self.norms.layers, 0.0)
        elif self.is_watched:
            kinds["update_norm"] = self.norms.of_updates()
        return {f"{kind}/{layer}": norm for kind, norms in kinds.items() for layer, norm in norms.items()}


class Reporting(Callback):
    """Hands each step to the sinks. It comes last, so that it sees all metrics."""

    has_begun = False

    def after_step(self, trainer: "Trainer", record: StepRecord) -> None:
        if not self.has_begun:
            trainer.reporter.sinks += trainer.outputs.begin()
            self.has_begun = True
        trainer.reporter.step(record, trainer.loss_share, is_last=trainer.is_finished or trainer.was_stopped)


_CALLBACKS: dict[str, type[Callback]] = {}


def register_callback(name: str, callback: type[Callback]) -> None:
    """Every trainer that is built from now on has one. Its state is saved under the name."""
    if name in _CALLBACKS:
        raise UserError(f"There is a callback named {name} already.")
    if not name.isidentifier() or not (isinstance(callback, type) and issubclass(callback, Callback)):
        raise UserError(f"register_callback takes a plain name and a subclass of Callback, not {name!r}, {callback!r}.")
    _CALLBACKS[name] = callback


class Callbacks:
    """A run's callbacks, in the order in which they were registered."""

    def __init__(self, config: Config) -> None:
        first: dict[str, type[Callback]] = {"(layer norms)": NormsByLayer} if config.metrics.layer_norms else {}
        self.by_name = {name: kind(config) for name, kind in (first | _CALLBACKS | {"(reporting)": Reporting}).items()}
        self._watching = [each for each in self if type(each).on_gradient is not Callback.on_gradient]
        self._keys = {name: set(callback.state_dict()) for name, callback in self.by_name.items()}
        self.load_state_dict(self.state_dict())  # so that a fault shows now, and not at the first resume

    def __iter__(self) -> Iterator[Callback]:
        return iter(self.by_name.values())

    def on_gradient(self, weight: Weight, gradient: Tensor) -> None:
        for callback in self._watching:
            seen = gradient.data  # with a version counter of its own; a block's gradients are views that share one
            version = seen._version
            with without_collectives(
                "Ranks see different gradients, so add up in on_gradient and reduce in after_step."
            ):
                callback.on_gradient(weight, seen)
            if seen._version != version:
                raise UserError(
                    f"{type(callback).__name__} changed a gradient, which a replay would not repeat. To change "
                    "gradients, use register_route or register_optimizer."
                )

    def after_step(self, trainer: "Trainer", record: StepRecord) -> None:
        """Adds the callbacks' metrics to the record's."""
        for name, callback in self.by_name.items():
            for key, value in (callback.after_step(trainer, record) or {}).items():
                if key in record.metrics or key in BUILT_IN_FIELDS:
                    raise UserError(f"The callback {name} logs {key!r}, which is a metric already. Rename it.")
                record.metrics[key] = float(value)

    def state_dict(self) -> dict[str, Any]:
        states = {name: callback.state_dict() for name, callback in self.by_name.items()}
        for name, state in states.items():
            if changed := sorted(self._keys[name] ^ set(state)):
                raise UserError(
                    f"The callback {name} must have the same keys in state_dict from the start, so that a resume "
                    f"knows what to load, and {changed[0]!r} came or went. A JSON value may change its size."
                )
        return {f"{name}.{key}": value for name, state in states.items() for key, value in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, callback in self.by_name.items():
            callback.load_state_dict({key: state[f"{name}.{key}"] for key in self._keys[name]})
