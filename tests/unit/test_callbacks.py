from collections import Counter

import pytest

from tests.unit.optim.test_container import trainer_for
from torchtitan import Callback, register_callback
from torchtitan.errors import UserError
from torchtitan.training import callbacks

REPLAYING = {"optimizer.early_step_in_backward": True, "training.max_norm": 0.01, "training.steps": 2}
REPLAYING |= {"model.n_layers": 1, "checkpoint.enable": True}


def run_with(jobs, monkeypatch, **methods):
    monkeypatch.setattr(callbacks, "_CALLBACKS", {})
    register_callback("mine", type("Mine", (Callback,), methods))
    with trainer_for(jobs, REPLAYING) as trainer:
        return list(trainer.steps())


def test_a_callback_sees_each_gradient_once_in_a_step_that_is_replayed(jobs, monkeypatch):
    seen = Counter()
    records = run_with(jobs, monkeypatch, on_gradient=lambda self, weight, gradient: seen.update([weight.name]))
    assert all(record.replayed for record in records) and list(seen.values()) == [2] * 12


def remember(callback, trainer, record):
    callback.late = record.step


def keep_the_world(callback, trainer, step):
    callback.world = trainer.world


def sum_over_ranks(callback, weight, gradient):
    callback.world.sum(gradient.sum())


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"on_gradient": lambda self, weight, gradient: gradient.mul_(2)}, "changed a gradient"),
        ({"on_gradient": sum_over_ranks, "before_step": keep_the_world}, "reduce in after_step"),
        ({"state_dict": lambda self: {"count": 0}}, "saves 'count', which is no attribute"),
        ({"after_step": lambda self, trainer, record: {"loss": 0}}, "logs 'loss', which is a metric already"),
        ({"after_step": remember, "state_dict": lambda self: dict.fromkeys(vars(self), 1)}, "'late' came or went"),
    ],
)
def test_what_would_go_wrong_in_silence_raises(jobs, monkeypatch, methods, message):
    with pytest.raises(UserError, match=message):
        run_with(jobs, monkeypatch, **methods)
