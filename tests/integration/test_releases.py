"""Earlier releases train from the repository's history, and today's code resumes from what they stored."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support import chat, producer_folders
from tests.support.jobs import ROOT, SMALL, as_flags, read_metrics
from tests.support.kinds_of_run import TINY, write_runs

pytestmark = pytest.mark.not_on_mock("the releases train on the CPU")

FIRST, SECOND = "e4488ad", "7bfbcc3"
SAVED_STEP, LAST_STEP = 3, 6
# Each release's own copies of these examples, and the keys that use them.
EXAMPLES = {
    "gpt_examples": (
        ["parallel_gpt", "sums_and_halving"],
        {"model.name": "parallel_gpt", "training.dataset": "sums", "optimizer.early_step_clipping": "halving"},
    ),
    "sandwich_examples": (
        ["sandwich", "signum", "focal_loss", "inverse_sqrt", "largest_gradient"],
        {"model.name": "sandwich", "optimizer.name": "Signum", "training.loss": "focal"}
        | {"lr_scheduler.name": "inverse_sqrt"},
    ),
}
RUNS = {FIRST: ["dense", "gpt_examples"], SECOND: ["dense", "sparse", "muon", "chat", "streamed", *EXAMPLES]}
# Runs on data that the second release read in another way, and what the warning says that a new run would do.
MISREAD = {
    "validation_shard": r"would leave out \S+_val_000000\.npy\.",
    "tool_arguments": "would get other tokens",
    "dropped_tool_calls": r"would refuse it: \S+, line 1",
}
WITHOUT_DEFAULTS = dict.fromkeys([*SMALL, "training.dataset_path"])
TRAIN_ALL = """
import json, sys, torchtitan
for settings in json.loads(sys.argv[1]):
    with torchtitan.build_trainer(torchtitan.load_config(overrides=settings)) as trainer:
        trainer.run()
"""


def check_out(release, folder):
    archive = subprocess.run(["git", "archive", release, "torchtitan", "examples"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the project lacks the commit {release}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def write_misread_runs(folder):
    (shards := folder / "shards").mkdir()
    producer_folders.build_nanogpt(shards)
    on_shards = {"training.dataset_path": str(shards), "training.seq_len": 4}
    validation = {"validation.enable": True, "validation.dataset_path": str(shards)}
    calls = [{"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}]
    rows = [[*messages[:-1], messages[-1] | {"tool_calls": calls}] for messages in chat.conversations(40)]
    on_calls = {"training.dataset_path": str(chat.write_rows(folder / "calls.jsonl", rows)), "training.seq_len": 192}
    runs = {"validation_shard": TINY | on_shards | validation}
    for name, style in {"tool_arguments": "llama3", "dropped_tool_calls": "chatml"}.items():
        runs[name] = TINY | on_calls | {"model.tokenizer_path": str(chat.write_tokenizer(folder / style, style))}
    return runs


def train_with(release, folder):
    """The settings of each of the release's runs, once it has trained them."""
    check_out(release, folder)
    runs = write_runs(folder) | write_misread_runs(folder)
    for name, (examples, keys) in EXAMPLES.items():
        module = folder / f"{name}.py"  # the first release imports only one module
        module.write_text(f"import sys; sys.path.insert(0, '{folder}/examples'); import {', '.join(examples)}")
        runs[name] = TINY | keys | {"experimental.custom_import": str(module), "optimizer.early_step_in_backward": True}
    common = {"training.steps": LAST_STEP, "checkpoint.interval": SAVED_STEP}
    common["training.data_cache_path"] = str(folder / "cache")
    names = [*RUNS[release], *(MISREAD if release == SECOND else ())]
    runs = {name: runs[name] | common | {"job.dump_folder": str(folder / name)} for name in names}
    line = [sys.executable, "-c", TRAIN_ALL, json.dumps(list(runs.values()))]
    environment = os.environ | {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    training = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
    assert training.returncode == 0, training.stderr
    return runs


def cache_entries(settings):
    return {path.name: path.stat().st_mtime_ns for path in Path(settings["training.data_cache_path"]).glob("*.tokens")}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return {release: train_with(release, tmp_path_factory.mktemp(release)) for release in RUNS}


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in RUNS for name in RUNS[release]])
def test_a_releases_checkpoint_resumes_from_its_cache_to_the_same_losses(cpu_jobs, stored, release, name):
    settings = stored[release][name]
    expected = [line["loss"] for line in read_metrics(settings["job.dump_folder"])]
    cached = cache_entries(settings)

    job = cpu_jobs.run(WITHOUT_DEFAULTS | settings | {"checkpoint.load_step": SAVED_STEP})

    assert job.column("loss") == pytest.approx(expected[SAVED_STEP:], rel=1e-5)
    assert cached and cache_entries(settings) == cached, "the data was tokenized again"
    assert "A new run" not in job.output


