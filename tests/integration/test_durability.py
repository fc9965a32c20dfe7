"""Corruption, kills, signals, full disks and second jobs lose nothing."""

import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support.jobs import ROOT, as_flags, read_metrics
from tests.support.scenarios import full, full_rows, run_scenario, settings_of
from torchtitan.checkpoint.local_storage import LocalStorage
from torchtitan.checkpoint.writer import Writer

SAVING = {"checkpoint.enable": True, "lr_scheduler.total_steps": 20, "checkpoint.interval": 2}
ENDLESS = {"checkpoint.enable": True, "training.steps": 10**6}


def saves(dump):
    return sorted(path.name for path in (dump / "checkpoint").iterdir() if path.name != ".lock")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def logged_steps(dump):
    path = dump / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.fixture(scope="module")
def uninterrupted(jobs):
    return jobs.run(SAVING | {"training.steps": 4})


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


CORRUPTIONS = {
    "missing": Path.unlink,
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 9),
    "flipped": flip_a_byte,
}


@pytest.mark.parametrize(
    ("file", "corruption"),
    [
        pytest.param(file, corruption, marks=() if row == column else pytest.mark.full)
        for row, file in enumerate([".metadata", "manifest.json", "__0_0.distcp"])
        for column, corruption in enumerate(CORRUPTIONS)
    ],
)
def test_a_corrupt_checkpoint_is_skipped_loudly_and_fails_when_asked_for(
    jobs, uninterrupted, tmp_path, file, corruption
):
    dump = Path(shutil.copytree(uninterrupted.dump, tmp_path / "dump"))
    CORRUPTIONS[corruption](dump / "checkpoint/step-4" / file)
    settings = SAVING | {"training.steps": 4, "job.dump_folder": dump}
    assert file in jobs.run(settings | {"checkpoint.load_step": 4}, status=2).output
    job = jobs.run(settings)
    assert "step-4 IS CORRUPT" in job.output and job.column("step") == [3, 4]
    torch.testing.assert_close(job.whole("weights"), uninterrupted.whole("weights"), rtol=0, atol=0)
    assert [line["step"] for line in read_metrics(dump)] == [1, 2, 3, 4]
    assert (dump / "checkpoint/set-aside/branch-1/step-4").exists()


def test_with_every_checkpoint_corrupt_training_does_not_start(jobs, uninterrupted, tmp_path):
    dump = Path(shutil.copytree(uninterrupted.dump, tmp_path / "dump"))
    for path in dump.glob("checkpoint/*/*.distcp"):
        flip_a_byte(path)
    assert "Every checkpoint" in run_scenario(jobs, "fsdp=2", SAVING | {"job.dump_folder": dump}, status=2).output


def slow_down_rank_0():
    new_attempt = LocalStorage.new_attempt
    LocalStorage.new_attempt = lambda *arguments: time.sleep(0.4) or new_attempt(*arguments)


@pytest.mark.parametrize("mode", ["async", *full("disabled", "async_with_pinned_mem")])
def test_slow_saves_hold_their_own_step_are_pruned_and_end_before_exit(jobs, mode):
    settings = SAVING | {"checkpoint.keep_latest_k": 2, "checkpoint.async_mode": mode, "training.steps": 7}
    job = run_scenario(jobs, "fsdp=2 early", settings, prepare=slow_down_rank_0)
    assert saves(job.dump) == ["step-6", "step-7"]
    for step in (6, 7):
        again = {"job.dump_folder": job.dump, "checkpoint.load_step": step, "checkpoint.load_only": True}
        resumed = run_scenario(jobs, "fsdp=2 early", settings | again)
        torch.testing.assert_close(resumed.whole("weights"), job.whole("weights"), rtol=0, atol=0)


def test_nothing_that_we_did_not_write_is_deleted(jobs, uninterrupted, tmp_path):
    dump = Path(shutil.copytree(uninterrupted.dump, tmp_path / "dump"))
    names = ["notes.txt", "step-2/notes.txt", "step-2-best/a", "step-1/a", "step-6/a", "step-4/tokenizer/a"]
    for name in names:
        (dump / "checkpoint" / name).parent.mkdir(exist_ok=True)
        (dump / "checkpoint" / name).write_text(f"mine: {name}")
    jobs.run(SAVING | {"job.dump_folder": dump, "checkpoint.keep_latest_k": 2, "training.steps": 10})
    contents = {path.read_bytes() for path in dump.rglob("*") if path.is_file()}
    assert all(f"mine: {name}".encode() in contents for name in names)
    assert sorted(path.parent.name for path in dump.glob("checkpoint/*/.metadata")) == ["step-10", "step-8"]


