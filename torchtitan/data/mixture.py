"""Which source each row comes from. The shares are exact, and any position is reached at once."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from torchtitan.errors import UserError

MAX_PERIOD = 1_000_000


class Mixture:
    """A repeating pattern, in which each source's turns are spread evenly."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._lay_out(_whole_counts(weights))

    @classmethod
    def of_counts(cls, counts: Sequence[int]) -> "Mixture":
        """The mixture that had these `counts`. As weights, they could be rounded a second time."""
        mixture = cls.__new__(cls)
        mixture._lay_out(counts)
        return mixture

    def _lay_out(self, counts: Sequence[int]) -> None:
        self.counts = np.array(counts)
        sources = np.repeat(np.arange(len(counts)), self.counts)
        turns = np.concatenate([np.arange(count) for count in self.counts])
        order = np.argsort((turns + 0.5) / self.counts[sources], kind="stable")
        self._sources, self._turns = sources[order], turns[order]

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For rows counted from the start of the pattern: their sources, and how many each had given before."""
        periods, offsets = np.divmod(rows, len(self._sources))
        sources = self._sources[offsets]
        return sources, periods * self.counts[sources] + self._turns[offsets]

    def taken(self, rows: int) -> list[int]:
        """How many of the first rows each source gave."""
        periods, offset = divmod(rows, len(self._sources))
        started = np.bincount(self._sources[:offset], minlength=len(self.counts))
        return (periods * self.counts + started).tolist()


def _whole_counts(weights: Sequence[float]) -> list[int]:
    exact = [Fraction(str(weight)) for weight in weights]  # as written: 0.1 is one tenth
    shares = [weight / sum(exact) for weight in exact]
    period = min(MAX_PERIOD, math.lcm(*(share.denominator for share in shares)))
    counts = [round(share * period) for share in shares]
    if 0 in counts:
        raise UserError(f"training.sources: a weight under 1/{MAX_PERIOD:,} of the total would never be drawn.")
    return counts
