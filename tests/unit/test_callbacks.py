from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.unit.optim.test_container import trainer_for
from torchtitan import Callback, register_callback
from torchtitan.callbacks.base import CALLBACKS
from torchtitan.errors import UserError

REPLAYING = {"optimizer.early_step_in_backward": True, "training.max_norm": 0.01, "training.steps": 2}
REPLAYING |= {"model.n_layers": 1, "checkpoint.enable": True}


def run_with(jobs, changes=None, **methods):
    with patch.dict(CALLBACKS, clear=True):
        register_callback("mine", type("Mine", (Callback,), methods))
        with trainer_for(jobs, REPLAYING | (changes or {})) as trainer:
            return list(trainer.steps())


def test_a_callback_sees_each_gradient_once_in_a_step_that_is_replayed(jobs):
    seen = Counter()
    records = run_with(jobs, on_gradient=lambda self, weight, gradient: seen.update([weight.name]))
    assert all(record.replayed for record in records) and list(seen.values()) == [2] * 12


def remember(callback, trainer, record):
    callback.late = record.step


def keep(value):
    return lambda callback, trainer, record: setattr(callback, "kept", value)


def kept(callback):
    return {"kept": callback.kept}


def keep_the_world(callback, trainer, step):
    callback.world = trainer.world


def sum_over_ranks(callback, weight, gradient):
    callback.world.sum(gradient.sum())


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"on_gradient": lambda self, weight, gradient: gradient.mul_(2)}, "changed a gradient"),
        ({"on_gradient": sum_over_ranks, "before_step": keep_the_world}, "reduce in after_step"),
        ({"state_dict": lambda self: {"count": 0}}, "saves 'count', which is not an attribute"),
        ({"after_step": lambda self, trainer, record: {"loss": 0}}, "logs 'loss', which is a metric already"),
        ({"after_step": remember, "state_dict": lambda self: dict.fromkeys(vars(self), 1)}, "'late' came or went"),
        ({"kept": None, "after_step": keep({1: 2}), "state_dict": kept}, "mine.kept holds a dict"),
        ({"kept": None, "after_step": keep([np.ones(2)]), "state_dict": kept}, "mine.kept holds a ndarray"),
    ],
)
def test_a_callback_that_would_silently_corrupt_the_run_is_refused(jobs, methods, message):
    with pytest.raises(UserError, match=message):
        run_with(jobs, **methods)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (torch.tensor(0), torch.tensor(2.5)),
        (None, torch.ones(3, dtype=torch.uint8)),
        (torch.ones(3), "text"),
        (0, np.float32(1.5)),
        (0, 2**70),
        ([torch.zeros(1)] * 2, [torch.ones(1), torch.full((1,), 2.0)]),
        ([], [{"a": torch.ones(2, 2), "b": [True, None, torch.zeros(0)]}]),
    ],
    ids=str,
)
def test_state_comes_back_whatever_its_type_was_at_the_start(jobs, tmp_path, first, later):
    seen, folder = [], {"job.dump_folder": tmp_path}
    methods = {"kept": first, "after_step": keep(later), "state_dict": kept}
    run_with(jobs, folder, **methods)
    run_with(jobs, folder, **methods, before_run=lambda self, trainer: seen.append(self.kept))
    expected = later.item() if isinstance(later, np.generic) else later
    assert repr(seen).replace(", device='cuda:0'", "") == repr([expected])


def test_the_hooks_come_in_order(jobs):
    names = "on_build before_run before_step after_step before_save before_validation after_validation after_run"
    calls = []
    methods = {name: lambda *_, name=name: calls.append(name) for name in names.split()}
    validation = {"validation.enable": True, "validation.dataset_path": jobs.tokens, "validation.steps": 1}
    run_with(jobs, validation | {"training.steps": 1}, **methods)
    assert calls == names.split()


def test_an_error_in_validation_leaves_the_model_in_training_mode(jobs):
    with trainer_for(jobs) as trainer:
        with pytest.raises(KeyError), trainer.executor.evaluating():
            raise KeyError
        assert trainer.executor.parts[0].training
