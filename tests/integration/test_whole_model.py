"""A family that customizes everything outside its blocks, against a plain loop; and starting from fewer weights."""

import pytest
import tomli
import torch
import torch.nn.functional as F

from tests.support import whole_model
from tests.support.jobs import END_TOKEN, as_flags, command, read_metrics
from tests.support.scenarios import full, full_rows, run_scenario, settings_of
from torchtitan import load_config
from torchtitan.models.registry import resolve_shape

PLUGIN = {"experimental.custom_import": "tests.support.whole_model"}
SETTINGS = PLUGIN | {"model.name": "everything", "model.n_layers": 4, "model.v_dim": 10, "model.logit_cap": 2.0}
SETTINGS |= {"model.local_layers": "1,2", "training.z_loss": 0.01, "training.steps": 2, "checkpoint.enable": True}
SETTINGS |= {"lr_scheduler.warmup_steps": 0, "lr_scheduler.min_lr_factor": 1}
SETTINGS |= {"training.max_norm": 0.1}  # which every step exceeds, so that stepping in backward replays
VALIDATION = {"validation.enable": True, "validation.steps": 1, "validation.freq": 2}


def assert_matches_plain_loop(first, *later):
    shape = resolve_shape(load_config(as_flags(first.values)).model, None)
    end_token = END_TOKEN if first.values.get("training.mask_documents") else None
    batches = [batch for job in (first, *later) for batch in job.batches]
    losses, norms, gradients = whole_model.plain_loop(first.whole("initial"), batches, shape, 0.1, end_token)
    torch.testing.assert_close(first.whole("gradients"), gradients, rtol=0, atol=1e-6)
    assert all(gradient.abs().max() > 1e-4 for gradient in gradients.values())
    lines = read_metrics(first.dump)
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=2e-5)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=2e-5)
    return shape, end_token


@pytest.mark.parametrize(
    "scenario",
    [
        *("pp=2 ZBVZeroBubble tp=2 early", "cp=2 masked ac early"),
        *full("single", "fsdp=2 early", "pp=2 ZBVZeroBubble fsdp=2 early", "pp=2 InterleavedZeroBubble masked"),
        *full("tp=2 whole-logits accumulate ac-op", "cp=2 alltoall masked", "pp=2 cp=2 ac", "cp=2 tp=2 early"),
        *full("fsdp=2 tp=2 compile ac early", "pp=2 compile", "ddp=2 offload early"),
    ],
)
def test_the_family_gives_a_plain_loops_run_through_a_resume_and_validation(jobs, scenario, tmp_path):
    held_out = torch.randint(0, 259, (25,), generator=torch.Generator().manual_seed(0))
    held_out.numpy().astype("uint16").tofile(tmp_path / "held_out.bin")
    validation = VALIDATION | {"validation.dataset_path": tmp_path / "held_out.bin", "validation.token_dtype": "uint16"}
    first = run_scenario(jobs, scenario, SETTINGS | validation)
    masks = {"training.mask_documents": "masked" in scenario}
    second = jobs.run(SETTINGS | masks | {"training.steps": 3, "job.dump_folder": first.dump})
    shape, end_token = assert_matches_plain_loop(first, second)

    logits, _ = whole_model.everything_logits(first.whole("weights"), held_out[None, :-1], shape, end_token)
    (line,) = read_metrics(first.dump, "validation_loss")
    assert line["validation_loss"] == pytest.approx(F.cross_entropy(logits[0], held_out[1:]).item(), rel=2e-5)
    saved = tomli.loads((first.dump / "config.toml").read_text())["model"]
    assert (saved["v_dim"], saved["local_layers"]) == (10, [1, 2])


@pytest.mark.full
@pytest.mark.parametrize("scenario", ["single masked", "cp=2 early", "pp=2 ZBVZeroBubble tp=2"])
def test_the_family_runs_on_a_gpu(cuda_jobs, scenario):
    assert_matches_plain_loop(run_scenario(cuda_jobs, scenario, SETTINGS | {"model.v_dim": 32}))


@pytest.mark.parametrize("flags", [[], *full(["--dry_run"])])
def test_estimate_and_the_dry_run_accept_the_family(jobs, flags):
    layout = {"parallelism.pipeline_parallel_degree": 2, "parallelism.tensor_parallel_degree": 2}
    values = as_flags(jobs.values(SETTINGS | layout | {"training.local_batch_size": 12}))
    if flags:
        for rank in ("0", "7"):
            environment = {"NGPU": "8", "RANK": rank}
            done = command("train", *values, "--comm.mode", "fake_backend", environment=environment)
            assert "The dry run passed" in done.stdout + done.stderr
    else:
        done = command("estimate", *values, environment={"NGPU": "8"})
        assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def base(jobs):
    """One step of a Llama, saved as a step folder that is a Hugging Face folder too."""
    job = jobs.run({"training.steps": 1, "checkpoint.enable": True, "checkpoint.last_save_in_hf": True})
    return job.dump / "checkpoint/step-1", job.whole("weights")


@pytest.mark.parametrize(
    ("in_hf", "scenario"), [(False, "single"), (True, "single"), *full_rows((False, "pp=2 tp=2"), (True, "fsdp=2"))]
)
def test_missing_weights_get_the_values_of_a_run_from_scratch(jobs, base, in_hf, scenario):
    folder, weights = base
    gated = PLUGIN | {"model.name": "gated", "model.gate_rank": 3, "training.steps": 1}
    start = gated | {"checkpoint.initial_load_path": folder, "checkpoint.initial_load_in_hf": in_hf}
    # The second pattern matches weights that the folder has, and those must still be loaded.
    job = run_scenario(jobs, scenario, start | {"checkpoint.initialize_missing": ["gate.*", "*norm.weight"]})
    with torch.device("meta"):
        from_scratch = whole_model.Gated(resolve_shape(load_config(as_flags(job.values)).model, None))
    from_scratch.materialize(torch.device("cpu"), load_config().debug.seed)
    expected = weights | from_scratch.gate.state_dict(prefix="gate.")
    torch.testing.assert_close(job.whole("initial"), expected, rtol=0, atol=0)

    refused = jobs.run(start | {"checkpoint.initialize_missing": ["gate.0.*"]}, status=2)
    assert "gate.1.weight" in refused.output
    assert "checkpoint.initialize_missing" in refused.output


def test_a_resume_may_change_to_a_subclass_but_not_lack_a_weight_or_change_back(jobs):
    first = jobs.run({"training.steps": 1, "checkpoint.enable": True})
    resume = PLUGIN | {"training.steps": 2, "checkpoint.enable": True, "job.dump_folder": first.dump}
    lacking = jobs.run(resume | {"model.name": "gated", "checkpoint.initialize_missing": ["gate.*"]}, status=2)
    assert "it has no gate.0.weight" in lacking.output
    assert jobs.run(resume | {"model.name": "renamed"}).column("step") == [2]
    assert "model.name was renamed and is now llama3" in jobs.run(resume | {"training.steps": 3}, status=2).output


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "scenario", "message"),
    [
        ("Hooked", "pp=2 fsdp=2", "override the model's transform_logits"),
        ("Ungathered", "tp=2", "gives table only this rank's positions"),
        ("Unplanned", "tp=2", "Add it to Unplanned.tensor_plan"),
    ],
)
def test_a_faulty_family_ends_all_ranks_with_the_reason(jobs, name, scenario, message):
    changes, ranks = settings_of(scenario)
    job = jobs.start(PLUGIN | changes | {"model.name": name}, ranks).wait()
    assert all(job.statuses)
    assert 2 in job.statuses
    assert message in job.output
