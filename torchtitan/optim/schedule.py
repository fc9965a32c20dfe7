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
LengthOf = Callable[[int], int]  # the length of a schedule's first n steps: in tokens, or simply n

# Each falls from 1 to 0 as the decay's progress goes from 0 to 1.
_DECAY_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def _in_steps(steps: int) -> int:
    return steps


def warmup_stable_decay(
    step: int,
    warmup_steps: int,
    total_steps: int,
    decay_ratio: float | None,
    decay_type: str,
    min_lr_factor: float,
    length_of: LengthOf = _in_steps,
) -> float:
    """The built-in schedule, "wsd". The decay's first step uses the peak rate, and the one after its last the floor."""
    warmup, decay = _phase_lengths(warmup_steps, total_steps, decay_ratio, length_of)
    if step <= warmup:
        return step / warmup
    into_decay = length_of(step - 1) - (length_of(total_steps) - decay)
    if into_decay <= 0 or decay == 0:
        return 1.0
    progress = min(1.0, into_decay / decay)
    return min_lr_factor + (1 - min_lr_factor) * _DECAY_CURVES[decay_type](progress)


def _phase_lengths(
    warmup_steps: int, total_steps: int, decay_ratio: float | None, length_of: LengthOf
) -> tuple[int, int]:
    """The steps of warm-up, and the decay's length in the unit of `length_of`, both shortened to fit the schedule."""
    warmup, total = min(warmup_steps, total_steps), length_of(total_steps)
    after_warmup = total - length_of(warmup)
    return warmup, after_warmup if decay_ratio is None else min(round(total * decay_ratio), after_warmup)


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
    It may also take `tokens_seen`, the tokens before the step, and `total_tokens`, those of all `total_steps`.
    """
    SCHEDULES.register(name, _make_entry(factor, keys))


def build_schedule(config: Config, tokens_after: LengthOf = _in_steps) -> Schedule:
    """The configured schedule, with its arguments bound. `tokens_after(n)` counts the tokens of its first n steps."""
    name = config.lr_scheduler.name
    function, keys = SCHEDULES.lookup(name, "lr_scheduler.name")
    arguments = {
        argument: _total_steps(config) if key == "lr_scheduler.total_steps" else config.value_of(key)
        for argument, key in keys.items()
    }
    unbound = set(list(inspect.signature(function).parameters)[1:]) - keys.keys()
    if "total_tokens" in unbound:
        arguments["total_tokens"] = tokens_after(_total_steps(config))
    if function is warmup_stable_decay and config.training.batch_schedule:
        arguments["length_of"] = tokens_after

    def schedule(step: int) -> float:
        if not SCHEDULES.is_built_in(name):
            # The rate is also set after the last step, where a user's function need not be defined.
            step = min(step, config.training.steps)
        position = {"tokens_seen": tokens_after(step - 1)} if "tokens_seen" in unbound else {}
        factor = float(function(step, **arguments, **position))
        if not 0 <= factor < math.inf:
            raise UserError(f"The schedule {name} gives {factor} at step {step}. It must be finite and not negative.")
        return factor

    return schedule


def _total_steps(config: Config) -> int:
    return config.lr_scheduler.total_steps or config.training.steps


def schedule_notices(config: Config, tokens_after: LengthOf = _in_steps) -> Iterator[str]:
    """Warnings about [lr_scheduler] keys that are ignored, or that do not fit the length of the run."""
    section = config.lr_scheduler
    function, keys = SCHEDULES.lookup(section.name, "lr_scheduler.name")
    all_keys = [f"lr_scheduler.{field}" for field in LRSchedulerConfig.model_fields if field != "name"]
    if ignored := [key for key in all_keys if config.sets(key) and key not in keys.values()]:
        yield f"No effect with the schedule {section.name}: {', '.join(ignored)}."
    if function is not warmup_stable_decay:
        return

    total = _total_steps(config)
    length_of, unit = (tokens_after, "tokens") if config.training.batch_schedule else (_in_steps, "steps")
    warmup, decay = _phase_lengths(section.warmup_steps, total, section.decay_ratio, length_of)
    if warmup < section.warmup_steps:
        yield f"The warm-up of {section.warmup_steps} steps is cut to the schedule's {total}."
    if section.decay_ratio is not None and decay < (requested := round(length_of(total) * section.decay_ratio)):
        yield f"The decay of {requested} {unit} is cut to the {decay} that follow warm-up."
    if total < config.training.steps:
        final_factor = build_schedule(config, tokens_after)(total + 1)
        yield f"The schedule ends at step {total}; later steps use {final_factor:g} × the peak learning rate."


class SchedulerContainer:
    """Sets the learning rate of every parameter group of every model part.

    The rates follow from the step count and the schedule alone, so the count is the only state, whatever the layout.
    """

    def __init__(self, optimizers: Sequence["Optimizer"], schedule: Schedule) -> None:
        self.schedule = schedule
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._peak_lrs = [group["lr"] for group in self._groups]
        self._set_steps_done(0)

    def set_schedule(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._set_steps_done(self.steps_done)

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
