"""Changes of the mix, and streams within a mix, in any layout. Each sample's tokens say which sample it is."""

import itertools
from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.loaders import load_state, make_loaders, saved_state, take
from torchtitan.checkpoint.compatibility import compatibility_errors
from torchtitan.checkpoint.manifest import RunIdentity
from torchtitan.config.schema import CheckpointConfig, TrainingConfig
from torchtitan.data.loader import LoaderState, read_steps, seek
from torchtitan.data.mix_history import MixHistory, MixPhase, SourceEntry, rows_of_step
from torchtitan.data.order import integer_weights, shuffled
from torchtitan.data.sources import Row, ShuffledCorpus
from torchtitan.data.streaming.stream import LaneSchedule, Stream
from torchtitan.errors import UserError

SEQ_LEN, SEQUENCES = 3, 11


class Numbered:
    """A corpus whose samples are [content, 0, index]."""

    has_conversations = is_remote = False

    def __init__(self, content):
        self.digest = content

    def count_rows(self, seq_len, *, drop_last):
        return SEQUENCES

    def row(self, index, seq_len):
        return Row(np.array([ord(self.digest), 0, index, 0]))


class Counted(Stream):
    """A stream whose samples are [content, lane, index within the lane]."""

    def __init__(self, name, lanes, key):
        streamed = SimpleNamespace(name=name, identity=lambda: name[0], open=lambda: SimpleNamespace(num_shards=1))
        super().__init__(streamed, None, TrainingConfig(stream_lanes=lanes), key)

    def lane_samples(self, lane, key, start):
        for index in itertools.count(start.document):
            yield Row(np.array([ord(self.identity), lane, index, 0])), replace(start, document=index + 1)


def make_source(name, lanes, key):
    """The first letter of the name is the content, and a capital letter makes it a stream."""
    return Counted(name, lanes, key) if name.isupper() else ShuffledCorpus(name, Numbered(name[0]), SEQ_LEN, key)


def start(mix, batch=4, ranks=1, lanes=4, state=None, workers=0):
    """`mix` is a list of (name, weight)."""
    sources = [make_source(name, lanes, f"0/{index}") for index, (name, _) in enumerate(mix)]
    weights = [weight for _, weight in mix]
    return make_loaders(sources, weights, seq_len=SEQ_LEN, batch=batch, ranks=ranks, workers=workers, state=state)


def train(loaders, steps):
    """The rows of each step, and the state after them."""
    return [list(map(tuple, take(loaders, 1).inputs.tolist())) for _ in range(steps)], saved_state(loaders)


def run(legs, lanes=4, workers=0):
    """Each leg is (mix, batch size, ranks, steps), and resumes from the one before it."""
    steps, state = [], None
    for mix, batch, ranks, count in legs:
        rows, state = train(start(mix, batch, ranks, lanes, state, workers), count)
        steps += rows
    return steps, state


@st.composite
def legs(draw):
    names = draw(st.lists(st.sampled_from("abST"), min_size=1, max_size=4, unique=True))
    ranks = draw(st.integers(1, 4))
    mix = [(name, draw(st.integers(1, 9))) for name in names]
    return mix, ranks * draw(st.integers(1, 3)), ranks, draw(st.integers(1, 5))


@settings(max_examples=25)
@given(st.lists(legs(), min_size=2, max_size=5), st.integers(1, 7))
def test_no_change_of_mix_batch_or_layout_repeats_or_skips_a_sample(legs, lanes):
    steps, state = run(legs, lanes)
    given_by = defaultdict(list)
    for content, lane, index in itertools.chain(*steps):
        given_by[chr(content), lane].append(index)
    for (name, _), indices in given_by.items():
        if name.isupper():
            assert indices == list(range(len(indices)))
        else:
            passes = [indices[first : first + SEQUENCES] for first in range(0, len(indices), SEQUENCES)]
            assert all(len(set(one)) == len(one) for one in passes)

    assert run([(mix, batch, 1, count) for mix, batch, _, count in legs], lanes) == (steps, state)

    for step, rows in enumerate(steps, 1):
        for (source, sample_index), (content, _, index) in zip(rows_of_step(state["history"], step), rows, strict=True):
            assert source["name"] == chr(content)
            assert source["name"].isupper() or shuffled(np.array([sample_index]), SEQUENCES, source["key"]) == index
    keys = {source["name"]: source["key"] for phase in state["history"] for source in phase["sources"]}
    assert len(set(keys.values())) == len(keys)


