"""Whatever is loaded, reset or changed at a start, the step, schedule, data position and length agree."""

import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import chain, combinations

import pytest

from tests.integration.test_experts import SPARSE
from tests.support.jobs import ROOT, as_flags, command, read_metrics
from torchtitan import build_trainer, load_config
from torchtitan.checkpoint.saver import Saver
from torchtitan.checkpoint.start import preview_start
from torchtitan.config.checks import RESTARTABLE_STATE
from torchtitan.validator import Validator

SAVING = {"model.n_layers": 1, "training.global_batch_size": 4, "training.local_batch_size": 4}
SAVING |= {"checkpoint.enable": True, "checkpoint.interval": 2, "training.steps": 4}
TOKENS_A_STEP = 4 * 24


@pytest.fixture(scope="module")
def parent(jobs):
    """Four steps, of which the third was skipped."""
    return jobs.run(SAVING | {"training.skip_steps": ["3"], "lr_scheduler.total_steps": 10})


@pytest.fixture
def resuming(parent, tmp_path):
    """The settings that resume a copy of the parent."""
    shutil.copytree(parent.dump, tmp_path / "copy")
    return SAVING | {"job.dump_folder": tmp_path / "copy", "lr_scheduler.total_steps": 10}


@pytest.mark.parametrize("keeps_its_size", [False, True])
def test_a_token_budget_counts_from_the_checkpoint_that_is_loaded(jobs, resuming, keeps_its_size):
    shard = resuming["job.dump_folder"] / "checkpoint/step-4/__0_0.distcp"
    shard.write_bytes(bytes(shard.stat().st_size if keeps_its_size else 100))
    budget = {"training.steps": None, "training.max_tokens": 10 * TOKENS_A_STEP, "training.global_batch_size": 16}
    previewed = preview_start(load_config(as_flags(jobs.values(resuming | budget))))
    assert previewed.step == (4 if keeps_its_size else 2)  # only training reads the tensors
    job = jobs.run(resuming | budget)
    assert job.column("step") == [3, 4] and job.column("tokens_seen")[-1] == 10 * TOKENS_A_STEP


SUBSETS = list(chain.from_iterable(combinations(RESTARTABLE_STATE, size) for size in range(5)))


@pytest.mark.parametrize("excluded", SUBSETS, ids="+".join)
def test_each_state_is_reset_or_kept_as_asked(jobs, parent, resuming, excluded):
    first = 0 if "train_state" in excluded else 4
    budget = {"training.steps": None, "training.max_tokens": (first + 1) * TOKENS_A_STEP}
    job = jobs.run(resuming | budget | {"checkpoint.exclude_from_loading": list(excluded) or None})
    assert job.column("step") == [first + 1] and job.column("tokens_seen") == [(first + 1) * TOKENS_A_STEP]
    assert job.column("lr") == pytest.approx([2e-3 * (1 / 3 if "lr_scheduler" in excluded else 6 / 7)])
    assert {count.item() for count in job.whole("step").values()} == {1 if "optimizer" in excluded else 4}
    repeats = [bool((inputs == job.batches[0][0]).all()) for inputs, _ in parent.batches]
    assert repeats == ["dataloader" in excluded, False, False, False]
    assert [line["step"] for line in read_metrics(job.dump)] == list(range(1, first + 2))


def test_a_run_that_extends_config_toml_inherits_no_one_time_request(jobs, resuming, tmp_path):
    request = {"checkpoint.load_step": 2, "checkpoint.exclude_from_loading": ["optimizer"], "checkpoint.branch": "b"}
    dump = jobs.run(resuming | request).dump
    branch = {"job.dump_folder": tmp_path / "branch", "training.steps": 5}
    branch |= {"checkpoint.initial_load_path": dump / "checkpoint/step-4", "checkpoint.initial_load_model_only": False}
    for path in (dump / "config.toml", dump / "checkpoint/step-4/config.toml"):
        options = load_config(["--job.config_file", str(path)]).checkpoint
        assert (options.load_step, options.exclude_from_loading, options.branch) == (
            -1,
            [],
            load_config().checkpoint.branch,
        )
    result = command("train", "--job.config_file", dump / "config.toml", *as_flags(branch))
    assert "Resumed from" in result.stdout and "exclude_from_loading" not in result.stdout, result.stderr


