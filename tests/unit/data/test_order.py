import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.data.order import MixPattern, integer_weights, shuffled


@given(st.integers(1, 3000), st.integers(0, 10**9), st.text(max_size=5))
def test_each_epoch_visits_every_sample_once(count, number, key):
    positions = np.arange(number * count, (number + 1) * count)
    order = shuffled(positions, count, key)
    assert sorted(order) == list(range(count))
    assert (shuffled(positions[count // 2 :: 3], count, key) == order[count // 2 :: 3]).all()


def test_epochs_and_seeds_are_unrelated_and_well_mixed():
    count = 10_000
    first, second = shuffled(np.arange(2 * count), count, "0").reshape(2, -1)
    orders = [np.arange(count), first, np.roll(first, 1), second, shuffled(np.arange(count), count, "1")]
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.04


def test_the_order_is_the_same_in_every_release_and_needs_no_table():
    assert shuffled(np.array([0, 1, 10**12 - 1]), 10**12, "0/0").tolist() == [689295393370, 726773201775, 221807641160]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(0, 500))
def test_every_prefix_of_the_mix_pattern_has_the_configured_shares(weights, rows):
    pattern = MixPattern(integer_weights([weight / 10 for weight in weights]))
    source_indices, sample_indices = pattern.locate(np.arange(rows))
    for index, (weight, count) in enumerate(zip(weights, pattern.counts_before(rows), strict=True)):
        assert sample_indices[source_indices == index].tolist() == list(range(count))
        assert abs(count - rows * weight / sum(weights)) <= len(weights) / 2
    assert pattern.counts_before(3 * sum(weights)).tolist() == [3 * weight for weight in weights]
