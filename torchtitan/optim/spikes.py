"""The threshold for `training.spike_sigma`: a step whose gradient norm exceeds it is a spike, and is skipped."""

import math
import statistics
from collections import deque
from typing import Any

WINDOW = 128  # the number of recent norms that set the threshold
WARMUP = 64  # there is no threshold until this many are recorded
# `record` caps each norm at the threshold. With a sigma under √3, the threshold then grows in shrinking increments, so
# it may never catch up with norms that have risen for good, and every later step would be skipped.
MIN_SAFE_SIGMA = 2


class SpikeLimit:
    """The mean of the recent gradient norms, plus `sigma` standard deviations.

    Norms are recorded even at a sigma of 0, so that a run that rolls back to turn skipping on has a threshold at once.
    """

    def __init__(self, sigma: float, norm_type: float) -> None:
        self.sigma = sigma
        self.norm_type = norm_type
        self.norms: deque[float] = deque(maxlen=WINDOW)

    def current(self) -> float:
        """The threshold for the next step, or inf if there is none."""
        if not self.sigma or len(self.norms) < WARMUP:
            return math.inf
        deviation = statistics.stdev(self.norms)
        if deviation == 0:  # equal norms give no scale, and a threshold at their mean could never rise
            return math.inf
        return statistics.fmean(self.norms) + self.sigma * deviation

    def record(self, norm: float) -> None:
        """Records min(norm, threshold).

        Raw spikes would inflate the threshold, and dropping them would stop it from following a real rise.
        """
        if math.isfinite(norm):
            self.norms.append(min(norm, self.current()))

    def state_dict(self) -> dict[str, Any]:
        return {"norms": list(self.norms), "norm_type": self.norm_type}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An empty state, or one of another norm type, resets the history."""
        is_comparable = state.get("norm_type") == self.norm_type
        self.norms = deque(state["norms"] if is_comparable else (), maxlen=WINDOW)
