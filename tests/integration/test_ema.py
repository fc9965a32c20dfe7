"""ema.decay against plain loops, and the commands that take the EMA from a checkpoint."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.support import own_models, reference
from tests.support.jobs import as_flags, read_metrics
from tests.support.probe import Spike
from tests.support.scenarios import TOLERANCES, full, run_scenario, settings_of
from tests.unit.optim.test_container import trainer_for
from torchtitan.checkpoint.manifest import Manifest
from torchtitan.checkpoint.state import CheckpointReader
from torchtitan.cli import estimate, export, generate
from torchtitan.cli import eval as evaluate
from torchtitan.errors import JobError, UserError
from torchtitan.tools.saved_model import load_model, resolve_saved_model

DECAY = 0.7
RUN = {"ema.decay": DECAY, "model.n_layers": 2, "training.steps": 6, "job.sample_tokens": 0}
SAVING = {"checkpoint.enable": True, "checkpoint.interval": 2}
VALIDATING = {"validation.enable": True, "validation.freq": 2, "validation.steps": 1}
DEEPSEEK = {"model.name": "deepseek_v3", "model.n_kv_heads": None, "model.expert_hidden_dim": 16}
DEEPSEEK |= {"model.q_lora_rank": 32, "model.router_bias_rate": 0.01}
# Step 2 is replayed, if the gradients are freed in backward, and step 3 is skipped.
SPIKES = (Spike(2, "tok_embeddings.weight", 100), Spike(3, "tok_embeddings.weight", math.nan))


def step_folder(dump, step):
    return dump / f"checkpoint/step-{step}"


def saved(folder, prefix="ema."):
    reader = CheckpointReader(folder)
    return reader.read({name: reader.empty_like(prefix + name) for name in reader.keys_under(prefix)}, prefix)


def assert_equal(found, expected):
    # Checkpoints are read to the CPU, and a trainer may be on a GPU.
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def copy_of(tensors):
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def weights_of(trainer):
    return copy_of(dict(trainer.saver.model.tensors()))


def reference_ema(job):
    averages = {name: weight.double() for name, weight in job.whole("initial").items()}

    class AveragingAdamW(torch.optim.AdamW):
        def step(self):
            super().step()
            for group in self.param_groups:
                name, (weight,) = group["weight_name"], group["params"]
                if weight.grad is not None:
                    averages[name] = DECAY * averages[name] + (1 - DECAY) * weight.detach()

    reference.train(job.whole("initial"), job.batches, job.values, SPIKES, make_optimizer=AveragingAdamW)
    return averages


def assert_same_average(*two_jobs):
    found, expected = (saved(step_folder(job.dump, 6)) for job in two_jobs)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    found, expected = (read_metrics(job.dump, "validation_loss_ema")[-1]["validation_loss_ema"] for job in two_jobs)
    assert found == pytest.approx(expected, rel=1e-5)


def eval_loss(jobs, capsys, folder, *flags):
    data = {"validation.dataset_path": jobs.tokens, "validation.steps": 1, "training.local_batch_size": 24}
    capsys.readouterr()
    evaluate.main([str(folder), "--json", *flags, *as_flags(data | {"training.mixed_precision_param": "float32"})])
    return json.loads(capsys.readouterr().out)["loss"]


@pytest.mark.parametrize(
    "scenario",
    [
        "fsdp=2 early",
        "pp=2 ZBVZeroBubble tied",  # rank 0 holds both copies of the tied weight
        *full("single", "pp=2 fsdp=2 tied", "tp=2 fsdp=2 offload early", "ddp=2 cp=2 ac"),
    ],
)
def test_it_matches_a_plain_loop_and_resumes_in_another_layout(jobs, scenario, capsys):
    settings = RUN | SAVING | VALIDATING | {"validation.dataset_path": jobs.tokens}
    job = run_scenario(jobs, scenario, settings, spikes=SPIKES)
    frees_gradients = "early" in scenario and "offload" not in scenario
    assert job.column("skipped")[2] and job.column("replayed")[1] == frees_gradients
    found, expected, initial = saved(step_folder(job.dump, 6)), reference_ema(job), job.whole("initial")
    assert found.keys() == expected.keys()

    def distance(tensors):
        return torch.cat([(tensors[name] - expected[name]).flatten() for name in expected]).norm()

    assert distance(found) < TOLERANCES["float32"][-1] * distance(initial)
    last = read_metrics(job.dump, "validation_loss")[-1]
    assert abs(last["validation_loss_ema"] - last["validation_loss"]) > 1e-2
    loss = eval_loss(jobs, capsys, step_folder(job.dump, 6), "--ema")
    assert loss == pytest.approx(last["validation_loss_ema"], abs=1e-5)

    model = {key: value for key, value in settings_of(scenario)[0].items() if key.startswith("model.")}
    with trainer_for(jobs, RUN | SAVING | model | {"job.dump_folder": job.dump}) as trainer:
        assert_equal(trainer.ema.averages, found)


@pytest.mark.full
def test_experts_and_router_biases_are_averaged_as_on_one_rank(jobs):
    settings = RUN | DEEPSEEK | SAVING | VALIDATING | {"validation.dataset_path": jobs.tokens}
    single, sharded = (run_scenario(jobs, scenario, settings) for scenario in ("single", "pp=2 fsdp=2 ep=2"))
    assert_same_average(sharded, single)


@pytest.mark.full
@pytest.mark.parametrize("scenario", ["single", "offload early"])
def test_a_gpu_gives_the_same_average(cpu_jobs, cuda_jobs, scenario):
    settings = RUN | DEEPSEEK | SAVING | VALIDATING | {"validation.dataset_path": cpu_jobs.tokens}
    on_cpu, on_gpu = (run_scenario(jobs, scenario, settings) for jobs in (cpu_jobs, cuda_jobs))
    assert_same_average(on_gpu, on_cpu)


@pytest.mark.parametrize(
    "changes",
    [
        DEEPSEEK | {"training.dtype": "bfloat16", "model.frozen": ["tok_embeddings.*"]},
        {"experimental.custom_import": own_models.__name__, "model.name": "buffered"},  # forward replaces a buffer
    ],
    ids=["bfloat16", "buffers"],
)
def test_it_is_float32_covers_buffers_and_leaves_training_unchanged(jobs, changes):
    settings = RUN | VALIDATING | changes | {"validation.dataset_path": jobs.tokens, "training.steps": 4}
    settings |= {"training.skip_steps": ["2"]}
    with trainer_for(jobs, settings | {"ema.decay": 0}) as trainer:
        history = [weights_of(trainer), *(weights_of(trainer) for _ in trainer.steps())]
    with trainer_for(jobs, settings) as trainer:
        trainer.run()
        assert_equal(weights_of(trainer), history[-1])
        averages = trainer.ema.averages

    frozen = {"tok_embeddings.weight"} if "model.frozen" in changes else set()
    assert averages.keys() == {name for name, tensor in history[0].items() if tensor.is_floating_point()} - frozen
    for name, average in averages.items():
        expected = history[0][name].double()
        for step in (1, 3, 4):
            expected = DECAY * expected + (1 - DECAY) * history[step][name].double()
        torch.testing.assert_close(average, expected.float(), rtol=1e-6, atol=1e-8)


def test_turning_it_on_and_off_at_a_resume(jobs, tmp_path, logged):
    settings = RUN | SAVING | {"job.dump_folder": tmp_path}
    with trainer_for(jobs, settings | {"ema.decay": 0, "training.steps": 2}) as trainer:
        trainer.run()
        at_step_2 = weights_of(trainer)
    with trainer_for(jobs, settings | {"training.steps": 4}) as trainer:
        assert_equal(trainer.ema.averages, at_step_2)
        assert "ema.decay: 0.0 → 0.7" in logged() and "The checkpoint has no EMA" in logged()
        steps = trainer.steps()
        next(steps)
        at_step_3 = copy_of(trainer.ema.averages)
        trainer.request_reload(2)  # to a checkpoint without an EMA
        next(steps)
        assert_equal(trainer.ema.averages, at_step_3)
        list(steps)
    with trainer_for(jobs, settings | {"model.frozen": ["norm.weight"]}):
        assert "now frozen, such as norm.weight, is dropped" in logged()
    with trainer_for(jobs, settings | {"ema.decay": 0}) as trainer:
        trainer.run()
    assert "ema.decay: 0.7 → 0.0" in logged()
    assert saved(step_folder(tmp_path, 4)) and not saved(step_folder(tmp_path, 6))


def test_one_that_is_not_finite_is_not_saved(jobs):
    with trainer_for(jobs, RUN | SAVING) as trainer:
        trainer.ema.averages["norm.weight"][0] = math.nan
        assert trainer.saver.find_non_finite() == "the EMA of norm.weight"
        with pytest.raises(JobError, match=r"the EMA of norm\.weight holds values"):
            trainer.run()


def test_the_commands_take_it_even_from_a_last_checkpoint_of_weights_only(jobs, tmp_path, capsys):
    settings = {"training.dataset_path": None, "model.vocab_size": None, "job.dump_folder": tmp_path}
    settings |= {"checkpoint.last_save_model_only": True, "model.frozen": ["norm.weight"], "model.tie_embeddings": True}
    with trainer_for(jobs, RUN | SAVING | settings | {"training.steps": 2, "optimizer.lr": 0.1}) as trainer:
        trainer.run()
        expected = weights_of(trainer) | trainer.ema.averages
    step, exported = str(step_folder(tmp_path, 2)), str(tmp_path / "exported")
    assert not saved(step_folder(tmp_path, 2), "optimizer.")
    export.main([step, exported, "--ema"])
    for run in (resolve_saved_model(step, ema=True), resolve_saved_model(exported)):
        assert_equal(dict(load_model(run, torch.device("cpu"), torch.float32).named_weights()), expected)

    def text(*arguments):
        capsys.readouterr()
        generate.main([*arguments, "--prompt", "The", "--max_new_tokens", "20", "--dtype", "float32"])
        return capsys.readouterr().out

    assert text(step, "--ema") == text(exported) != text(step)
    with pytest.raises(UserError, match="is a Hugging Face model, which has no EMA"):
        text(exported, "--ema")


def exported_tensors(out, *arguments):
    export.main([str(arguments[0]), str(out), *map(str, arguments[1:])])
    return {name: tensor for file in out.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("flags", [["--ema"], *full([])], ids=["ema", "weights"])
@pytest.mark.parametrize(
    "model",
    [
        {"model.name": "llama3_lora", "experimental.custom_import": "examples.lora", "optimizer.lr": 0.05},
        *full(DEEPSEEK, {"model.name": "qwen2", "model.tie_embeddings": True, "training.dtype": "bfloat16"}),
    ],
    ids=lambda model: model["model.name"],
)
def test_an_averaged_export_is_the_mean_of_the_separate_exports(jobs, tmp_path, model, flags):
    with trainer_for(jobs, RUN | SAVING | model | {"job.dump_folder": tmp_path}) as trainer:
        trainer.run()
    steps = [step_folder(tmp_path, step) for step in (2, 4, 6)]
    separate = [exported_tensors(tmp_path / step.name, step, *flags) for step in steps]
    expected = {name: torch.stack([each[name] for each in separate]).double().mean(0).float() for name in separate[0]}
    copy = shutil.copytree(steps[1], tmp_path / "copy")
    flags = [*flags, "--shard_gb", 1e-4, "--average_with", *steps, copy]  # two of them are repeats
    found = exported_tensors(tmp_path / "mean", steps[0], *flags)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)
    assert len(list((tmp_path / "mean").glob("*.safetensors"))) > 1
    rounded = exported_tensors(tmp_path / "rounded", steps[0], "--dtype", "bfloat16", *flags)
    assert_equal(rounded, {name: tensor.to(rounded[name].dtype) for name, tensor in found.items()})


@pytest.mark.full
def test_checkpoints_in_a_bucket_are_averaged_like_local_ones(jobs, bucket, tmp_path):
    means = []
    for folder in (f"{bucket}/run", str(tmp_path / "run")):
        with trainer_for(jobs, RUN | SAVING | {"checkpoint.folder": folder}) as trainer:
            trainer.run()
        out = tmp_path / f"mean-{len(means)}"
        means.append(exported_tensors(out, f"{folder}/step-6", "--ema", "--average_with", f"{folder}/step-2"))
    assert means[0]
    assert_equal(*means)


def test_what_cannot_be_averaged_or_has_no_ema_is_refused(jobs, tmp_path, capsys):
    def checkpoint(name, changes):
        settings = RUN | SAVING | changes | {"training.steps": 1, "job.dump_folder": tmp_path / name}
        with trainer_for(jobs, settings) as trainer:
            trainer.run()
        return step_folder(tmp_path / name, 1)

    first, plain, out = checkpoint("first", {}), checkpoint("plain", {"ema.decay": 0}), tmp_path / "out"
    retokenized = shutil.copytree(first, tmp_path / "retokenized")
    manifest = Manifest.read(retokenized)
    replace(manifest, run=replace(manifest.run, tokenizer={"name": "", "fingerprint": "other"})).write(retokenized)
    for other, message in [
        (checkpoint("rope", {"model.rope_theta": 100}), r"its model\.rope_theta is 100"),
        (checkpoint("family", {"model.name": "qwen2"}), r"its model\.name is qwen2, not llama3"),
        (retokenized, "another tokenizer"),
        (tmp_path / "plain", "is not a step folder"),
        (plain, "plain.* has no EMA"),
    ]:
        with pytest.raises(UserError, match=message):
            exported_tensors(out, first, "--ema", "--average_with", other)
        assert not out.exists()
    with pytest.raises(UserError, match="has no EMA"):
        eval_loss(jobs, capsys, plain, "--ema")


def test_the_estimate_counts_it(jobs, capsys):
    settings = {"model.n_layers": 2, "model.frozen": ["output.weight"], "training.dtype": "bfloat16"}
    with trainer_for(jobs, RUN | settings) as trainer:
        gib = sum(average.nbytes for average in trainer.ema.averages.values()) / 2**30

    def figures(changes):
        capsys.readouterr()
        values = jobs.values(settings | changes | {"training.local_batch_size": 12})
        estimate.main(["--json", "--world_size", "2", *as_flags(values)])
        return json.loads(capsys.readouterr().out)

    for changes, key in (({}, "peak_memory_gib"), ({"training.enable_cpu_offload": True}, "offloaded_gib")):
        without, with_ema = figures(changes), figures(changes | {"ema.decay": DECAY})
        assert with_ema[key] - without[key] == pytest.approx(gib / 2)
        assert with_ema["checkpoint_gib"] - without["checkpoint_gib"] == pytest.approx(gib)
