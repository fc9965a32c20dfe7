"""Earlier releases train from the repository's history, and today's code resumes from what they stored."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.jobs import ROOT, SMALL, read_metrics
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


def train_with(release, folder):
    """The settings of each of the release's runs, once it has trained them."""
    check_out(release, folder)
    runs = write_runs(folder)
    for name, (examples, keys) in EXAMPLES.items():
        module = folder / f"{name}.py"  # the first release imports only one module
        module.write_text(f"import sys; sys.path.insert(0, '{folder}/examples'); import {', '.join(examples)}")
        runs[name] = TINY | keys | {"experimental.custom_import": str(module), "optimizer.early_step_in_backward": True}
    common = {"training.steps": LAST_STEP, "checkpoint.interval": SAVED_STEP}
    common["training.data_cache_path"] = str(folder / "cache")
    runs = {name: runs[name] | common | {"job.dump_folder": str(folder / name)} for name in RUNS[release]}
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

    without_defaults = dict.fromkeys([*SMALL, "training.dataset_path"])
    job = cpu_jobs.run(without_defaults | settings | {"checkpoint.load_step": SAVED_STEP})

    assert job.column("loss") == pytest.approx(expected[SAVED_STEP:], rel=1e-5)
    assert cached and cache_entries(settings) == cached, "the data was tokenized again"
