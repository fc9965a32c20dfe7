"""The Python API, and a user's own model, dataset and clipping route."""

import importlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import torchtitan
from tests.support.jobs import ROOT, read_metrics
from tests.support.scenarios import full_rows, run_scenario
from torchtitan.errors import UserError
from torchtitan.models.shape import Shape
from torchtitan.utils.plugins import import_custom

GPT = {"experimental.custom_import": ROOT / "examples/parallel_gpt.py", "model.name": "parallel_gpt"}


def test_a_trainer_yields_each_steps_record(tmp_path):
    values = {"job.dump_folder": str(tmp_path), "model.n_layers": 1, "training.steps": 4, "metrics.log_freq": 2}
    values |= {"validation.enable": True, "validation.steps": 1}
    with torchtitan.build_trainer(torchtitan.load_config(overrides=values)) as trainer:
        records = list(trainer.steps())
    assert [record.step for record in records] == [1, 2, 3, 4]
    assert [line["loss"] for line in read_metrics(tmp_path)] == [records[index].loss for index in (0, 1, 3)]
    assert records[0].validation is None and records[3].validation.tokens == 8 * 128


def test_a_second_architecture_gets_pipelines_fsdp_checkpoints_and_early_stepping(jobs):
    settings = GPT | {"checkpoint.enable": True, "lr_scheduler.total_steps": 10, "lr_scheduler.warmup_steps": 10}
    first = run_scenario(jobs, "pp=2 ZBVZeroBubble fsdp=2 early", settings | {"training.steps": 5})
    second = run_scenario(jobs, "ac early", settings | {"training.steps": 10, "job.dump_folder": first.dump})

    import_custom(str(GPT["experimental.custom_import"]))
    model = importlib.import_module("parallel_gpt").ParallelGPT(Shape(64, 5, 4, 2, 67, 259))
    model.load_state_dict(first.whole("initial"))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    for line, (inputs, labels) in zip(read_metrics(first.dump), first.batches + second.batches, strict=True):
        loss = F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), first.values["training.max_norm"])
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        optimizer.param_groups[0]["lr"] = 2e-3 * line["step"] / 10
        optimizer.step()
        optimizer.zero_grad()
    assert "no tensor-parallel plan" in run_scenario(jobs, "tp=2", GPT, status=2).output


def test_the_second_architecture_takes_a_head_size_of_its_own():
    import_custom(str(GPT["experimental.custom_import"]))
    model = importlib.import_module("parallel_gpt").ParallelGPT(Shape(64, 1, 4, 2, 67, 259, head_dim=8))
    assert model(torch.zeros(1, 4, dtype=torch.long)).shape == (1, 4, 259)


def test_a_dataset_and_a_route_of_ones_own(jobs):
    settings = {"experimental.custom_import": "examples.sums_and_halving", "training.steps": 1}
    settings |= {"training.dataset": "sums", "training.dataset_path": None, "optimizer.early_step_clipping": "halving"}
    job = run_scenario(jobs, "fsdp=2 early", settings)
    assert set(job.batches[0][0].unique().tolist()) <= {*b"0123456789 +=", 256, 257}
    assert max(moment.norm() for moment in job.whole("exp_avg").values()) == pytest.approx(0.1 * 0.78 / 2, rel=1e-5)


@pytest.mark.parametrize("location", ["absent.py", "absent.module", "not a name"])
def test_a_module_that_is_not_there_is_a_users_error(location):
    with pytest.raises(UserError, match="custom_import"):
        import_custom(location)


SANDWICH = {"experimental.custom_import": f"{ROOT}/examples/sandwich.py,examples.signum", "model.name": "sandwich"}


def test_a_block_with_a_plan_of_its_own_has_one_ranks_gradients(jobs):
    settings = SANDWICH | {"model.n_layers": 2, "training.steps": 1, "optimizer.name": "Signum"}
    alone, split = jobs.run(settings), run_scenario(jobs, "tp=2 early", settings)
    torch.testing.assert_close(split.whole("gradients"), alone.whole("gradients"), rtol=0, atol=2e-6)


def spoil_the_plan(changes):
    from examples.sandwich import Sandwich

    real = Sandwich.block_tensor_plan
    Sandwich.block_tensor_plan = lambda self: {name: style for name, style in (real(self) | changes).items() if style}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"up": ColwiseParallel(), "down": RowwiseParallel()}, "gives up only this rank's positions"),
        *full_rows(({"norms.1": None, "norms.3": None}, "leaves out norms.1.weight, norms.3.weight")),
    ],
)
def test_a_plan_that_would_be_wrong_in_silence_is_refused(jobs, changes, message):
    settings = SANDWICH | {"experimental.custom_import": "examples.sandwich", "model.ffn_hidden_dim": 64}
    assert message in run_scenario(jobs, "tp=2", settings, prepare=partial(spoil_the_plan, changes), status=2).output


def spoil_the_second_layers_plan():
    from examples.sandwich import Sandwich

    changes = {1: {"up": ColwiseParallel(), "down": RowwiseParallel()}}
    Sandwich.layer_tensor_plan = lambda self, layer: self.block_tensor_plan() | changes.get(layer, {})


@pytest.mark.full
def test_each_layers_own_plan_is_checked(jobs):
    settings = SANDWICH | {"experimental.custom_import": "examples.sandwich", "model.ffn_hidden_dim": 64}
    job = run_scenario(jobs, "tp=2", settings, prepare=spoil_the_second_layers_plan, status=2)
    assert "gives up only this rank's positions" in job.output
