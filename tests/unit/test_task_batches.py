import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.batch import IGNORED_LABEL
from torchtitan.tasks.batches import BatchShapes, Request, make_batches

# With two token ids, many requests have the same input.
REQUESTS = st.lists(st.integers(1, 2), min_size=2, max_size=25).flatmap(
    lambda tokens: st.builds(Request, st.just(np.array(tokens)), st.integers(1, len(tokens) - 1))
)
SHAPES = st.builds(BatchShapes, st.integers(1, 3), st.just(24), st.sampled_from([1, 4]), st.sampled_from([None, 1, 3]))


@given(st.lists(REQUESTS, min_size=1, max_size=30), SHAPES, st.integers(1, 3))
def test_each_target_is_scored_once_after_its_context_in_the_same_shapes_on_all_ranks(requests, shapes, ranks):
    batches = make_batches(requests, shapes, ranks)
    sizes = [batch.inputs.shape for batch in batches[0]]
    assert all([batch.inputs.shape for batch in own] == sizes for own in batches)
    assert all(rows * length <= shapes.rows * 24 and length % shapes.length_multiple == 0 for rows, length in sizes)
    assert shapes.max_shapes is None or len(set(sizes)) <= shapes.max_shapes

    scored, n_rows = [], 0
    for inputs, slots, targets, owners in (batch for own in batches for batch in own):
        n_rows += inputs.any(1).sum()
        for row, position in np.argwhere(slots != IGNORED_LABEL):
            pairs = zip(owners[slots[row, position]], targets[slots[row, position]], strict=True)
            scored += [(owner, *inputs[row, : position + 1], token) for owner, token in pairs if token != IGNORED_LABEL]
    expected = [
        (index, *tokens[: len(tokens) - back]) for index, (tokens, n) in enumerate(requests) for back in range(n)
    ]
    assert sorted(scored) == sorted(expected)
    assert n_rows == len({tuple(tokens[:-1]) for tokens, _ in requests})


def test_a_few_long_requests_do_not_pad_the_many_short_ones():
    requests = [
        Request(np.arange(length + 1) + start, 1) for start, length in enumerate([1000, *[100] * 9, *[10] * 50])
    ]
    (batches,) = make_batches(requests, BatchShapes(1, 1024, max_shapes=3), 1)
    assert [batch.inputs.shape for batch in batches] == [(1, 1000), (10, 100), (102, 10)]
