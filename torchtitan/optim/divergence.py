"""Decides from the losses of a run whether it has diverged. It does no I/O, so every rank decides alike."""

import math
import statistics
from dataclasses import dataclass, field

BASELINE_STEPS = 100  # the number of healthy losses whose median is the baseline
MIN_BASELINE_STEPS = 20  # there is no baseline until this many are recorded


@dataclass
class LossHistory:
    """The recent healthy losses, and the streak of losses that are too high. Its fields are JSON values."""

    healthy: list[float] = field(default_factory=list)
    onset: int | None = None  # the first step of the streak
    streak: int = 0

    @property
    def baseline(self) -> float | None:
        return statistics.median(self.healthy) if len(self.healthy) >= MIN_BASELINE_STEPS else None

    def record(self, step: int, loss: float, margin: float) -> None:
        """A loss that is not finite is too high. A loss that is too high never moves the baseline."""
        baseline = self.baseline
        if math.isfinite(loss) and (baseline is None or loss <= baseline + margin):
            self.healthy = [*self.healthy, loss][-BASELINE_STEPS:]
            self.end_streak()
        elif baseline is not None:
            self.onset = self.onset or step
            self.streak += 1

    def end_streak(self) -> None:
        self.onset, self.streak = None, 0