def test_a_checkpoint_under_another_steps_name_is_refused_and_kept(jobs, resuming):
    checkpoints = resuming["job.dump_folder"] / "checkpoint"
    (checkpoints / "step-4").rename(checkpoints / "step-6")
    assert "Rename it to step-4" in jobs.run(resuming | {"training.steps": 8}, status=2).output
    assert (checkpoints / "step-6/manifest.json").exists()


def die_in_validation():
    Validator.run = lambda self, step: os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("freq", [2, 100], ids=["within the run", "the final one"])
def test_a_validation_that_was_killed_runs_once_at_the_restart(jobs, tmp_path, freq):
    settings = SAVING | {"validation.enable": True, "validation.held_out_share": 0.01, "validation.freq": freq}
    expected = read_metrics(jobs.run(settings).dump, "validation_loss")
    settings["job.dump_folder"] = tmp_path
    jobs.run(settings, prepare=die_in_validation, status=-signal.SIGKILL)
    for _ in range(2):
        assert read_metrics(jobs.run(settings).dump, "validation_loss") == expected


def test_eval_holds_out_a_share_of_the_runs_own_data_and_names_it(jobs):
    job = jobs.run(SAVING | {"validation.enable": True, "validation.held_out_share": 0.01})
    flags = "--json", "--validation.held_out_share", 0.01, "--training.mixed_precision_param", "float32"
    result = command("eval", job.dump / "checkpoint/step-4", *flags)
    (own,) = read_metrics(job.dump, "validation_loss")
    assert json.loads(result.stdout)["loss"] == pytest.approx(own["validation_loss"], abs=1e-5)
    assert f"on the held-out share of {jobs.tokens}" in result.stderr


def test_data_marks_the_steps_that_the_parent_of_a_branch_skipped(jobs, parent):
    branch = SAVING | {"checkpoint.initial_load_path": parent.dump / "checkpoint/step-4", "training.steps": 6}
    job = jobs.run(branch | {"checkpoint.initial_load_model_only": False})
    rows = command("data", "--json", "--step", 1, "--count", 6, *as_flags(job.values)).stdout.splitlines()
    assert {row["step"] for row in map(json.loads, rows) if row["skipped_listed"]} == {3}


def test_the_python_api_writes_a_seed_checkpoint_and_trains_nothing(jobs):
    values = jobs.values(SAVING | {"checkpoint.create_seed_checkpoint": True, "debug.deterministic": None})
    with build_trainer(load_config(as_flags(values))) as trainer:
        assert list(trainer.steps()) == []
    assert [path.name for path in values["job.dump_folder"].glob("checkpoint/step-*")] == ["step-0"]


def test_a_new_run_from_sparse_weights_starts_with_equal_shares(jobs):
    weights = jobs.run(SAVING | SPARSE).dump / "checkpoint/step-4"
    job = jobs.run(SAVING | SPARSE | {"checkpoint.initial_load_path": weights, "training.steps": 1})
    assert job.column("metrics")[0]["balance_loss"] == pytest.approx(1)


WITH_A_GATE = """
import torch, torchtitan
from torchtitan.models.transformer import Llama

class Gated(Llama):
    loss_term_names = %r

    def __init__(self, shape):
        super().__init__(shape)
        if %r:
            self.gate = torch.nn.Parameter(torch.empty(1))

    def initial_value(self, name):
        return 1.0 if name == "gate" else super().initial_value(name)

torchtitan.register_model("gated", Gated, {"debugmodel": {"dim": 64, "n_layers": 1, "n_heads": 4}})
"""