@settings(max_examples=15)
@given(st.lists(legs(), min_size=2, max_size=4), st.integers(1, 7), st.data())
def test_seeking_from_any_earlier_state_gives_the_rows_that_the_loader_served(legs, lanes, data):
    steps, final_state = run(legs, lanes)
    history = MixHistory.from_json(final_state["history"])
    sources = {entry.number: make_source(entry.name, lanes, None) for entry in history.known_sources()}
    done, saved = run(legs[: data.draw(st.integers(0, len(legs) - 1))], lanes)
    earlier = LoaderState.from_state_dict(saved) if saved else LoaderState(MixHistory(history.phases[:1]))
    step = data.draw(st.integers(len(done) + 1, len(steps)))
    rows = range(len(steps[step - 1]))
    samples, _ = next(read_steps(sources, seek(sources, earlier, history, step), rows))
    assert [tuple(samples[row].tokens[:SEQ_LEN]) for row in rows] == steps[step - 1]


def test_rolling_back_across_a_change_of_mix_equals_a_resume_in_a_new_process():
    _, before_change = run([([("S", 1), ("T", 2), ("a", 1)], 4, 2, 3)])
    new_mix = [("b", 1), ("S", 2)]
    running = start(new_mix, ranks=2, state=before_change)
    expected = train(running, 4)
    load_state(running, before_change)
    assert train(running, 4) == expected


def test_a_state_dict_is_a_copy():
    (loader,) = start([("S", 1), ("a", 2)])
    train([loader], 2)
    expected, changed = saved_state([loader]), loader.state_dict()
    changed["history"][0]["sources"][0]["settings"].clear()
    changed["source.0.lane.0"].clear()
    assert saved_state([loader]) == expected


def test_a_rank_loads_only_its_own_lanes_and_its_share_of_a_dropped_stream():
    _, state = run([([("S", 1), ("T", 1)], 8, 1, 2)], lanes=2)
    position = {key: state[key] for key in ("history", "windows")}
    assert [loader.keys_to_load(position, state) for loader in start([("S", 1)], ranks=2, lanes=2)] == [
        ["source.0.lane.0", "source.0.rounds", "source.1.lane.0", "source.1.rounds"],
        ["source.0.lane.1", "source.0.rounds", "source.1.lane.1"],
    ]


def test_a_stream_whose_saved_position_is_missing_does_not_restart_silently():
    _, state = run([([("S", 1)], 4, 1, 2)])
    with pytest.raises(UserError, match="lacks lane 0 of the stream S"):
        start([("S", 1)], state={key: state[key] for key in ("history", "windows")})


@settings(max_examples=15)
@given(legs(), st.integers(1, 7))
def test_a_resume_with_the_same_mix_changes_nothing(leg, lanes):
    mix, batch, ranks, count = leg
    assert run([leg, (mix, batch, batch, 2), leg], lanes) == run([(mix, batch, ranks, 2 * count + 2)], lanes)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_change_nothing():
    legs = [([("S", 3), ("a", 4)], 4, 2, 5), ([("a", 1)], 2, 1, 1), ([("b", 1), ("S", 2)], 5, 1, 6)]
    assert run(legs, 5, workers=3) == run(legs, 5)


def test_a_new_batch_size_leaves_the_rows_of_local_sources_in_their_order():
    mix = [("a", 7), ("b", 3)]
    changed, unchanged = run([(mix, 3, 1, 1), (mix, 7, 1, 3)])[0], run([(mix, 4, 1, 6)])[0]
    assert list(itertools.chain(*changed)) == list(itertools.chain(*unchanged))


def test_the_same_content_listed_twice_has_two_positions():
    mixes = [[("a1", 1), ("a2", 3)], [("a2", 1)], [("a3", 1), ("a2", 1), ("a2", 2)], [("a3", 1), ("a2", 1), ("a2", 2)]]
    history = run([(mix, 4, 1, 1) for mix in mixes])[1]["history"]
    assert [[(source["key"], source["taken"]) for source in phase["sources"]] for phase in history] == [
        [("0/0", 0), ("0/1", 0)],
        [("0/1", 3)],
        [("0/0", 1), ("0/1", 7), ("0/2+2", 0)],  # a1 has moved to a3
    ]


def test_the_log_says_where_each_source_resumes(logged):
    run([([("a", 1), ("S", 3)], 4, 1, 2), ([("b", 1), ("a", 3)], 4, 1, 1)])
    for line in (
        "The mix changes at step 3",
        "b is new, and starts at its beginning, with 25% of the rows",
        "a resumes after 2 sequences, with 75% of the rows",
        "S is dropped after 6 sequences, and keeps its position",
    ):
        assert line in logged()


@pytest.mark.parametrize(
    ("sources", "lanes", "problem"),
    [
        ({"a": "a", "c": "c"}, 8, None),
        ({"b": "a", "a": "b"}, 4, None),
        ({"S": "S"}, 4, None),
        ({"a": "a", "T": "T"}, 8, None),
        ({"c": "c"}, 4, "it was a + b and is now c, with no source kept"),
        ({"a": "a", "b": "x"}, 4, "the tokens of b are not the same"),
        ({"a": "b", "b": "b"}, 4, "the tokens of a are not the same"),
        ({"a": "a", "S": "X"}, 4, "the tokens of S are not the same"),
        ({"a": "a", "S": "S"}, 8, "training.stream_lanes was 4 and is now 8"),
    ],
)
def test_which_changes_of_the_sources_are_refused(sources, lanes, problem):
    history = run([([("a", 1), ("S", 1)], 4, 1, 1), ([("a", 1), ("b", 1)], 4, 1, 1)])[1]["history"]
    (loader,) = start([(content, 1) for content in sources.values()], lanes=lanes)
    configured = [
        replace(entry, name=name) for entry, name in zip(loader.configured_phase(0).sources, sources, strict=True)
    ]
    errors = MixHistory.from_json(history).resume_errors(configured)
    assert [problem in text for text in errors] == ([True] if problem else [])


