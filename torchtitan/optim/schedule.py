"""The learning rate: warm-up, a stable stretch, then decay."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchtitan.config.schema import LRSchedulerConfig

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


class Scheduler:
    """Sets one optimizer's rates. They follow from the step alone, so nothing can go stale at a resume."""

    def __init__(self, optimizer: "Optimizer", schedule: Schedule) -> None:
        self.groups, self.schedule = optimizer.param_groups, schedule
        self.peaks = [group["lr"] for group in self.groups]

    def prepare(self, step: int) -> None:
        for group, peak in zip(self.groups, self.peaks, strict=True):
            group["lr"] = peak * self.schedule.factor(step)


class SchedulerContainer:
    """One scheduler for each model part, saved as one entry whatever the number of parts."""

    def __init__(self, optimizers: Sequence["Optimizer"], schedule: Schedule) -> None:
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
