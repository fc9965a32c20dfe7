import gc
import weakref

import pytest
import torch
from torch.distributed.checkpoint.stateful import Stateful

from tests.support.jobs import as_flags
from torchtitan.build import build_trainer
from torchtitan.config.manager import load_config
from torchtitan.errors import JobError, UserError
from torchtitan.optim.container import OptimizerContainer
from torchtitan.optim.guard import decide_clipping


def trainer_for(jobs, changes=None):
    return build_trainer(load_config(as_flags(jobs.values({"debug.deterministic": None, **(changes or {})}))))


def test_it_is_stateful_and_reading_its_state_takes_no_step(jobs):
    with trainer_for(jobs) as trainer:
        assert isinstance(trainer.optimizers, Stateful)
        assert [type(optimizer) for optimizer in trainer.optimizers.optimizers] == [torch.optim.AdamW]
        state = trainer.optimizers.state_dict()
        assert all((tensor == 0).all() for tensor in state.values())
        next(trainer.steps())
        assert state["state.layers.0.attention.wq.weight.step"] == 1


def test_parts_are_checked_at_once(jobs):
    config = load_config()
    with trainer_for(jobs) as trainer:
        clipping = decide_clipping(config.optimizer, config.training, trainer.world.layout)
        for parts, message in [([], "at least one"), (trainer.executor.parts * 2, "step it twice")]:
            with pytest.raises(ValueError, match=message):
                OptimizerContainer(parts, config.optimizer, config.training, clipping, trainer.world)


def test_a_weight_without_a_gradient_is_an_error(jobs):
    with trainer_for(jobs) as trainer, pytest.raises(JobError, match=r"layers\.2\..* got no gradient"):
        trainer.executor.parts[0].layers["2"].forward = lambda x, *rest: x
        trainer.run()


def test_a_pattern_that_matches_nothing_is_refused(jobs):
    changes = {"optimizer.param_groups": [{"pattern": "norms", "lr": 0}]}
    with pytest.raises(UserError, match="pattern 'norms'"), trainer_for(jobs, changes):
        pass


def test_closing_lets_go_of_the_moments(jobs):
    with trainer_for(jobs, {"optimizer.early_step_in_backward": True, "training.steps": 2}) as trainer:
        trainer.run()
        model = trainer.executor.parts[0]
        moment = weakref.ref(trainer.optimizers.state_dict()["state.norm.weight.exp_avg"])
    del trainer
    gc.collect()
    assert model.norm.weight.grad is None and moment() is None
