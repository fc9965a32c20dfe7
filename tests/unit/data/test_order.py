import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.data.mixture import Mixture
from torchtitan.data.order import shuffled


@given(st.integers(1, 3000), st.integers(0, 10**9), st.text(max_size=5))
def test_each_pass_visits_every_sequence_once(count, number, key):
    positions = np.arange(number * count, (number + 1) * count)
    order = shuffled(positions, count, key)
    assert sorted(order) == list(range(count))
    assert (shuffled(positions[count // 2 :: 3], count, key) == order[count // 2 :: 3]).all()


def test_passes_and_seeds_are_unrelated_and_well_mixed():
    count = 10_000
    first, second = shuffled(np.arange(2 * count), count, "0").reshape(2, -1)
    orders = [np.arange(count), first, np.roll(first, 1), second, shuffled(np.arange(count), count, "1")]
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.04


def test_the_order_is_the_same_in_every_release_and_needs_no_table():
    assert shuffled(np.array([0, 1, 10**12 - 1]), 10**12, "0/0").tolist() == [689295393370, 726773201775, 221807641160]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(0, 500))
def test_a_mixture_keeps_its_shares_at_every_moment(weights, rows):
    mixture = Mixture([weight / 10 for weight in weights])
    sources, turns = mixture.locate(np.arange(rows))
    for index, (weight, taken) in enumerate(zip(weights, mixture.taken(rows), strict=True)):
        assert turns[sources == index].tolist() == list(range(taken))
        assert abs(taken - rows * weight / sum(weights)) <= len(weights) / 2
    assert mixture.taken(3 * sum(weights)) == [3 * weight for weight in weights]
