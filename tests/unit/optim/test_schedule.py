import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.config.schema import Config, LRSchedulerConfig, TrainingConfig
from torchtitan.errors import UserError
from torchtitan.optim.schedule import SCHEDULES, SchedulerContainer, build_schedule, register_schedule, schedule_notices


def config_of(steps, **options):
    return Config(lr_scheduler=LRSchedulerConfig(**options), training=TrainingConfig(steps=steps))


def factors(steps, upto=None, **options):
    schedule = build_schedule(config_of(steps, **options))
    return [schedule(step) for step in range(1, (upto or steps) + 1)]


def test_warmup_ends_and_decay_starts_at_the_peak():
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


def test_phases_that_do_not_fit_the_schedule_are_reported():
    assert not list(schedule_notices(config_of(20, warmup_steps=5, decay_ratio=0.75)))
    assert list(schedule_notices(config_of(20, warmup_steps=9, total_steps=8, decay_ratio=0.5))) == [
        "The warm-up of 9 steps is cut to the schedule's 8.",
        "The decay of 4 steps is cut to the 0 that follow warm-up.",
        "The schedule ends at step 8; later steps use 1 × the peak learning rate.",
    ]


def test_a_registered_schedule_is_not_called_past_the_last_step_and_must_not_be_negative():
    register_schedule("falling", lambda step, total_steps: 1 - step / total_steps)
    try:
        assert factors(4, upto=5, name="falling") == [0.75, 0.5, 0.25, 0, 0]
        with pytest.raises(UserError, match=r"gives -0\.5 at step 3"):
            factors(4, name="falling", total_steps=2)
    finally:
        del SCHEDULES["falling"]


def test_loading_sets_the_learning_rate_of_every_group_of_every_model_part():
    def make(parts):
        groups = [[{"params": torch.zeros(1)}, {"params": torch.zeros(1), "lr": 3.0}] for _ in range(parts)]
        optimizers = [torch.optim.AdamW(own, lr=1.0) for own in groups]
        return optimizers, SchedulerContainer(optimizers, build_schedule(config_of(10, warmup_steps=8)))

    _, saved = make(1)
    for _ in range(3):
        saved.step()
    optimizers, loaded = make(2)
    loaded.load_state_dict(saved.state_dict())
    assert [group["lr"] for optimizer in optimizers for group in optimizer.param_groups] == [0.5, 1.5] * 2
