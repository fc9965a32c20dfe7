import gc
import operator
import threading
import weakref

import pytest
import torch
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils._pytree import tree_map_only

from tests.support.jobs import as_flags
from torchtitan.build import build_trainer
from torchtitan.config.manager import load_config
from torchtitan.errors import JobError, UserError
from torchtitan.optim.clipping.routes import decide_clipping
from torchtitan.optim.container import OptimizerContainer
from torchtitan.optim.groups import ParamGroups
from torchtitan.optim.rules.adam import AdamW


def trainer_for(jobs, changes=None):
    return build_trainer(load_config(as_flags(jobs.values({"debug.deterministic": None, **(changes or {})}))))


def test_it_is_stateful_and_reading_its_state_takes_no_step(jobs):
    with trainer_for(jobs) as trainer:
        assert isinstance(trainer.optimizers, Stateful)
        state = trainer.optimizers.state_dict()
        assert all((tensor == 0).all() for tensor in state.values())
        next(trainer.steps())
        assert state["state.layers.0.attention.wq.weight.step"] == 1


def test_invalid_model_parts_are_refused(jobs):
    config = load_config()
    with trainer_for(jobs) as trainer:
        groups = ParamGroups(config)
        clipping = decide_clipping(groups, config.training, trainer.world.layout)
        for parts, message in [([], "at least one"), (trainer.executor.parts * 2, "step it twice")]:
            with pytest.raises(ValueError, match=message):
                OptimizerContainer(parts, groups, config.training, clipping, trainer.world)


def test_a_weight_without_a_gradient_is_an_error(jobs):
    with trainer_for(jobs) as trainer, pytest.raises(JobError, match=r"layers\.2\..* got no gradient"):
        trainer.executor.parts[0].layers["2"].forward = lambda x, *rest: x
        trainer.run()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.param_groups": [{"pattern": "norms", "lr": 0}]}, "pattern 'norms'"),
        ({"optimizer.param_groups": [{"pattern": "output.*", "name": "Muon"}]}, "Muon is for the blocks' matrices"),
        ({"model.frozen": ["layers.0"]}, "model.frozen: no parameter is left for the pattern 'layers.0'"),
        ({"model.frozen": ["output.*"], "model.tie_embeddings": True}, "names the head, which is tied"),
    ],
)
def test_a_pattern_that_matches_nothing_is_refused(jobs, changes, message):
    with pytest.raises(UserError, match=message), trainer_for(jobs, changes):
        pass


def test_changes_to_the_optimizers_that_would_have_no_effect_raise(jobs):
    with trainer_for(jobs) as trainer:
        container, model = trainer.optimizers, trainer.executor.parts[0]
        other, (own,) = torch.optim.SGD(model.parameters()), container.optimizers
        for change in (
            lambda: operator.setitem(container.optimizers, 0, other),
            lambda: container.optimizers.append(other),
            lambda: setattr(container, "optimizers", [other]),
            lambda: own.add_param_group({"params": []}),
            lambda: own.register_step_post_hook(print),
            own.step,
        ):
            with pytest.raises(UserError, match="register_optimizer"):
                change()
        model.norm.requires_grad_(False)
        with pytest.raises(UserError, match=r"norm\.weight was frozen.* Set model\.frozen"):
            trainer.run()


def test_a_learning_rate_that_is_set_between_steps_is_applied_and_logged(jobs):
    with trainer_for(jobs, {"training.steps": 2}) as trainer:
        steps, weight = trainer.steps(), trainer.executor.parts[0].norm.weight
        next(steps)
        before = weight.detach().clone()
        trainer.optimizers.optimizers[0].param_groups[0]["lr"] = 0.0
        assert [record.lr for record in steps] == [0.0] and torch.equal(weight, before)


def test_closing_ends_the_worker_thread(jobs):
    settings = {"optimizer.early_step_in_backward": True, "training.enable_cpu_offload": True, "training.steps": 1}
    before = set(threading.enumerate())
    with trainer_for(jobs, settings) as trainer:
        trainer.run()
        (worker,) = (thread for thread in set(threading.enumerate()) - before if thread.name.startswith("optimizer"))
    assert trainer.optimizers and not worker.is_alive()  # though the container still exists


