"""Every shipped GPU config compiles for an H100 and trains, and the GPU report runs. All on the mock device."""

import math
import os
import subprocess

import pytest

from scripts.benchmarks.workloads import SHIPPED_GPU_CONFIGS
from tests.support import mock_cuda, narrowed
from tests.support.jobs import ROOT, call_on_mock, read_metrics, require_mock


def test_every_shipped_gpu_config_is_listed():
    configs = {path.stem: path.read_text() for path in ROOT.glob("train_configs/*.toml")}
    assert {name for name, text in configs.items() if 'extends = "llama3_base.toml"' in text} == {*SHIPPED_GPU_CONFIGS}


@pytest.mark.full
@pytest.mark.parametrize(("name", "world_size"), SHIPPED_GPU_CONFIGS.items())
def test_a_shipped_config_compiles_once_and_trains(tmp_path, name, world_size):
    pytest.importorskip("triton")
    changes = {"training.steps": 6, "job.dump_folder": str(tmp_path), "training.dataset": "builtin"}
    result = call_on_mock(narrowed.train, name, world_size, changes)
    assert result["kernels"] > 10 and len(set(result["graphs"])) == 1, "a later step compiled again"
    assert all(map(math.isfinite, result["losses"])) and result["losses"][-1] < result["losses"][0]
    # The one graph break that docs/formats.md lists.
    assert all("Experts.mix" in reason for reason in result["breaks"])
    assert bool(result["breaks"]) == ("a3b" in name)


@pytest.mark.full
def test_the_default_job_trains(tmp_path):
    require_mock()
    line = [ROOT / "run_train.sh", "--job.dump_folder", tmp_path, "--training.steps", "20"]
    environment = os.environ | mock_cuda.environment() | {"OMP_NUM_THREADS": "2"}
    output = subprocess.check_output(line, env=environment, text=True)
    first, *_, last = read_metrics(tmp_path)
    assert "Mock H100; bfloat16 compute" in output and last["loss"] < first["loss"] - 1


def quick_report(*arguments, environment):
    line = [ROOT / "scripts/gpu_report.sh", "--quick", "--toy", *arguments]
    return subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.full
def test_the_quick_report_prints_every_result_although_its_first_part_fails():
    require_mock()
    report = quick_report("--no-such-option", environment=mock_cuda.environment())
    assert report.stdout.count("tokens/s, MFU") == 5 and "with a replay" in report.stdout, report.stdout
    assert report.returncode == 1 and report.stdout.endswith("Failed: Tests that need a GPU\n")


def test_the_report_says_that_there_is_no_gpu():
    report = quick_report(environment={"CUDA_VISIBLE_DEVICES": ""})
    assert report.returncode == 2 and "torch sees no GPU here" in report.stdout
