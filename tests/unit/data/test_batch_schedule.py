"""The pure functions of a batch schedule, against a loop that takes one step at a time."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan.config.layout import Layout
from torchtitan.config.manager import load_config, resolve
from torchtitan.config.schema import BatchScheduleEntry, Config, LRSchedulerConfig, TrainingConfig
from torchtitan.data.batch_schedule import BatchSizes
from torchtitan.data.mix_history import MixHistory, MixPhase, SourceEntry
from torchtitan.errors import UserError
from torchtitan.optim.schedule import SCHEDULES, build_schedule, register_schedule
from torchtitan.run import Run

SEQ_LEN, STEPS = 3, 30
LAYOUT = Layout(1, 1, 1, 1, 1, SEQ_LEN, 1, 1, 1)
seeded = settings(max_examples=60, derandomize=True, deadline=None)


def entries(*pairs):
    return [BatchScheduleEntry(tokens=tokens, global_batch_size=size) for tokens, size in pairs]


@st.composite
def schedules(draw):
    starts = sorted({0, *draw(st.lists(st.integers(1, 300), max_size=5))})
    return entries(*((start, draw(st.integers(1, 9))) for start in starts))


def stepped(schedule, sizes=()):
    """The size of each step, continuing from `sizes`."""
    sizes = list(sizes)
    while len(sizes) < STEPS:
        sizes.append([entry for entry in schedule if entry.tokens <= sum(sizes) * SEQ_LEN][-1].global_batch_size)
    return sizes


def history_of(sizes):
    source = SourceEntry(0, "text", "digest", "key", {}, 1)
    history = MixHistory(tuple(MixPhase(1, 0, 0, size, SEQ_LEN, (source,)) for size in sizes[:1]))
    for step, size in enumerate(sizes):
        history = history.with_batch_size(size, step)
    return history


@seeded
@given(schedules(), schedules(), st.integers(0, STEPS - 1))
def test_sizes_and_tokens_match_a_loop_when_the_schedule_changes_at_a_resume(first, second, resumed_step):
    past = stepped(first)[:resumed_step]
    expected = stepped(second, past)
    tokens = [0, *itertools.accumulate(size * SEQ_LEN for size in expected)]
    sizes = BatchSizes.of(second, LAYOUT, history_of(past), resumed_step)
    assert [sizes.at(step) for step in range(1, STEPS + 1)] == expected
    assert [sizes.tokens_after(step) for step in range(STEPS + 1)] == tokens
    assert [sizes.flops_after(step, lambda seq_len: 7 * seq_len) for step in range(STEPS + 1)] == [
        21 * n for n in tokens
    ]
    for step in range(1, STEPS + 1):
        assert sizes.step_reaching(tokens[step]) == sizes.step_reaching(tokens[step - 1] + 1) == step
    parts = sizes.split(range(resumed_step + 1, STEPS + 1))
    assert [segment.global_batch_size for steps, segment in parts for _ in steps] == expected[resumed_step:]
    remaining = list(dict.fromkeys(expected[resumed_step:]))
    assert sizes.sizes_after(resumed_step)[: len(remaining)] == remaining


@seeded
@given(schedules(), st.integers(0, 8), st.sampled_from([None, 0.25, 1.0]))
def test_warmup_counts_steps_and_the_decay_follows_tokens(schedule, warmup, ratio):
    config = Config(
        training=TrainingConfig(steps=STEPS, batch_schedule=schedule),
        lr_scheduler=LRSchedulerConfig(warmup_steps=warmup, decay_ratio=ratio),
    )
    factor = build_schedule(config, BatchSizes.of(schedule, LAYOUT, MixHistory(), 0).tokens_after)
    tokens = [0, *itertools.accumulate(size * SEQ_LEN for size in stepped(schedule))]
    decay = min(tokens[-1] - tokens[warmup], round(tokens[-1] * (ratio or 1)))
    for step in range(1, STEPS + 1):
        expected = step / warmup if step <= warmup else min(1, (tokens[-1] - tokens[step - 1]) / decay)
        assert factor(step) == pytest.approx(expected)


def test_a_registered_schedule_may_take_tokens():
    calls = []
    register_schedule(
        "by_tokens", lambda step, tokens_seen, total_tokens: calls.append((tokens_seen, total_tokens)) or 1
    )
    try:
        config = Config(training=TrainingConfig(steps=3), lr_scheduler=LRSchedulerConfig(name="by_tokens"))
        factor = build_schedule(config, BatchSizes.of(entries((0, 1), (4, 5)), LAYOUT, MixHistory(), 0).tokens_after)
        assert [factor(step) for step in (1, 2, 3)] == [1, 1, 1]
    finally:
        del SCHEDULES["by_tokens"]
    assert calls == [(0, 21), (3, 21), (6, 21)]


def flag(*pairs):
    tables = ", ".join(f"{{tokens = {tokens}, global_batch_size = {size}}}" for tokens, size in pairs)
    return ["--training.batch_schedule", f"[{tables}]"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (flag((0, 8), (900, 16), (500, 32)), "500 comes after 900"),
        (flag((0, 8), (5, 16), (5, 32)), "two entries with tokens = 5"),
        (flag((5, 8)), "needs an entry with tokens = 0"),
        (flag((0, 0)), "global_batch_size should be greater than 0"),
        (flag((0, 8), (0.5, 8)), "tokens should be a valid integer"),
        (["--training.batch_schedule", "[{tokens = 0}]"], "global_batch_size is missing"),
        ([*flag((0, 8)), "--training.global_batch_size", "8"], "takes the place of training.global_batch_size"),
        (flag((0, 8), ("1e9", 12)), "12 is not a multiple of local_batch_size 8.*local_batch_size = 4"),
    ],
)
def test_bad_schedules_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        Run(load_config(flags)).plan(1, "cpu")


def test_a_schedule_and_a_fixed_size_replace_each_other_when_inherited(tmp_path):
    (tmp_path / "base.toml").write_text("training.global_batch_size = 16")
    config, (notice,) = resolve(["--job.config_file", str(tmp_path / "base.toml"), *flag((0, 8))])
    assert config.training.global_batch_size == -1 and "replaces the inherited training.global_batch_size" in notice
    config = load_config(flag((0, 8)), {"training.global_batch_size": 16})
    assert config.training.batch_schedule == [] and config.training.global_batch_size == 16