def test_a_top_level_weight_that_the_model_lacks_and_a_reserved_loss_name_are_refused(jobs, tmp_path):
    def run(number, terms, has_gate, changes, status):
        (path := tmp_path / f"model_{number}.py").write_text(WITH_A_GATE % (terms, has_gate))
        return jobs.run(SAVING | {"experimental.custom_import": path, "model.name": "gated"} | changes, status=status)

    seed = run(0, (), True, {"checkpoint.create_seed_checkpoint": True}, 0).dump / "checkpoint/step-0"
    assert "it has gate, which the model lacks" in run(1, (), False, {"checkpoint.initial_load_path": seed}, 2).output
    refused = run(2, ("z_loss", "loss"), False, {}, 2).output
    assert "has 'z_loss', which is a metric" in refused and "has 'loss', which is a metric" in refused


def test_options_without_effect_in_this_run_get_a_warning(jobs, parent):
    settings = {"model.frozen": ["tok_embeddings.*", "layers.*"], "optimizer.name": "Muon", "training.spike_sigma": 6}
    settings |= {"optimizer.param_groups": [{"pattern": "tok_embeddings.*", "lr": 1.0}], "checkpoint.load_only": True}
    output = jobs.run(SAVING | settings | {"checkpoint.initial_load_path": parent.dump / "checkpoint/step-4"}).output
    warnings = "".join(line for line in output.splitlines() if "No effect" in line)
    assert all(word in warnings for word in ("param_groups", "name = Muon", "spike_sigma", "checkpoint.interval"))


SWEEP = """
import os, sys, time, torchtitan

for name in "ab":
    with torchtitan.build_trainer(torchtitan.load_config([*sys.argv[1:], "--job.dump_folder", name])) as trainer:
        trainer.run()
    time.sleep(os.environ["RANK"] == "0")
"""


@pytest.mark.full
def test_one_torchrun_job_holds_several_runs_although_rank_0_comes_late(jobs, tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP)
    flags = as_flags(jobs.values(SAVING | {"training.local_batch_size": 2, "comm.init_timeout_seconds": 30}))
    torchrun = "torch.distributed.run --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:0"
    line = [sys.executable, "-m", *torchrun.split(), "--local-addr", "127.0.0.1", "sweep.py", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(line, cwd=tmp_path, env=environment, check=True, timeout=120)
    first, second = ([line["loss"] for line in read_metrics(tmp_path / name)] for name in "ab")
    assert len(first) == 4 and first == second


def test_prepare_caches_the_validation_stream_that_a_run_on_several_ranks_reads(jobs, tmp_path):
    (tmp_path / "train.jsonl").write_text("".join(json.dumps({"text": f"row {n} " * 9}) + "\n" for n in range(99)))
    settings = {"validation.enable": True, "validation.dataset": f"hf:{tmp_path}", "validation.dataset_split": "train"}
    settings |= {"validation.steps": 1, "training.global_batch_size": None, "training.local_batch_size": 2}
    settings |= {"model.n_layers": 1, "training.steps": 1, "training.data_cache_path": jobs.new_folder("cache")}
    assert command("prepare", *as_flags(jobs.values(settings)), environment={"NGPU": "2"}).returncode == 0
    prepared = set(settings["training.data_cache_path"].glob("*.tokens"))
    jobs.run(settings, ranks=2)
    assert prepared and set(settings["training.data_cache_path"].glob("*.tokens")) == prepared


def test_exported_weights_have_the_mode_of_other_new_files(parent, tmp_path):
    assert command("export", parent.dump / "checkpoint/step-4", tmp_path / "out").returncode == 0
    assert (tmp_path / "out/model.safetensors").stat().st_mode == (tmp_path / "out/config.json").stat().st_mode


def die_at_the_next_checkpoint():
    Saver.save = lambda *arguments, **options: os.kill(os.getpid(), signal.SIGKILL)


def test_config_toml_keeps_a_request_until_a_checkpoint_holds_its_effect(jobs, resuming):
    request = {"checkpoint.exclude_from_loading": ["optimizer"], "training.steps": 6}
    dump = jobs.run(resuming | request, prepare=die_at_the_next_checkpoint, status=-signal.SIGKILL).dump
    job = jobs.run(resuming | {"job.config_file": dump / "config.toml", "training.steps": 6})
    assert {count.item() for count in job.whole("step").values()} == {2}
