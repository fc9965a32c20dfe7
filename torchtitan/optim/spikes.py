"""The recent gradient norms, and the limit past which a step is a spike."""

import math
import statistics
from collections import deque
from typing import Any

WINDOW, WARMUP = 128, 64
LEAST_SAFE_SIGMA = 2  # under √3, capped norms lift the limit ever less, so it may never reach a lasting rise


class SpikeLimit:
    """It keeps the norms even at a sigma of 0, so that a run which goes back to turn it on has a limit at once."""

    def __init__(self, sigma: float, norm_type: float) -> None:
        self.sigma, self.norm_type = sigma, norm_type
        self.norms: deque[float] = deque(maxlen=WINDOW)

    def current(self) -> float:
        """For the coming step; inf where there is none."""
        if not self.sigma or len(self.norms) < WARMUP:
            return math.inf
        # Equal norms give no scale, and a limit at their mean could never rise.
        return statistics.fmean(self.norms) + self.sigma * (statistics.stdev(self.norms) or math.inf)

    def enter(self, norm: float) -> None:
        """A spike enters at the limit. Whole, a few would lift it over themselves; left out, no rise would pass."""
        if math.isfinite(norm):
            self.norms.append(min(norm, self.current()))

    def state_dict(self) -> dict[str, Any]:
        return {"norms": list(self.norms), "norm_type": self.norm_type}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.norms = deque(state["norms"] if state["norm_type"] == self.norm_type else (), maxlen=WINDOW)
