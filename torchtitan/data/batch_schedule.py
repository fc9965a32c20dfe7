"""The global batch size and the token count at every step of a run, as pure functions. Imports no torch.

Past steps come from the history of the mix, and later ones from training.batch_schedule. A run without a schedule is
treated as one whose schedule has a single entry.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from torchtitan.config.layout import Layout
from torchtitan.config.schema import BatchScheduleEntry
from torchtitan.data.mix_history import MixHistory


class Segment(NamedTuple):
    """Consecutive steps with one batch size. They end where the next segment starts."""

    steps_before: int
    tokens_before: int
    global_batch_size: int
    seq_len: int

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch_size * self.seq_len

    def tokens_after(self, step: int) -> int:
        return self.tokens_before + (step - self.steps_before) * self.tokens_per_step

    def step_reaching(self, tokens: int | Fraction) -> int:
        return self.steps_before + math.ceil(Fraction(tokens - self.tokens_before, self.tokens_per_step))


@dataclass(frozen=True)
class BatchSizes:
    """A run's segments, in order. The last one never ends, and the first also covers any step before it."""

    segments: tuple[Segment, ...]

    @staticmethod
    def of(
        schedule: Sequence[BatchScheduleEntry], layout: Layout, history: MixHistory, steps_done: int
    ) -> "BatchSizes":
        """`history` up to `steps_done`, and from there `schedule`, or the layout's batch size if that is empty."""
        tokens_done = history.consumed_tokens(steps_done)
        entries = [(entry.tokens, entry.global_batch_size) for entry in schedule] or [(0, layout.global_batch_size)]
        past = _past_segments(history, steps_done, tokens_done)
        return BatchSizes((*past, *_future_segments(entries, layout.seq_len, steps_done, tokens_done)))

    def _index_of(self, step: int) -> int:
        return max(0, bisect_left(self.segments, step, key=lambda segment: segment.steps_before) - 1)

    def at(self, step: int) -> int:
        """The global batch size of a step."""
        return self.segments[self._index_of(step)].global_batch_size

    def sizes_after(self, step: int) -> list[int]:
        """The distinct batch sizes of all later steps, in the order of their first use."""
        return list(dict.fromkeys(each.global_batch_size for each in self.segments[self._index_of(step + 1) :]))

    def tokens_after(self, step: int) -> int:
        """The tokens of steps 1 to `step`."""
        return self.segments[self._index_of(step + 1)].tokens_after(step)

    def tokens_since(self, origin: int) -> Callable[[int], int]:
        """`tokens_after` for a count of steps that starts after step `origin`, as that of a reset LR schedule does."""
        return lambda steps: self.tokens_after(origin + steps) - self.tokens_after(origin)

    def step_reaching(self, tokens: int | Fraction) -> int:
        """The first step after which the run has seen at least this many tokens."""
        index = max(0, bisect_left(self.segments, tokens, key=lambda segment: segment.tokens_before) - 1)
        return self.segments[index].step_reaching(tokens)

    def split(self, steps: range) -> list[tuple[range, Segment]]:
        """Divides consecutive steps among their segments."""
        segments = self.segments[self._index_of(steps.start) : self._index_of(steps.stop - 1) + 1] if steps else ()
        bounds = [steps.start, *(segment.steps_before + 1 for segment in segments[1:]), steps.stop]
        return list(zip(itertools.starmap(range, itertools.pairwise(bounds)), segments, strict=False))

    def flops_after(self, step: int, flops_per_token: Callable[[int], int]) -> int:
        """The FLOPs of steps 1 to `step`. `flops_per_token` takes the sequence length, which a resume may change."""
        segments = self.segments[: self._index_of(step) + 1]
        bounds = [0, *(segment.tokens_before for segment in segments[1:]), self.tokens_after(step)]
        parts = zip(segments, itertools.pairwise(bounds), strict=True)
        return sum((end - start) * flops_per_token(segment.seq_len) for segment, (start, end) in parts)


def _past_segments(history: MixHistory, step: int, tokens: int) -> list[Segment]:
    """Works backwards from `tokens` at `step`, because step numbers repeat in a run whose step count was reset."""
    segments = []
    for phase in reversed(history.phases):
        if phase.first_step <= step:
            tokens -= (step - phase.first_step + 1) * phase.global_batch_size * phase.seq_len
            step = phase.first_step - 1
            segments.append(Segment(step, tokens, phase.global_batch_size, phase.seq_len))
    if step and tokens:  # a history that comes from format 1 can start after step 1, so only their mean size is known
        seq_len = history.phases[0].seq_len
        segments.append(Segment(0, 0, max(1, tokens // (step * seq_len)), seq_len))
    return segments[::-1]


def _future_segments(entries: Sequence[tuple[int, int]], seq_len: int, step: int, tokens: int) -> list[Segment]:
    """`entries` are (tokens, batch size). One is left out if no step starts between its tokens and the next one's."""
    segments = []
    for (_, batch_size), (next_tokens, _) in itertools.pairwise(entries):
        if tokens < next_tokens:
            segment = Segment(step, tokens, batch_size, seq_len)
            segments.append(segment)
            step = segment.step_reaching(next_tokens)
            tokens = segment.tokens_after(step)
    return [*segments, Segment(step, tokens, entries[-1][1], seq_len)]
