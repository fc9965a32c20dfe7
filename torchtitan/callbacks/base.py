"""Code that watches a run: it sees each step and each final gradient, adds metrics, and has saved state."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan.checkpoint.restore import CALLBACKS_ENTRY
from torchtitan.checkpoint.state import SavedTensors
from torchtitan.checkpoint.values import checksum, flatten_value, read_values
from torchtitan.config.schema import Config
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.shards import local_ranges
from torchtitan.distributed.world import without_collectives
from torchtitan.errors import UserError
from torchtitan.metrics.record import BUILT_IN_FIELDS, StepRecord, ValidationRecord
from torchtitan.optim.layer_norms import LayerNorms
from torchtitan.optim.weight import Weight
from torchtitan.utils.log import logger

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer


class Callback:
    """Every rank makes one. All hooks but `on_gradient` come at the same points on all, and may use collectives."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def on_build(self, trainer: "Trainer") -> None:
        """The model's weights are initialized or loaded, and this callback's state is about to be. Make it here."""

    def before_run(self, trainer: "Trainer") -> None:
        """All state is loaded, and the first step of this start comes next."""

    def before_step(self, trainer: "Trainer", step: int) -> None:
        """The step's rates are set, and its batch is not yet read."""

    def on_gradient(self, weight: Weight, gradient: Tensor) -> None:
        """This rank's shard of a final gradient, before clipping: once a step, even if that is replayed.

        It is for reading only, and may be freed on return. With offload, this runs on the optimizer's thread.
        """

    def after_step(self, trainer: "Trainer", record: StepRecord) -> Mapping[str, float | Tensor] | None:
        """Returns metrics to log with the step, if any. Rank 0's are written."""
        return None

    def before_save(self, trainer: "Trainer") -> None:
        """A checkpoint of the latest step is about to be written."""

    def before_validation(self, trainer: "Trainer") -> None:
        """Validation scores the weights as this hook leaves them. Any checkpoint of the step has been taken."""

    def after_validation(self, trainer: "Trainer", record: ValidationRecord) -> None:
        """Where `before_validation` changed the weights, this puts them back."""

    def after_run(self, trainer: "Trainer") -> None:
        """The run has finished or was asked to stop, and its last checkpoint is written. Not after an idle start."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values, nested at will, under the same keys from the start.

        A DTensor is saved by shards, and resumes in any layout. Anything else must be equal on the ranks that have it.
        """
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
        self.by_name = {name: kind(config) for name, kind in (first | _CALLBACKS).items()}
        self._watching = [each for each in self if type(each).on_gradient is not Callback.on_gradient]
        self._keys: dict[str, set[str]] = {}
        self._sharded_at_build: set[str] = set()

    def attach(self, trainer: "Trainer", saved: SavedTensors | None) -> None:
        """Lets the callbacks make their state, and loads it from the checkpoint that the run resumes. Collective."""
        for name, callback in self.by_name.items():
            callback.on_build(trainer)
            state = callback.state_dict()
            self._keys[name] = set(state)
            callback.load_state_dict(state)  # so that an error shows now, and not at the first resume
        self._sharded_at_build = {key for key, value in self.state_dict().items() if isinstance(value, DTensor)}
        if saved is not None:
            trainer.world.host.on_all(lambda: self._load(saved))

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
        """Flat, with each callback's name before its keys."""
        flat: dict[str, Any] = {}
        for name, callback in self.by_name.items():
            state = callback.state_dict()
            if changed := sorted(self._keys[name] ^ set(state)):
                raise UserError(
                    f"The callback {name} must have the same keys in state_dict from the start, so that a resume "
                    f"knows what to load, and {changed[0]!r} came or went. A value may change its type and size."
                )
            for key, value in state.items():
                flat |= flatten_value(f"{name}.{key}", value)
        return flat

    def check_state(self, host: HostGroup) -> None:
        """Refuses state that would not come back from a checkpoint as it is. Collective."""
        if not _CALLBACKS:
            return

        def checksums() -> dict[tuple[str, str], int]:
            """By the key, and by the part of its value that this rank holds."""
            state = self.state_dict()
            sharded = {key for key, value in state.items() if isinstance(value, DTensor)}
            if late := sorted(sharded - self._sharded_at_build):
                raise UserError(f"The callback state {late[0]} is sharded, so a resume needs it made in on_build.")
            return {
                (key, str(local_ranges(value)) if key in sharded else ""): checksum(value)
                for key, value in state.items()
            }

        first_seen: dict[tuple[str, str], int] = {}
        for rank, own in enumerate(host.on_all(checksums)):
            for (key, part), value in own.items():
                if first_seen.setdefault((key, part), value) != value:
                    raise UserError(
                        f"The callback state {key.partition('#')[0]} differs on rank {rank}, and a checkpoint holds "
                        "one copy. Reduce it over the ranks, as with trainer.world.sum; or shard it as a weight is, "
                        "under that weight's name."
                    )

    def _load(self, saved: SavedTensors) -> None:
        """A key that the checkpoint lacks keeps its value, as with a new callback."""
        for name, callback in self.by_name.items():
            state, prefix = callback.state_dict(), f"{CALLBACKS_ENTRY}.{name}."
            found = {key: value for key, value in state.items() if f"{prefix}{key}" in saved.entries}
            if saved.keys_under(prefix):  # also on a stage that has none of them, as it may use collectives
                callback.load_state_dict(state | read_values(saved, prefix, found))
            elif state:
                logger.info(f"The checkpoint has no history for the callback {name}, so it starts without one")
