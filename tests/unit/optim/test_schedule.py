import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.config.schema import LRSchedulerConfig
from torchtitan.optim.schedule import Schedule, SchedulerContainer


def factors(steps, upto=None, **options):
    schedule = Schedule(LRSchedulerConfig(**options), steps)
    return [schedule.factor(step) for step in range(1, (upto or steps) + 1)]


def test_slopes_reach_the_peak():
    assert factors(6, warmup_steps=2) == [0.5, 1, 1, 0.75, 0.5, 0.25]


def test_a_decay_of_zero_length_stays_at_the_peak():
    assert factors(6, upto=8, warmup_steps=2, decay_ratio=0.0) == [0.5] + [1] * 7


@pytest.mark.parametrize(
    ("curve", "tail"),
    [("linear", [0.775, 0.55, 0.325]), ("sqrt", [0.55, 0.3636, 0.2206]), ("cosine", [0.8682, 0.55, 0.2318])],
)
def test_decay_curves(curve, tail):
    got = factors(10, warmup_steps=2, decay_ratio=0.4, decay_type=curve, min_lr_factor=0.1)
    assert got == pytest.approx([0.5] + [1] * 6 + tail, abs=1e-4)


@given(
    st.integers(1, 60),
    st.integers(0, 80),
    st.none() | st.floats(0, 1),
    st.sampled_from(["linear", "sqrt", "cosine"]),
    st.floats(0, 1),
)
def test_every_schedule_rises_to_the_peak_and_then_falls(steps, warmup, ratio, curve, floor):
    got = factors(steps, steps + 3, warmup_steps=warmup, decay_ratio=ratio, decay_type=curve, min_lr_factor=floor)
    peak = got.index(1.0)
    assert peak == max(0, min(warmup, steps) - 1) and min(got[:steps]) > 0
    assert got[:peak] == sorted(got[:peak]) and got[peak:] == sorted(got[peak:], reverse=True)
    assert min(got[peak:]) >= floor


def test_loading_sets_the_rate_of_every_group_of_every_part():
    def make(parts):
        groups = [[{"params": torch.zeros(1)}, {"params": torch.zeros(1), "lr": 3.0}] for _ in range(parts)]
        optimizers = [torch.optim.AdamW(own, lr=1.0) for own in groups]
        return optimizers, SchedulerContainer(optimizers, Schedule(LRSchedulerConfig(warmup_steps=8), 10))

    _, saved = make(1)
    for _ in range(3):
        saved.step()
    optimizers, loaded = make(2)
    loaded.load_state_dict(saved.state_dict())
    assert [group["lr"] for optimizer in optimizers for group in optimizer.param_groups] == [0.5, 1.5] * 2