def copy_of(settings, folder):
    """The run in a dump folder of its own, and without its cache."""
    shutil.copytree(settings["job.dump_folder"], folder / "run")
    return settings | {"job.dump_folder": str(folder / "run"), "training.data_cache_path": str(folder / "cache")}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", MISREAD)
def test_a_run_keeps_the_data_that_it_misread_through_all_resumes(cpu_jobs, stored, name, ranks, tmp_path):
    settings = copy_of(stored[SECOND][name], tmp_path)
    expected = [line["loss"] for line in read_metrics(settings["job.dump_folder"])]
    validated = read_metrics(settings["job.dump_folder"], "validation_loss")

    # The second job resumes from a checkpoint that the first wrote, and after the data has moved.
    settings |= {"checkpoint.interval": 1, "checkpoint.keep_latest_k": 0}
    first = cpu_jobs.run(WITHOUT_DEFAULTS | settings | {"checkpoint.load_step": SAVED_STEP})
    shutil.rmtree(settings["training.data_cache_path"], ignore_errors=True)
    path = Path(settings["training.dataset_path"])
    (moved := tmp_path / f"moved{path.suffix}").symlink_to(path)
    changes = {"checkpoint.load_step": SAVED_STEP + 1, "training.dataset_path": moved}
    changes["training.local_batch_size"] = settings["training.local_batch_size"] // ranks
    second = cpu_jobs.run(WITHOUT_DEFAULTS | settings | changes, ranks)

    for job, start in ((first, SAVED_STEP), (second, SAVED_STEP + 1)):
        assert job.column("loss") == pytest.approx(expected[start:], rel=1e-5)
        assert re.search(f"A new run {MISREAD[name]}", job.output)
    for line, before in zip(read_metrics(second.dump, "validation_loss"), validated, strict=True):
        assert line["validation_loss"] == pytest.approx(before["validation_loss"], rel=1e-5)


def test_data_prepare_and_eval_read_as_the_run_did(cpu_jobs, stored, tmp_path):
    settings = copy_of(stored[SECOND]["validation_shard"], tmp_path)
    (validated,) = read_metrics(settings["job.dump_folder"], "validation_loss")
    step = Path(settings["job.dump_folder"], "checkpoint", f"step-{LAST_STEP}")

    def output(*arguments):
        done = cpu_jobs.command(*arguments)
        assert done.returncode == 0, done.stderr
        return done

    evaluated = output("eval", step, "--json", "--validation.dataset_path", settings["validation.dataset_path"])
    assert json.loads(evaluated.stdout)["loss"] == pytest.approx(validated["validation_loss"], rel=1e-5)
    prepared = output("prepare", *as_flags(settings))
    assert "60 tokens in 14 sequences" in prepared.stdout + prepared.stderr

    # A reset adopts the latest rules, and the earlier steps can still be shown.
    settings |= {"checkpoint.exclude_from_loading": ["dataloader"], "training.steps": LAST_STEP + 2}
    assert "A new run" not in cpu_jobs.run(WITHOUT_DEFAULTS | settings).output
    rows = output("data", "--step", LAST_STEP - 3, "--count", 6, "--json", *as_flags(settings)).stdout.splitlines()
    saw_validation = {row["step"] for row in map(json.loads, rows) if max(row["inputs"]) >= 200}
    assert saw_validation and max(saw_validation) <= LAST_STEP
