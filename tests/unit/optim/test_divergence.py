"""The detector of automatic rollback, and the checkpoints that pruning keeps for it."""

import json
import math
import statistics
from dataclasses import asdict
from types import SimpleNamespace
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from torchtitan import load_config
from torchtitan.checkpoint import saver
from torchtitan.optim.divergence import LossHistory
from torchtitan.tools.check.storage import checkpoints_for_rollback

MARGIN = 0.5
calm = st.floats(2, 2 + MARGIN)
high = st.floats(2.01 + 2 * MARGIN, 100) | st.sampled_from([math.nan, math.inf])
anything = st.lists(st.floats(0, 4) | st.just(math.nan), min_size=15, max_size=160)


def history_of(losses):
    history = LossHistory()
    for step, loss in enumerate(losses, start=1):
        history.record(step, loss, MARGIN)
    return history


@given(st.lists(calm, min_size=20, max_size=150), st.lists(high, min_size=1, max_size=150))
def test_a_lasting_rise_is_one_streak_that_never_moves_the_baseline(before, after):
    history = history_of(before + after)
    assert (history.onset, history.streak) == (len(before) + 1, len(after))
    assert history.baseline == statistics.median(before[-100:])
    recovered = history_of([*before, *after, 2.0])
    assert (recovered.onset, recovered.streak) == (None, 0)


@given(st.lists(st.floats(0, 20), max_size=200))
def test_a_falling_loss_is_healthy(losses):
    losses.sort(reverse=True)
    assert history_of(losses) == LossHistory(losses[-100:])


@given(st.lists(calm, max_size=19), st.integers(1, 40))
def test_nothing_is_too_high_before_twenty_finite_losses(losses, non_finite):
    assert history_of([*losses, *[math.nan] * non_finite, 50.0]).streak == 0


@given(anything, st.data())
def test_it_resumes_from_json_at_any_step(losses, data):
    cut = data.draw(st.integers(0, len(losses)))
    resumed = LossHistory(**json.loads(json.dumps(asdict(history_of(losses[:cut])), allow_nan=False)))
    for step, loss in enumerate(losses[cut:], start=cut + 1):
        resumed.record(step, loss, MARGIN)
    assert resumed == history_of(losses)


class Steps(set):
    """As much of a storage as pruning uses."""

    def steps(self):
        return sorted(self, reverse=True)

    def checkpoint(self, step):
        return SimpleNamespace(path=step, exists=lambda name: True)

    def delete(self, step, names):
        self.remove(step)


@given(st.integers(1, 12), st.integers(0, 15), st.lists(st.integers(0, 11), min_size=5, max_size=20))
def test_pruning_keeps_what_a_rollback_needs_and_no_more_than_check_expects(interval, lead, streaks):
    flags = f"--checkpoint.enable --checkpoint.interval {interval} --rollback.max_attempts 1 --rollback.patience 12"
    most = max(2, checkpoints_for_rollback(load_config([*flags.split(), f"--rollback.lead={lead}"])))
    storage = Steps()
    with patch.object(saver.Manifest, "read"):
        for step, streak in enumerate((count for length in streaks for count in range(length + 1)), start=1):
            target = step - streak - lead
            if step % interval == 0:
                storage.add(step)
                saver.prune(storage, 2, step, target)
            assert target < interval or target // interval * interval in storage
            assert len(storage) <= most