def fill_the_disk_of(rank):
    def write(writer, snapshot, folder, real=Writer.write):
        if os.environ["RANK"] == rank and "step-4" in folder.name:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        return real(writer, snapshot, folder)

    Writer.write = write


@pytest.mark.parametrize(("mode", "steps"), [("disabled", 20), ("async", 4), ("async", 20)])
def test_a_failed_write_fails_the_job_and_leaves_earlier_checkpoints(jobs, mode, steps):
    changes, ranks = settings_of("fsdp=2")
    settings = SAVING | changes | {"checkpoint.async_mode": mode, "training.steps": steps}
    job = jobs.run(settings, ranks, prepare=partial(fill_the_disk_of, "1"), status=1)
    assert "Could not save step 4" in job.output and "File too large" in job.output
    assert saves(job.dump) == ["step-2"]
    assert jobs.run(settings | {"job.dump_folder": job.dump, "training.steps": 3}, ranks).column("step") == [3]


@pytest.mark.parametrize("kills", [3, *full(30)])
def test_kills_at_random_moments_end_in_the_uninterrupted_run(jobs, kills):
    chance, (changes, ranks) = random.Random(kills), settings_of("fsdp=2 early")
    settings = changes | {"checkpoint.enable": True, "checkpoint.interval": 1, "checkpoint.keep_latest_k": 2}
    settings |= {"training.steps": 10**6, "lr_scheduler.total_steps": 50, "lr_scheduler.min_lr_factor": 0.1}
    dump, during_saves = jobs.new_folder("dump"), 0
    for kill in range(kills):
        mode = {"checkpoint.async_mode": ("disabled", "async")[kill % 2], "job.dump_folder": dump}
        job = jobs.start(settings | mode, ranks)
        wait_until(lambda job=job: "Saved" in job.output or any(job.statuses))
        time.sleep(chance.uniform(0, 0.8))
        if kill % 4 < 2:
            wait_until(lambda: any(dump.glob("checkpoint/.step-*")))
            time.sleep(chance.uniform(0, 0.05))
        job.kill()
        assert -signal.SIGKILL in job.statuses and "CORRUPT" not in job.output, job.output
        during_saves += any(dump.glob("checkpoint/.step-*"))
    settings |= {"training.steps": logged_steps(dump) + 2, "checkpoint.interval": 10**6}
    resumed, whole = jobs.run(settings | {"job.dump_folder": dump}, ranks), jobs.run(settings, ranks)
    print(f"{during_saves} of {kills} kills fell in a save; {settings['training.steps']} steps")
    assert during_saves >= kills // 4 and resumed.column("step")[0] > 1
    assert [line["loss"] for line in read_metrics(dump)] == whole.column("loss")
    for key in ("weights", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(resumed.whole(key), whole.whole(key), rtol=0, atol=0)


def assert_saved_where_it_stopped(dump):
    assert saves(dump) == [f"step-{read_metrics(dump)[-1]['step']}"]


@pytest.mark.parametrize("number", [signal.SIGHUP, *full(signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)])
def test_a_signal_to_one_rank_saves_on_all(jobs, number):
    changes, ranks = settings_of("pp=2")
    settings = changes | ENDLESS | {"checkpoint.async_mode": "async", "metrics.log_freq": 1000}
    job = jobs.start(settings, ranks, prepare=partial(signal.signal, signal.SIGHUP, signal.SIG_DFL))  # even under nohup
    wait_until(lambda: logged_steps(job.dump))
    os.kill(job.processes[1].pid, number)
    assert job.wait(60).statuses == [0, 0]
    assert_saved_where_it_stopped(job.dump)


@pytest.mark.parametrize(
    ("number", "ranks"),
    [(signal.SIGTERM, 2), *full_rows((signal.SIGTERM, 1), (signal.SIGINT, 2), (signal.SIGUSR1, 2))],
)
def test_a_signal_to_the_launchers_group_saves_and_exits(jobs, number, ranks):
    values = jobs.values(ENDLESS | {"training.local_batch_size": 12, "training.dataloader.num_workers": 1})
    line = [sys.executable, "-m", "torchtitan", "launch", *as_flags(values)]
    environment = {**os.environ, "NGPU": str(ranks)}
    with subprocess.Popen(line, cwd=ROOT, env=environment, start_new_session=True, stderr=subprocess.PIPE) as launcher:
        try:
            wait_until(lambda: logged_steps(values["job.dump_folder"]))
            os.killpg(launcher.pid, number)
            assert (launcher.communicate(timeout=60)[1], launcher.returncode) == (b"", 0)
        finally:
            launcher.kill()
    assert_saved_where_it_stopped(values["job.dump_folder"])


@pytest.mark.full
def test_ctrl_c_saves_even_when_the_reader_of_the_output_has_died(jobs):
    values = jobs.values(ENDLESS)
    line = [sys.executable, "-m", "torchtitan", "train", *as_flags(values)]
    job = subprocess.Popen(line, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    wait_until(lambda: logged_steps(values["job.dump_folder"]))
    job.stdout.close()
    job.send_signal(signal.SIGINT)
    time.sleep(0.02)
    job.send_signal(signal.SIGINT)  # as from a wrapper that passes it on
    assert job.wait(60) == 0
    assert_saved_where_it_stopped(values["job.dump_folder"])


def test_a_config_file_of_the_users_in_the_dump_folder_is_left_alone(jobs, tmp_path):
    (tmp_path / "config.toml").write_text("# my own")
    jobs.run({"job.dump_folder": tmp_path, "training.steps": 1})
    assert (tmp_path / "config.toml").read_text() == "# my own" and (tmp_path / "config.resolved.toml").exists()


def test_saves_by_the_clock_and_a_second_job_is_kept_out(jobs):
    changes, ranks = settings_of("fsdp=2")
    job = jobs.start(changes | ENDLESS | {"checkpoint.interval_seconds": 0.5, "checkpoint.interval": 10**6}, ranks)
    try:
        wait_until(lambda: len(list(job.dump.glob("checkpoint/step-*"))) > 1)
        for shared in ({"job.dump_folder": job.dump}, {"checkpoint.folder": job.dump / "checkpoint"}):
            assert "Another job is writing" in jobs.run(ENDLESS | shared, status=2).output
        assert job.statuses == [None, None]
    finally:
        job.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def children_of(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="finds the rank through /proc")
def test_two_torchrun_agents_restart_after_a_rank_is_killed(jobs):
    changes = {"training.local_batch_size": 12, "training.steps": 20, "checkpoint.interval": 3}
    values = jobs.values(SAVING | changes)
    torchrun = f"--nnodes 2 --max_restarts 3 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{free_port()} --rdzv_id t"
    line = [sys.executable, "-m", "torch.distributed.run", *torchrun.split(), "--local-addr", "127.0.0.1"]
    line += ["-m", "torchtitan.train", *as_flags(values)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    agents = [subprocess.Popen(line, cwd=ROOT, env=environment | {"OMP_NUM_THREADS": "1"}) for _ in range(2)]
    try:
        wait_until(lambda: logged_steps(values["job.dump_folder"]) >= 8)
        os.kill(children_of(agents[1].pid)[0], signal.SIGKILL)
        assert [agent.wait(200) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert "Resumed from" in (values["job.dump_folder"] / "train.log").read_text()
    whole = jobs.run(SAVING | changes, ranks=2)
    assert [line["loss"] for line in read_metrics(values["job.dump_folder"])] == whole.column("loss")


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
def test_the_slurm_script_saves_when_warned_of_the_time_limit(jobs, tmp_path):
    """With stand-ins for Slurm's two commands, and a real torchrun."""
    for name, body in {"scontrol": "echo 127.0.0.1", "srun": 'exec "$1" --local-addr 127.0.0.1 "${@:2}"'}.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    values = jobs.values({"training.steps": 10**6, "training.local_batch_size": 12})
    slurm = {"SLURM_JOB_NODELIST": "n", "SLURM_NNODES": "1", "SLURM_JOB_ID": f"test{os.getpid()}", "NGPU": "2"}
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, **slurm, "RDZV_PORT": str(free_port()), "PATH": path}
    script = subprocess.Popen([ROOT / "scripts/train.slurm", *as_flags(values)], cwd=ROOT, env=environment)
    wait_until(lambda: logged_steps(values["job.dump_folder"]))
    script.send_signal(signal.SIGUSR1)
    assert script.wait(60) == 0
    assert_saved_where_it_stopped(values["job.dump_folder"])