def test_a_reset_keeps_the_history_and_forgets_the_positions():
    history = run([([("a", 1), ("b", 1)], 4, 1, 2)])[1]["history"]
    (loader,) = start([("c", 1)])
    loader.reset(history, step=2)
    _, state = train([loader], 1)
    _, state = train(start([("c", 1), ("a", 1)], state=state), 1)
    firsts = [rows_of_step(state["history"], step)[:2] for step in (2, 3, 4)]
    assert [[(source["name"], index) for source, index in rows] for rows in firsts] == [
        [("a", 2), ("b", 2)],
        [("c", 0), ("c", 1)],
        [("c", 4), ("a", 0)],
    ]


def test_a_new_rope_theta_is_refused_with_the_key_that_allows_it():
    data = {"training.seq_len": SEQ_LEN, "debug.seed": 0, "history": saved_state(start([("a", 1)]))["history"]}
    sizes = dict.fromkeys(("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_hidden_dim", "vocab_size"), 2)
    saved, now = (RunIdentity("llama3", sizes | {"rope_theta": theta}, None, data, "", 4) for theta in (1, 2))
    options = CheckpointConfig(initial_load_path="base", initial_load_model_only=False)
    (problem,) = compatibility_errors(saved, now, options, weights_only=False, is_resume=False)
    assert "checkpoint.initial_load_model_only on" in problem and "initial_load_path" not in problem


def deal(weights, lanes, batch, steps):
    """The first source's LaneSchedule, and for each step a dict from its rows to their lanes."""
    entries = tuple(
        SourceEntry(number, "", "", "", {}, weight) for number, weight in enumerate(integer_weights(weights))
    )
    phase = MixPhase(1, 0, 0, batch, SEQ_LEN, entries)
    schedule, rotations, by_step = LaneSchedule(lanes, phase, 0), {}, []
    for consumed_samples in range(0, steps * batch, batch):
        assigned = phase.assign_rows(consumed_samples)[0]
        by_step.append(dict(zip(assigned.rows.tolist(), schedule.lanes_of_step(assigned, rotations), strict=True)))
    return schedule, by_step


WEIGHTS = st.lists(st.integers(1, 12) | st.integers(1, 3000), min_size=1, max_size=4)


@given(WEIGHTS, st.integers(1, 20), st.integers(1, 40))
@example([0.75, 0.25], 4, 4)
@example([0.2501, 0.7499], 4, 4)
@example([4, 1, 320], 2, 3).xfail(reason="a rare stream's lanes can be one sample further apart", raises=AssertionError)
def test_no_lane_falls_behind_in_any_mix(weights, lanes, batch):
    _, dealt = deal(weights, lanes, batch, 200)
    counts, sizes = np.zeros(lanes, int), {len(step) for step in dealt}
    # What a stream alone allows, once for each number of rows that a step can have.
    allowed = sum(min(size, lanes) for size in sizes) + min(batch, lanes)
    for step in dealt:
        np.add.at(counts, list(step.values()), 1)
        assert np.ptp(counts) <= allowed


@given(st.integers(1, 20), st.integers(1, 40))
def test_a_stream_alone_has_the_lanes_of_format_1(lanes, batch):
    for step, dealt in enumerate(deal([1], lanes, batch, 25)[1]):
        assert dealt == {row: (row * lanes + step % lanes) // batch for row in range(batch)}


@given(WEIGHTS, st.integers(1, 8), st.integers(1, 8), st.integers(1, 4))
def test_a_rank_in_a_mix_reads_little_more_than_its_share(weights, ranks, local_batch, lanes_per_rank):
    steps = 4 * ranks * lanes_per_rank
    schedule, dealt = deal(weights, ranks * lanes_per_rank, ranks * local_batch, steps)
    counts = Counter(lane for step in dealt for lane in step.values())
    for first in range(0, ranks * local_batch, local_batch):
        rows = range(first, first + local_batch)
        followed = schedule.lanes_for(rows)
        assert all(step[row] in followed for step in dealt for row in rows if row in step)
        # Its share, a lane at each edge, and a sequence a step for each source.
        share = counts.total() / ranks * (1 + 2 / lanes_per_rank)
        assert sum(counts[lane] for lane in followed) <= share + (len(weights) + 1) * steps
