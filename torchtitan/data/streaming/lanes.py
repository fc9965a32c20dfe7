"""Which lane of a stream fills which row, so that lanes advance evenly and a reader follows few of them."""

import math

import numpy as np

from torchtitan.data.sequences import RowPattern, SourceRows

_MAX_CHECKED_ROWS = 1 << 20


class Lanes:
    """Assigns lanes to rows. They lie side by side over a step's rows, and several over one row take turns at it.

    They lie over the whole batch where that is even, as it is for a stream alone. Otherwise they lie over only
    the rows that the stream fills in that step.
    """

    def __init__(self, count: int, pattern: RowPattern) -> None:
        self.count, self.pattern = count, pattern
        # After this many steps the stream has the same rows again.
        self._period = len(pattern.fills) // math.gcd(len(pattern.fills), pattern.batch_size)
        self.span_the_batch = bool(pattern.fills.all()) or self._is_even_over_the_batch()

    def _over_the_batch(self, rows: np.ndarray, position: np.ndarray | int) -> np.ndarray:
        size = self.pattern.batch_size
        return (rows * self.count + position // size % self.count) // size

    def _is_even_over_the_batch(self) -> bool:
        """Tries one whole cycle. No lane may stray further from its share than in a stream alone."""
        fills, size = self.pattern.fills, self.pattern.batch_size
        cycle = math.lcm(self._period, self.count) * size
        if cycle > _MAX_CHECKED_ROWS:
            return False
        steps, rows = np.divmod(np.flatnonzero(np.resize(fills, cycle)), size)
        lanes = self._over_the_batch(rows, self.pattern.position + steps * size)
        if np.ptp(np.bincount(lanes, minlength=self.count)):
            return False
        turns = np.argsort(lanes, kind="stable").reshape(self.count, -1)
        lateness = turns - np.arange(turns.shape[1]) * self.count
        return bool(np.ptp(lateness, axis=1).max() <= min(size, self.count) * self.count + size)

    def deal(self, draw: SourceRows, rounds: dict[str, int]) -> list[int]:
        """The lane of each of the draw's rows. `rounds` has the next turn for each number of rows, and moves on."""
        filled = len(draw.rows)
        if self.span_the_batch or not filled:
            return self._over_the_batch(draw.rows, draw.position).tolist()
        turn = rounds.get(str(filled), 0)
        rounds[str(filled)] = (turn + 1) % self.count
        return ((np.arange(filled) * self.count + turn) // filled).tolist()

    def feeding(self, rows: range) -> list[int]:
        """The lanes that a reader of these rows must follow. Every lane has a reader."""
        fills, size = self.pattern.fills, self.pattern.batch_size
        if not rows:
            return []
        if self.span_the_batch:
            return list(range(rows.start * self.count // size, (rows.stop * self.count - 1) // size + 1))
        within_period = np.concatenate([[0], np.cumsum(fills)])

        def filled_before(row: int) -> np.ndarray:
            periods, offsets = np.divmod(np.arange(self._period) * size + row, len(fills))
            return periods * within_period[-1] + within_period[offsets]

        earlier = filled_before(0)
        # For each step of the period: the stream's rows before the reader's, up to their end, and in all.
        start, stop, filled = (filled_before(row) - earlier for row in (rows.start, rows.stop, size))
        start, stop, filled = (counts[start < stop] for counts in (start, stop, filled))
        opened = np.bincount(start * self.count // filled, minlength=self.count + 1)
        closed = np.bincount((stop * self.count - 1) // filled + 1, minlength=self.count + 1)
        return np.flatnonzero(np.cumsum(opened - closed)).tolist()
