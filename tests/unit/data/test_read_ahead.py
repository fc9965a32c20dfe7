import threading

import pytest

from torchtitan.data.read_ahead import ReadAhead
from torchtitan.utils.threads import map_concurrently


@pytest.mark.timeout(60)
def test_the_samples_of_this_call_and_the_next_are_read_together_and_once():
    all_started, read = threading.Barrier(4), []

    def sample(index):
        read.append(index)
        all_started.wait(30)
        return -index

    ahead = ReadAhead(sample)
    assert ahead.take([1, 2, 1], upcoming=[3, 4]) == [-1, -2, -1]
    assert ahead.take([4, 3], upcoming=[]) == [-4, -3]
    assert sorted(read) == [1, 2, 3, 4]


def test_an_error_waits_until_its_sample_is_taken():
    ahead = ReadAhead(lambda index: 6 // index)
    assert ahead.take([1], upcoming=[0, 2]) == [6]
    assert ahead.take([2, 3], upcoming=[0]) == [3, 2]  # 3 was not expected
    with pytest.raises(ZeroDivisionError):
        ahead.take([0], upcoming=[])


def test_concurrent_calls_keep_their_order_and_raise_the_first_error():
    assert map_concurrently(str, range(100)) == list(map(str, range(100)))
    with pytest.raises(ValueError, match="'a'"):
        map_concurrently(int, ["1", "a", "b"])
