"""Holds a run's callbacks: calls the hooks whose results need checking, and saves and loads their state."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan.callbacks.base import CALLBACKS, Callback
from torchtitan.callbacks.ema import EmaCallback
from torchtitan.callbacks.layer_norms import LayerNormsCallback
from torchtitan.callbacks.rollback import RollbackCallback
from torchtitan.checkpoint.nested_state import checksum, flatten_value, read_values
from torchtitan.checkpoint.restore import CALLBACKS_ENTRY
from torchtitan.checkpoint.state import CheckpointReader
from torchtitan.config.schema import Config
from torchtitan.distributed.host import HostGroup
from torchtitan.distributed.shards import local_ranges
from torchtitan.distributed.world import forbid_collectives
from torchtitan.errors import UserError
from torchtitan.metrics.record import BUILT_IN_FIELDS, StepRecord, ValidationRecord
from torchtitan.optim.weight import Weight
from torchtitan.utils.log import logger

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer


def built_in_callbacks(config: Config) -> dict[str, type[Callback]]:
    """The ones that the configuration turns on. Their names are not identifiers, so no user's name can clash."""
    callbacks: dict[str, type[Callback]] = {}
    if config.metrics.layer_norms:
        callbacks["(layer norms)"] = LayerNormsCallback
    if config.ema.decay:
        callbacks["(ema)"] = EmaCallback
    if config.rollback.max_attempts:
        callbacks["(rollback)"] = RollbackCallback
    return callbacks


class CallbackManager:
    """Iterating gives the built-in callbacks, and then the registered ones in the order of their registration."""

    def __init__(self, config: Config) -> None:
        classes = built_in_callbacks(config) | CALLBACKS
        self.by_name = {name: callback_class(config) for name, callback_class in classes.items()}
        self._gradient_readers = [each for each in self if type(each).on_gradient is not Callback.on_gradient]
        self._keys_at_build: dict[str, set[str]] = {}
        self._sharded_at_build: set[str] = set()

    def __iter__(self) -> Iterator[Callback]:
        return iter(self.by_name.values())

    def on_build(self, trainer: "Trainer") -> None:
        for name, callback in self.by_name.items():
            callback.on_build(trainer)
            state = callback.state_dict()
            self._keys_at_build[name] = set(state)
            callback.load_state_dict(state)  # so that a bug in it shows now, and not at the first resume
        self._sharded_at_build = _sharded_keys(self.state_dict())

    def on_gradient(self, weight: Weight, gradient: Tensor) -> None:
        for callback in self._gradient_readers:
            # A block's gradients are views that share one version counter. `.data` has a counter of its own.
            alias = gradient.data
            version = alias._version
            with forbid_collectives(
                "Ranks see different gradients, so add up in on_gradient and reduce in after_step."
            ):
                callback.on_gradient(weight, alias)
            if alias._version != version:
                raise UserError(
                    f"{type(callback).__name__} changed a gradient, which a replay would not repeat. To change "
                    "gradients, use register_route or register_optimizer."
                )

    def after_step(self, trainer: "Trainer", record: StepRecord) -> None:
        """Adds the metrics that the callbacks return to `record.metrics`."""
        for name, callback in self.by_name.items():
            _add_metrics(record.metrics, callback.after_step(trainer, record), name)

    def after_validation(self, trainer: "Trainer", record: ValidationRecord) -> None:
        """Adds the metrics that the callbacks return to `record.metrics`."""
        for name, callback in self.by_name.items():
            _add_metrics(record.metrics, callback.after_validation(trainer, record), name)

    def state_dict(self) -> dict[str, Any]:
        """The state of all callbacks as one flat dictionary, with each callback's name before its keys."""
        flat: dict[str, Any] = {}
        for name, callback in self.by_name.items():
            state = callback.state_dict()
            if changed := sorted(self._keys_at_build[name] ^ set(state)):
                raise UserError(
                    f"The callback {name} must have the same keys in state_dict from the start, so that a resume "
                    f"knows what to load, and {changed[0]!r} came or went. A value may change its type and size."
                )
            for key, value in state.items():
                flat |= flatten_value(f"{name}.{key}", value)
        return flat

    def load_from(self, checkpoint: CheckpointReader | None, host: HostGroup) -> None:
        """Load the callbacks' state, if the run resumes from a checkpoint. Collective."""
        if checkpoint is not None:
            host.on_all_ranks(lambda: self._load(checkpoint))

    def _load(self, checkpoint: CheckpointReader) -> None:
        """A key that the checkpoint lacks keeps its current value, so a callback can be added at a resume."""
        for name, callback in self.by_name.items():
            state = callback.state_dict()
            prefix = f"{CALLBACKS_ENTRY}.{name}."
            if checkpoint.keys_under(prefix):
                # Also on a pipeline rank that has none of the saved keys, as load_state_dict may use collectives.
                found = {key: value for key, value in state.items() if f"{prefix}{key}" in checkpoint.entries}
                callback.load_state_dict(state | read_values(checkpoint, prefix, found))
            elif state:
                logger.info(f"The checkpoint has no state for the callback {name}, so it keeps its initial state")

    def check_state(self, host: HostGroup) -> None:
        """Refuse state that a checkpoint would not restore as it is now. Collective."""
        if not self.by_name:
            return
        first_checksums: dict[tuple[str, str], int] = {}
        for rank, checksums in enumerate(host.on_all_ranks(self._checksums)):
            for (key, shard), value in checksums.items():
                if first_checksums.setdefault((key, shard), value) != value:
                    raise UserError(
                        f"The callback state {key.partition('#')[0]} differs on rank {rank}, and a checkpoint holds "
                        "one copy. Reduce it over the ranks, as with trainer.world.sum; or shard it as a weight is, "
                        "under that weight's name."
                    )

    def _checksums(self) -> dict[tuple[str, str], int]:
        """A checksum for each key and shard that this rank holds. The shard is "" for a value that is not sharded."""
        state = self.state_dict()
        sharded = _sharded_keys(state)
        if late := sorted(sharded - self._sharded_at_build):
            raise UserError(f"The callback state {late[0]} is sharded, so a resume needs it made in on_build.")
        return {
            (key, str(local_ranges(value)) if key in sharded else ""): checksum(value) for key, value in state.items()
        }


def _add_metrics(metrics: dict[str, float], added: Mapping[str, float | Tensor] | None, callback_name: str) -> None:
    for key, value in (added or {}).items():
        if key in metrics or key in BUILT_IN_FIELDS:
            raise UserError(f"The callback {callback_name} logs {key!r}, which is a metric already. Rename it.")
        metrics[key] = float(value)


def _sharded_keys(state: dict[str, Any]) -> set[str]:
    return {key for key, value in state.items() if isinstance(value, DTensor)}
