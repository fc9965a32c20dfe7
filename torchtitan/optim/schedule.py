"""The learning rate: a pure function of the step. The built-in one is warm-up, a stable stretch, then decay."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchtitan.config.schema import Config, LRSchedulerConfig
from torchtitan.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from torch.optim import Optimizer

_CURVES = {
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


@dataclass(frozen=True)
class Schedule:
    config: LRSchedulerConfig
    training_steps: int

    @property
    def total(self) -> int:
        return self.config.total_steps or self.training_steps

    @property
    def warmup(self) -> int:
        return min(self.config.warmup_steps, self.total)

    @property
    def asked_decay(self) -> int:
        ratio = self.config.decay_ratio
        return self.total - self.warmup if ratio is None else round(self.total * ratio)

    @property
    def decay(self) -> int:
        return min(self.asked_decay, self.total - self.warmup)

    def factor(self, step: int) -> float:
        """The share of the peak rate that a step uses. Steps count from 1."""
        if step <= self.warmup:
            return step / self.warmup
        past_peak = step - (self.total + 1 - self.decay)
        if past_peak <= 0 or self.decay == 0:
            return 1.0
        floor = self.config.min_lr_factor
        return floor + (1 - floor) * _CURVES[self.config.decay_type](min(1.0, past_peak / self.decay))

    def notices(self) -> Iterator[str]:
        if self.warmup < self.config.warmup_steps:
            yield f"The warm-up of {self.config.warmup_steps} steps is cut to the schedule's {self.total}."
        if self.decay < self.asked_decay:
            yield f"The decay of {self.asked_decay} steps is cut to the {self.decay} that follow warm-up."
        if self.total < self.training_steps:
            last = self.factor(self.total + 1)
            yield f"The schedule ends at step {self.total}; later steps use {last:g} × the peak rate."


_REGISTERED: dict[str, tuple[Callable[..., float], dict[str, str]]] = {}


def register_schedule(name: str, factor: Callable[..., float], **keys: str) -> None:
    """`factor(step, ...)` is the share of the peak rate, and `lr_scheduler.name` can then name it.

    Its other arguments get the [lr_scheduler] keys of their names, or those that `keys` gives, as in power="my.power".
    """
    if name == "wsd" or name in _REGISTERED:
        raise UserError(f"There is a schedule named {name} already.")
    arguments = list(inspect.signature(factor).parameters)[1:]
    own = {argument: f"lr_scheduler.{argument}" for argument in arguments if argument in LRSchedulerConfig.model_fields}
    _REGISTERED[name] = factor, own | keys


class RegisteredSchedule:
    def __init__(self, config: Config) -> None:
        self.name, self.last_step = config.lr_scheduler.name, config.training.steps
        self.function, keys = _REGISTERED[self.name]
        values = config.with_values(
            {"lr_scheduler.total_steps": config.lr_scheduler.total_steps or config.training.steps}
        )
        self.arguments = {argument: values.value_of(key) for argument, key in keys.items()}
        offered = (f"lr_scheduler.{field}" for field in LRSchedulerConfig.model_fields if field != "name")
        self.unread = [key for key in offered if config.sets(key) and key not in keys.values()]

    def factor(self, step: int) -> float:
        factor = float(self.function(min(step, self.last_step), **self.arguments))
        if not 0 <= factor < math.inf:
            raise UserError(
                f"The schedule {self.name} gives {factor} at step {step}. It must be finite and not negative."
            )
        return factor

    def notices(self) -> Iterator[str]:
        if self.unread:
            yield f"No effect with the schedule {self.name}: {', '.join(self.unread)}."


def make_schedule(config: Config) -> Schedule | RegisteredSchedule:
    name, names = config.lr_scheduler.name, ["wsd", *_REGISTERED]
    if name not in names:
        raise UserError(f"lr_scheduler.name takes {', '.join(names)}, not {name!r}.{did_you_mean(name, names)}")
    return Schedule(config.lr_scheduler, config.training.steps) if name == "wsd" else RegisteredSchedule(config)


class Scheduler:
    """Sets one optimizer's rates. They follow from the step alone, so nothing can go stale at a resume."""

    def __init__(self, optimizer: "Optimizer", schedule: Schedule | RegisteredSchedule) -> None:
        self.groups, self.schedule = optimizer.param_groups, schedule
        self.peaks = [group["lr"] for group in self.groups]

    def prepare(self, step: int) -> None:
        for group, peak in zip(self.groups, self.peaks, strict=True):
            group["lr"] = peak * self.schedule.factor(step)


class SchedulerContainer:
    """One scheduler for each model part, saved as one entry whatever the number of parts."""

    def __init__(self, optimizers: Sequence["Optimizer"], schedule: Schedule | RegisteredSchedule) -> None:
        self.schedulers = [Scheduler(optimizer, schedule) for optimizer in optimizers]
        self._move_to(0)

    def step(self) -> None:
        self._move_to(self.steps_done + 1)

    def _move_to(self, steps_done: int) -> None:
        self.steps_done = steps_done
        for scheduler in self.schedulers:
            scheduler.prepare(steps_done + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.steps_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._move_to(state["last_epoch"])
