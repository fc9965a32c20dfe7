"""The commands as a user runs them."""

import math
import os
import pty
import re
import subprocess
import sys

import pytest
import tomli
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.jobs import ROOT, as_flags, command, read_metrics
from tests.support.probe import Spike
from tests.support.scenarios import assert_same_training, full, run_scenario


def run_train(*flags, **environment):
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"  # noqa: PTH120
    variables = {**os.environ, "PATH": path, **environment}
    return subprocess.run([ROOT / "run_train.sh", *map(str, flags)], env=variables, capture_output=True, text=True)


@pytest.mark.not_on_mock("it counts no memory")
def test_the_default_run_learns(tmp_path):
    result = run_train("--job.dump_folder", tmp_path, "--training.steps", 20, NGPU="1")
    assert (result.returncode, result.stderr) == (0, "")
    lines = read_metrics(tmp_path)
    assert [line["step"] for line in lines] == [1, 10, 20]
    assert lines[0]["loss"] - lines[-1]["loss"] > 2
    assert (lines[-1]["tokens_seen"], lines[0]["total_steps"]) == (20 * 8 * 128, 20)
    assert f"{lines[0]['parameters']:,} parameters" in result.stdout
    assert all(0 < line["mfu"] < 1.5 for line in lines)
    assert lines[0]["lr"] == pytest.approx(8e-5)
    assert min(lines[-1]["tokens_per_second"], lines[-1]["peak_memory_gib"]) > 0
    assert tomli.loads((tmp_path / "config.toml").read_text())["training"]["steps"] == 20
    log = (tmp_path / "train.log").read_text()
    assert f"loss {lines[-1]['loss']:7.4f}" in log and "\x1b" not in log + result.stdout
    (events,) = (tmp_path / "tb").iterdir()
    scalars = EventAccumulator(str(events)).Reload().Scalars("loss_metrics/global_avg_loss")
    assert [scalar.value for scalar in scalars] == pytest.approx([line["loss"] for line in lines])


def test_a_pipeline_steps_in_backward_and_shows_the_true_loss_on_rank_0(jobs):
    values = jobs.values({"training.steps": 7})
    flags = ["--experimental.pipeline_parallel_degree", 2, "--optimizer.early_step_in_backward"]
    result = run_train(*as_flags(values), *flags, NGPU="2")
    assert (result.returncode, result.stderr) == (0, "")
    losses = [line["loss"] for line in read_metrics(values["job.dump_folder"])]
    assert losses == pytest.approx(jobs.baseline(values)[1].losses, abs=1e-4)
    assert result.stdout.count(f"loss {losses[-1]:7.4f}") == 1
    assert result.stdout.count("Clipping: route exact") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--training.stpes", 3], "Did you mean training.steps?"),
        (["--parallelism.tensor_parallel_degree", 3], "needs a multiple of 3 ranks"),
        (["--training.dataset_path", "no/such/data.txt"], "no/such/data.txt does not exist"),
    ],
)
def test_a_bad_configuration_is_reported_once(tmp_path, flags, cause):
    result = command("launch", "--job.dump_folder", tmp_path / "out", *flags, environment={"NGPU": "2"})
    assert result.returncode == 2
    assert result.stderr.count(cause) == 1 and "Traceback" not in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.full
def test_bad_data_that_only_the_ranks_find_is_reported_once(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "fine"}\n{"text": oops}\n')
    flags = ["--job.dump_folder", tmp_path, "--training.dataset_path", tmp_path / "data.jsonl"]
    result = command("launch", *flags, environment={"NGPU": "2"})
    assert result.returncode == 2
    assert result.stderr.count("data.jsonl, line 2") == 1 and "Traceback" not in result.stderr


@pytest.mark.full
def test_torchrun_starts_the_same_training(jobs):
    values = jobs.values({"training.local_batch_size": 12})
    torchrun = "-m torch.distributed.run --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:0"
    line = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", "-m", "torchtitan.train"]
    subprocess.run([*line, *as_flags(values)], cwd=ROOT, check=True, capture_output=True, timeout=200)
    losses = [line["loss"] for line in read_metrics(values["job.dump_folder"])]
    assert losses == pytest.approx(jobs.baseline(values)[1].losses, abs=1e-4)


