"""`torchtitan check` on real ranks, with each problem injected into one of them."""

import os
import re
import resource
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from importlib import metadata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import probe, s3
from tests.support.jobs import ROOT, _fork, command
from tests.support.manifests import write_manifest
from torchtitan.tools.check.storage import peak_disk_growth

pytestmark = pytest.mark.not_on_mock("it has neither NCCL nor a GPU's speed")
SAVING = ["--checkpoint.enable", "--job.dump_folder", "run"]


def run_rank(environment, flags, output, cwd, setup):
    probe._enter(environment, output, output)
    os.chdir(cwd)
    if setup:
        setup()
    sys.argv[1:] = ["check", *map(str, flags)]
    runpy.run_module("torchtitan", run_name="__main__")


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def started(tmp_path, work):
    """Starts ranks as torchrun does, with a store on rank 0. `setups` has a function or None for each."""

    @contextmanager
    def started(setups, flags=SAVING, size=None, local_size=None):
        size, processes = size or len(setups), []
        with socket.create_server(("127.0.0.1", 0)) as free:
            store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
        try:
            for rank, setup in enumerate(setups):
                place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % (local_size or size)}
                variables = {**os.environ, **store, **place, "LOCAL_WORLD_SIZE": local_size or size}
                variables = {name: str(value) for name, value in variables.items()}
                processes.append(_fork(run_rank, variables, flags, tmp_path / f"output-{rank}", work, setup))
            yield processes
        finally:
            for process in processes:
                process.kill()
                process.join()

    return started


@pytest.fixture
def check(started, tmp_path):
    def check(setups, status, **options):
        with started(setups, **options) as processes:
            for process in processes:
                process.join(90)
            output = (tmp_path / "output-0").read_text()
            assert [process.exitcode for process in processes] == [status] * len(setups), output
        return output

    return check


def errors(output):
    return dict(
        re.findall(r"^ERROR +(\w+(?: folder| space| storage| speed)?) +(.*(?:\n {9}.*)*)", output, re.MULTILINE)
    )


def test_healthy_ranks_pass_and_leave_nothing(check, work):
    output = check([None] * 3, 0)
    assert f"ranks 0-2 on {socket.gethostname()}: " in output and f"torch {torch.__version__}" in output
    assert float(re.search(r"gloo connects every pair of the 3 ranks.* ([\d.]+) GB/s", output)[1]) > 0
    assert output.endswith("The check found no errors.\n") and not any(work.iterdir())


def be_another_machine(folder):
    os.chdir(folder)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)  # a trainer that an earlier test built in this process sets it
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    socket.gethostname = lambda: "localhost"
    torch.__version__ = "2.99.0"


def name_an_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def test_a_machine_that_differs_is_named_with_each_fix(check, work, tmp_path):
    (other := tmp_path / "other").mkdir()
    for folder, steps in ((work, 5), (other, 6)):
        (folder / "job.toml").write_text(f"[training]\nsteps = {steps}\n")
    flags = [*SAVING, "--job.config_file", "job.toml"]
    found = errors(check([name_an_interface, partial(be_another_machine, other)], 1, flags=flags, local_size=1))
    assert set(found) == {"Versions", "Configuration", "Descriptors", "Dump folder", "Checkpoint folder", "Network"}
    assert re.search(r"rank 1 on localhost: .*torch 2\.99\.0", found["Versions"])
    assert "may open 256 files" in found["Descriptors"] and "ulimit" in found["Descriptors"]
    assert "not seen by rank 1 on localhost. Set job.dump_folder" in found["Dump folder"]
    assert "host name localhost" in found["Network"] and "GLOO_SOCKET_IFNAME" in found["Network"]
    assert [path.name for path in (*work.iterdir(), *other.iterdir())] == ["job.toml"] * 2


def be_a_node(folder, endpoint):
    folder.mkdir()
    os.chdir(folder)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", AWS_ENDPOINT_URL=endpoint)


def test_nodes_with_a_bucket_share_no_folder_and_leave_nothing(check, work, bucket, proxy):
    (bucket / "data/part-0.bin").write_bytes(bytes(1000))
    flags = [*SAVING, "--checkpoint.folder", bucket / "run", "--training.dataset_path", bucket / "data/part-*.bin"]
    proxy.latency = 0.3  # so that a small upload is enough
    output = check([partial(be_a_node, work / name, proxy.endpoint) for name in "ab"], 0, flags=flags, local_size=1)
    assert re.search(r"ok +Upload speed +[\d.]+ MB/s from rank . on .*, the slowest of 2 nodes", output)
    assert sum(request.key.endswith("part-0.bin") for request in proxy.requests if request.method == "GET") >= 2
    assert [info.url.name for info in bucket.scan(recursive=True)] == ["part-0.bin"]
    assert sorted(path.name for path in work.rglob("*")) == ["a", "b"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("denied", "cannot write to s3://.*Permission denied"),
        pytest.param("stall", "kept failing", marks=pytest.mark.full),
    ],
)
def test_a_node_without_access_to_the_bucket_is_named(check, work, bucket, s3_endpoint, fault, cause):
    with s3.Proxy(s3_endpoint) as proxy:
        proxy.inject(fault, "PUT", times=1000)
        setups = [partial(be_a_node, work / "a", s3_endpoint), partial(be_a_node, work / "b", proxy.endpoint)]
        flags = [*SAVING, "--checkpoint.folder", bucket / "run"]
        found = errors(check(setups, 1, flags=flags, local_size=1))
    assert set(found) == {"Object storage"} and re.match(f"Failed for rank 1 .*{cause}", found["Object storage"])


