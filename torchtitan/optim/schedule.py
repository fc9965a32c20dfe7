"""Learning-rate schedules: pure functions from the step, counted from 1, to a factor on the peak learning rate."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torchtitan.config.schema import Config, LRSchedulerConfig
from torchtitan.errors import UserError
from torchtitan.utils.plugins import Registry

if TYPE_CHECKING:
    from torch.optim import Optimizer

Schedule = Callable[[int], float]

# Each falls from 1 to 0 as the decay's progress goes from 0 to 1.
_DECAY_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def warmup_stable_decay(
    step: int, warmup_steps: int, total_steps: int, decay_ratio: float | None, decay_type: str, min_lr_factor: float
) -> float:
    """The built-in schedule, "wsd". The decay's first step uses the peak rate, and the one after its last the floor."""
    warmup, decay = _phase_lengths(warmup_steps, total_steps, decay_ratio)
    if step <= warmup:
        return step / warmup
    steps_into_decay = step - (total_steps + 1 - decay)
    if steps_into_decay <= 0 or decay == 0:
        return 1.0
    progress = min(1.0, steps_into_decay / decay)
    return min_lr_factor + (1 - min_lr_factor) * _DECAY_CURVES[decay_type](progress)


def _phase_lengths(warmup_steps: int, total_steps: int, decay_ratio: float | None) -> tuple[int, int]:
    """The steps of warm-up and of decay, shortened to fit the schedule."""
    warmup = min(warmup_steps, total_steps)
    after_warmup = total_steps - warmup
    return warmup, after_warmup if decay_ratio is None else min(round(total_steps * decay_ratio), after_warmup)


class _Entry(NamedTuple):
    function: Callable[..., float]
    keys: dict[str, str]  # the config key that supplies each of the function's arguments after the step


def _make_entry(function: Callable[..., float], keys: dict[str, str]) -> _Entry:
    arguments = list(inspect.signature(function).parameters)[1:]
    by_name = {name: f"lr_scheduler.{name}" for name in arguments if name in LRSchedulerConfig.model_fields}
    return _Entry(function, by_name | keys)


SCHEDULES = Registry("schedule", {"wsd": _make_entry(warmup_stable_decay, {})})


def register_schedule(name: str, factor: Callable[..., float], **keys: str) -> None:
    """Lets `lr_scheduler.name` name the function `factor(step, ...)`.

    Its other arguments get the [lr_scheduler] keys of their names, or those that `keys` gives, as in power="my.power".
    """
    SCHEDULES.register(name, _make_entry(factor, keys))


def build_schedule(config: Config) -> Schedule:
    """The configured schedule, with its arguments bound."""
    name = config.lr_scheduler.name
    function, keys = SCHEDULES.lookup(name, "lr_scheduler.name")
    arguments = {
        argument: _total_steps(config) if key == "lr_scheduler.total_steps" else config.value_of(key)
        for argument, key in keys.items()
    }

    def schedule(step: int) -> float:
        if not SCHEDULES.is_built_in(name):
            # The rate is also set after the last step, where a user's function need not be defined.
            step = min(step, config.training.steps)
        factor = float(function(step, **arguments))
        if not 0 <= factor < math.inf:
            raise UserError(f"The schedule {name} gives {factor} at step {step}. It must be finite and not negative.")
        return factor

    return schedule


def _total_steps(config: Config) -> int:
    return config.lr_scheduler.total_steps or config.training.steps


def schedule_notices(config: Config) -> Iterator[str]:
    """Warnings about [lr_scheduler] keys that are ignored, or that do not fit the length of the run."""
    section = config.lr_scheduler
    function, keys = SCHEDULES.lookup(section.name, "lr_scheduler.name")
    all_keys = [f"lr_scheduler.{field}" for field in LRSchedulerConfig.model_fields if field != "name"]
    if ignored := [key for key in all_keys if config.sets(key) and key not in keys.values()]:
        yield f"No effect with the schedule {section.name}: {', '.join(ignored)}."
    if function is not warmup_stable_decay:
        return

    total = _total_steps(config)
    warmup, decay = _phase_lengths(section.warmup_steps, total, section.decay_ratio)
    if warmup < section.warmup_steps:
        yield f"The warm-up of {section.warmup_steps} steps is cut to the schedule's {total}."
    if section.decay_ratio is not None and decay < (requested := round(total * section.decay_ratio)):
        yield f"The decay of {requested} steps is cut to the {decay} that follow warm-up."
    if total < config.training.steps:
        final_factor = build_schedule(config)(total + 1)
        yield f"The schedule ends at step {total}; later steps use {final_factor:g} × the peak learning rate."


class SchedulerContainer:
    """Sets the learning rate of every parameter group of every model part.

    The rates follow from the step count and the config alone, so the count is the only state, whatever the layout.
    """

    def __init__(self, optimizers: Sequence["Optimizer"], schedule: Schedule) -> None:
        self.schedule = schedule
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._peak_lrs = [group["lr"] for group in self._groups]
        self._set_steps_done(0)

    def step(self) -> None:
        self._set_steps_done(self.steps_done + 1)

    def _set_steps_done(self, steps_done: int) -> None:
        self.steps_done = steps_done
        factor = self.schedule(steps_done + 1)
        for group, peak_lr in zip(self._groups, self._peak_lrs, strict=True):
            group["lr"] = peak_lr * factor

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.steps_done}  # the key of torch's LRScheduler

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An empty state restarts the schedule."""
        self._set_steps_done(state.get("last_epoch", 0))