@pytest.mark.parametrize("how", ["colour", *full("flag", "NO_COLOR")])
def test_a_terminal_gets_a_progress_bar_and_user_text_stays_text(jobs, monkeypatch, how):
    values = jobs.values({"job.description": "[bold]x[/oops] \x1b[2J", "training.steps": 3})
    values["metrics.disable_color_printing"] = how == "flag"
    monkeypatch.setenv("NO_COLOR", "1" if how == "NO_COLOR" else "")
    reader, terminal = pty.openpty()
    line = [sys.executable, "-m", "torchtitan.train", *as_flags(values)]
    process = subprocess.Popen(line, cwd=ROOT, stdout=terminal, env={**os.environ, "TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with pytest.raises((OSError, EOFError)):  # the terminal closes with the process
        while True:
            shown += os.read(reader, 4096) or input()
    assert process.wait() == 0
    assert b"tokens/s  left" in shown and b"3/3" in shown
    assert rb"[bold]x[/oops] \x1b[2J" in shown
    assert bool(re.search(rb"\x1b\[[39]\d(;\d+)*m", shown)) == (how == "colour")


@pytest.mark.parametrize("scenario", ["single", "foreach", "pp=2", "fsdp=2 inf-norm"])
def test_a_step_that_is_not_finite_changes_nothing(jobs, scenario):
    spikes = (Spike(4, "layers.4.ffn_norm.weight", math.nan, 60), Spike(5, "output.weight", math.inf))
    job = run_scenario(jobs, scenario, {"metrics.log_freq": 10, "training.steps": 7}, spikes=spikes)
    assert_same_training(jobs, job, spikes)
    skipped = [(line["step"], line["grad_norm"]) for line in read_metrics(job.dump) if line["skipped"]]
    assert skipped == [(4, None), (5, None)]


def test_a_run_of_skipped_steps_stops_the_job(jobs):
    spikes = [Spike(step, "norm.weight", math.nan) for step in (2, 4, 5, 6)]
    job = run_scenario(jobs, "pp=2", {"training.max_skipped_steps": 3}, spikes=spikes, status=1)
    assert "not finite in 3 steps in a row, up to step 6" in job.output and "Traceback" not in job.output


@pytest.mark.parametrize("scenario", ["single", *full("pp=2 Interleaved1F1B fsdp=2 early tied")])
def test_a_resumed_run_equals_the_uninterrupted_one(jobs, scenario):
    schedule = {"lr_scheduler.total_steps": 10, "lr_scheduler.decay_type": "cosine", "checkpoint.enable": True}
    uninterrupted = run_scenario(jobs, scenario, schedule | {"training.steps": 10})
    same_folder = schedule | {"job.dump_folder": jobs.new_folder("dump")}
    for steps in (2, 6, 10):
        resumed = run_scenario(jobs, scenario, same_folder | {"training.steps": steps})
    assert resumed.column("step") == [7, 8, 9, 10]
    for key in ("weights", "exp_avg", "exp_avg_sq", "step"):
        torch.testing.assert_close(resumed.whole(key), uninterrupted.whole(key), rtol=0, atol=0)
    for key in ("step", "loss", "grad_norm", "lr", "tokens_seen"):
        assert [line[key] for line in read_metrics(resumed.dump)] == uninterrupted.column(key)


def test_config_prints_what_loads_back_and_imports_no_torch(tmp_path):
    printed = command("config", "--training.norm_type", "inf", environment={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "pydantic" in printed.stderr and "| torch\n" not in printed.stderr and " torch." not in printed.stderr
    (tmp_path / "a.toml").write_text(printed.stdout)
    assert command("config", "--job.config_file", tmp_path / "a.toml").stdout == printed.stdout
    assert "norm_type = inf" in printed.stdout


def test_an_ascii_locale_changes_nothing(tmp_path):
    (tmp_path / "a.toml").write_text('[job]\ndescription = "Zoë"', encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Zoë" in command("config", "--job.config_file", tmp_path / "a.toml", environment=ascii_only).stdout
