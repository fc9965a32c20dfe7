"""Each layer's norms are those of the reference loop, and cost nothing on steps that are not logged."""

import math
import re
import weakref

import pytest
import torch

from tests.integration.test_muon import PlainMuon
from tests.integration.test_spikes import FIRST, LAST, TINY, scale_last_gradient, trainer_for
from tests.support import reference
from tests.support.jobs import read_metrics
from tests.support.probe import Spike
from tests.support.scenarios import full_rows, run_scenario
from torchtitan.optim.norm import LayerNorms

KINDS = ("grad_norm", "weight_norm", "update_norm")
SPIKES = (Spike(2, LAST, 100), Spike(3, LAST, math.nan), Spike(4, FIRST, 100))
FROZEN = {"model.frozen": ["layers.0.*", "layers.1.attention.wq.weight", "norm.weight"]}
MUON = {"optimizer.name": "Muon"}


def by_layer(kind, tensors, p=2):
    layers = {}
    for name, tensor in tensors.items():
        layers.setdefault(re.match(r"layers\.\d+|\w+", name)[0], []).append(tensor.detach().double().flatten())
    return {f"{kind}/{layer}": torch.cat(flat).norm(p).item() for layer, flat in layers.items()}


def reference_norms(jobs, job):
    """The probe sees only the weights that train, so the initial ones come from a model with none frozen."""
    model = {key: value for key, value in job.values.items() if key.startswith("model.") and key != "model.frozen"}
    with trainer_for(jobs, model) as trainer:
        initial = {name: weight.detach().cpu() for name, weight in trainer.executor.parts[0].named_weights()}
    steps, p, max_norm = [], job.values.get("training.norm_type", 2), job.values["training.max_norm"]

    def clip(gradients):
        every = {name: gradients.get(name, torch.zeros(1)) for name in initial}
        steps.append(by_layer("grad_norm", every, p))
        norm = torch.tensor(list(steps[-1].values())).norm(p).item()
        for gradient in gradients.values():
            gradient *= min(1, max_norm / norm)
        return list(gradients) if math.isnan(norm) else []

    class Watched(PlainMuon if job.values.get("optimizer.name") == "Muon" else torch.optim.AdamW):
        def step(self):
            weights = {group["weight_name"]: group["params"][0] for group in self.param_groups}
            before = {name: weight.clone() for name, weight in weights.items()}
            super().step()
            steps[-1] |= by_layer("weight_norm", weights)
            steps[-1] |= by_layer("update_norm", {name: weights[name] - before[name] for name in weights})

    frozen, spikes = initial.keys() - job.whole("initial").keys(), [each for each in SPIKES if each.name in initial]
    reference.train(initial, job.batches, job.values, spikes, clip=clip, frozen=frozen, make_optimizer=Watched)
    return steps


@pytest.mark.parametrize(
    ("scenario", "extra"),
    [
        ("ddp=2 early", FROZEN),
        ("pp=2 tied", MUON),
        *full_rows(("ddp=2 fsdp=2 early", MUON | FROZEN), ("fsdp=2 tp=2 3-norm", MUON), ("offload early groups", {})),
        *full_rows(("pp=2 ZBVZeroBubble early", FROZEN), ("cp=2 early accumulate", {}), ("tp=2 early", FROZEN)),
    ],
)
def test_the_norms_are_the_reference_loops_in_every_layout_and_mode(jobs, scenario, extra):
    limit = {} if "-norm" in scenario else {"training.max_norm": 3}
    settings = TINY | {"metrics.layer_norms": True, "training.steps": 4} | limit | extra
    job = run_scenario(jobs, scenario, settings, spikes=SPIKES)
    assert job.column("clipped")[1] and job.column("skipped")[2]
    for metrics, expected in zip(job.column("metrics"), reference_norms(jobs, job), strict=True):
        assert metrics == pytest.approx(expected, rel=1e-4, abs=0, nan_ok=True)
    assert read_metrics(job.dump)[-1].items() >= job.column("metrics")[-1].items()


@pytest.mark.parametrize(
    "extra",
    [
        {"optimizer.early_step_in_backward": True, "optimizer.early_step_clipping": "value"},
        {"optimizer.early_step_in_backward": True, "training.enable_cpu_offload": True, "training.max_norm": 0.1},
        {"training.dtype": "bfloat16", "optimizer.name": "Muon"},
    ],
)
def test_it_changes_no_weight_and_the_update_norm_is_what_the_weights_show(jobs, extra):
    ends = []
    for is_on in (False, True):
        with trainer_for(jobs, extra | {"metrics.layer_norms": is_on, "training.steps": 1}) as trainer:
            weights = {weight.name: weight for weight in trainer.optimizers.weights.values()}
            before = {name: weight.values.detach().double() for name, weight in weights.items()}
            (record,) = trainer.steps()
            ends.append({name: weight.values.detach().double() for name, weight in weights.items()})
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    expected = by_layer("update_norm", {name: ends[1][name] - before[name] for name in before})
    assert {key: record.metrics[key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("in_backward", "most_copies"), [(False, 9), (True, 1)])
def test_only_logged_steps_copy_weights_and_then_a_block_at_most(jobs, monkeypatch, in_backward, most_copies):
    """A step that is logged because it is skipped has its norms too."""
    settings = {"metrics.layer_norms": True, "metrics.log_freq": 4, "training.steps": 6, "training.max_norm": 100}
    settings |= {"optimizer.early_step_in_backward": in_backward, "training.skip_steps": 5}
    with trainer_for(jobs, settings) as trainer:
        copies, alive = [], {}
        places = {weight.values.data_ptr() for weight in trainer.optimizers.weights.values()}

        def clone(tensor, real=torch.Tensor.clone):
            copy = real(tensor)
            if tensor.data_ptr() in places:
                copies.append(weakref.ref(copy))
                alive.setdefault(trainer.state.step + 1, []).append(sum(each() is not None for each in copies))
            return copy

        monkeypatch.setattr(torch.Tensor, "clone", clone)
        scale_last_gradient(trainer, {3: math.nan})
        records = list(trainer.steps())
        layers = LayerNorms(trainer.optimizers).layers
    assert {step: max(counts) for step, counts in alive.items()} == dict.fromkeys([1, 4, 6], most_copies)
    assert layers == ["tok_embeddings", "layers.0", "layers.1", "norm", "output"]
    every = [f"{kind}/{layer}" for kind in KINDS for layer in layers]
    assert [list(record.metrics) for record in records] == [every, [], every, every, [], every]
    assert [key for key, value in records[2].metrics.items() if math.isnan(value)] == ["grad_norm/tok_embeddings"]