@pytest.mark.parametrize("changes", [{"training.max_norm": 1e-300}, {"training.norm_type": 0.08}])
def test_clipping_that_makes_the_gradients_underflow_is_refused(jobs, changes):
    with trainer_for(jobs, changes) as trainer, pytest.raises(UserError, match=r"Raise training.max_norm or"):
        trainer.run()


def test_a_clip_value_beyond_float32_clips_nothing(jobs):
    route = {"optimizer.early_step_in_backward": True, "optimizer.early_step_clipping": "value"}
    with trainer_for(jobs, route | {"optimizer.clip_value": 1e300}) as trainer:
        assert not next(trainer.steps()).clipped


def test_deleting_a_trainer_frees_the_moments(jobs):
    with trainer_for(jobs, {"optimizer.early_step_in_backward": True, "training.steps": 2}) as trainer:
        trainer.run()
        model = trainer.executor.parts[0]
        moment = weakref.ref(trainer.optimizers.state_dict()["state.norm.weight.exp_avg"])
    del trainer
    gc.collect()
    assert model.norm.weight.grad is None and moment() is None


def test_muons_momentum_is_the_configured_one(jobs):
    settings = {"optimizer.name": "Muon", "model.n_layers": 1, "training.steps": 1}
    buffers = []
    for momentum in (0.5, 0.75):
        with trainer_for(jobs, settings | {"optimizer.momentum": momentum}) as trainer:
            trainer.run()
            buffers.append(trainer.optimizers.state_dict()["state.layers.0.attention.wv.weight.momentum_buffer"])
    assert buffers[1].any()
    torch.testing.assert_close(buffers[0], 2 * buffers[1], rtol=1e-5, atol=0)  # (1 − μ) × the same first gradient


@pytest.mark.parametrize("excluded", [None, ["optimizer"]])
def test_state_that_is_reset_is_made_from_the_loaded_weights(jobs, monkeypatch, excluded):
    saving = jobs.values({"checkpoint.enable": True, "training.steps": 1})
    with trainer_for(jobs, saving) as trainer:
        trainer.run()
    changes = {"checkpoint.enable": True, "checkpoint.initial_load_path": trainer.saver.last_saved}
    changes |= {"checkpoint.initial_load_model_only": not excluded, "checkpoint.exclude_from_loading": excluded}
    monkeypatch.setattr(AdamW, "make_state", lambda self, weight, group: {"anchor": weight.clone()})
    with trainer_for(jobs, changes) as trainer:
        assert all(torch.equal(weight.anchor, weight.values) for weight in trainer.optimizers.weights.values())


@pytest.mark.parametrize("route", ["median", "adaptive"])
def test_loading_in_mid_run_replaces_all_live_state(jobs, route):
    settings = {"optimizer.early_step_in_backward": True, "optimizer.early_step_clipping": route, "model.n_layers": 1}
    with trainer_for(jobs, settings | {"optimizer.clip_warmup": 2, "training.max_norm": 100}) as trainer:
        container, steps = trainer.optimizers, trainer.steps()
        owners = container, container.route, container.spike_limit, trainer.schedulers

        def snapshot():
            states = [*(owner.state_dict() for owner in owners), container.lr]
            return tree_map_only(torch.Tensor, torch.clone, states)  # the mock CUDA device has no deepcopy

        initial = snapshot()
        next(steps)
        after_one_step = snapshot()
        of_another_norm = [{}, after_one_step[1] | {"norm_type": 1}, after_one_step[2] | {"norm_type": 1}, {}]
        for states, expected in ((after_one_step, after_one_step), ([{}] * 4, initial), (of_another_norm, initial)):
            next(steps), next(steps)
            for owner, state in zip(owners, states, strict=False):
                owner.load_state_dict(state)
            torch.testing.assert_close(snapshot(), expected, rtol=0, atol=0)