@pytest.mark.full
def test_a_rank_that_is_paused_most_of_the_time_is_slow(started, tmp_path):
    output = tmp_path / "output-0"
    with started([None, None]) as (first, second):
        while first.is_alive() and not (output.exists() and "Disk space" in output.read_text()):
            time.sleep(0.01)
        while first.is_alive() and "Speed" not in output.read_text():
            for number, seconds in ((signal.SIGSTOP, 0.04), (signal.SIGCONT, 0.005)):
                os.kill(second.pid, number)
                time.sleep(seconds)
        first.join(60)
    found = errors(output.read_text())
    assert (first.exitcode, set(found)) == (1, {"Speed"})
    assert re.findall(r"rank (\d) on \S+ is slow", found["Speed"]) == ["1"]


def test_ranks_that_never_start_are_named(check):
    assert "No answer from ranks 1-2 within 1 s" in check([None], 1, size=3, flags=["--timeout", 1])


def name_no_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "nowhere0"


def test_a_rank_that_cannot_connect_is_named_and_hangs_no_other(check):
    found = errors(check([None, name_no_interface], 1, flags=["--timeout", 3]))
    assert set(found) == {"Network"} and "Set GLOO_SOCKET_IFNAME" in found["Network"]
    assert re.search(r"rank 0 on \S+: no result within 3 s\.\n.*rank 1 on \S+: .*nowhere0", found["Network"])


def freeze_at_the_first_write():
    os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.full
def test_a_rank_that_freezes_is_named_and_the_marker_is_removed(started, tmp_path, work):
    with started([None, freeze_at_the_first_write], flags=["--timeout", 3]) as (first, _):
        first.join(30)
    assert first.exitcode == 1 and not any(work.iterdir())
    assert f"No answer from rank 1 on {socket.gethostname()}" in (tmp_path / "output-0").read_text()


def test_disk_space_counts_the_existing_checkpoints_and_changes_none(work):
    flags = [*SAVING, "--model.flavor", "1B", "--model.n_layers", 1, "--checkpoint.keep_latest_k"]
    checkpoint_bytes = 4 * (3 * (128_256 * 2048 + 60_821_504 + 2048) + 128_256 * 2048)
    keep = shutil.disk_usage(work).free // checkpoint_bytes + 3
    result = command("check", *flags, keep, cwd=work)
    assert (result.returncode, set(errors(result.stdout))) == (1, {"Disk space"}) and not any(work.iterdir())
    assert f"{(keep + 1) * checkpoint_bytes / 2**30:,.1f} GiB" in result.stdout and "larger disk" in result.stdout

    for step in range(6):
        save = write_manifest(work / "run/checkpoint", step)
        with (save / "tensors").open("wb") as sparse:
            sparse.truncate(checkpoint_bytes)
    before = sorted(work.rglob("*"))
    result = command("check", *flags, max(keep, 6), cwd=work)
    assert result.returncode == 0 and "beyond the 6 there" in result.stdout and sorted(work.rglob("*")) == before
    # A rollback archives the later checkpoints, and nothing prunes those.
    result = command("check", *flags, max(keep, 6), "--checkpoint.load_step", 1, cwd=work)
    assert set(errors(result.stdout)) == {"Disk space"} and "beyond the 2 there" in result.stdout


def test_our_own_version_is_compared(work):
    if not any(metadata.distributions(name="torchtitan-toml")):
        pytest.skip("the checkout is not installed")
    assert f"torchtitan-toml {metadata.version('torchtitan-toml')}" in command("check", cwd=work).stdout


@given(st.lists(st.integers(0, 30), max_size=8), st.integers(2, 6), st.integers(1, 20))
def test_peak_disk_growth_matches_a_simulation_of_saving_and_pruning(present, keep, checkpoint_bytes):
    sizes, peak = list(present), 0
    for _ in range(20):
        sizes.insert(0, checkpoint_bytes)
        peak = max(peak, sum(sizes))
        del sizes[keep:]
    assert peak_disk_growth(present, keep, checkpoint_bytes) == peak - sum(present)


def test_a_folder_that_cannot_be_made_is_an_error(work):
    (work / "run").touch()
    result = command("check", *SAVING, cwd=work)
    assert result.returncode == 1 and "Not a directory" in errors(result.stdout)["Dump folder"]


@pytest.mark.full
@pytest.mark.parametrize(("keep", "status"), [(2, 0), (10**9, 1)])
@pytest.mark.parametrize("starter", ["NGPU", "torchrun"])
def test_it_starts_as_the_job_would(work, starter, keep, status):
    torchrun = "-m torch.distributed.run --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:0"
    start = [*torchrun.split(), "--local-addr", "127.0.0.1"] if starter == "torchrun" else []
    line = [sys.executable, *start, "-m", "torchtitan", "check", *SAVING, f"--checkpoint.keep_latest_k={keep}"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "NGPU": "2"}
    result = subprocess.run(line, cwd=work, env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == status and result.stdout.count("every pair of the 2 ranks") == 1, result.stderr
    assert ("errors in: disk space" in result.stderr) == bool(status) and not any(work.iterdir())
