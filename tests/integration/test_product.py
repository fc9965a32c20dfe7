"""Upstream's files, the docs' commands, installing, and what a run shows."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.test_durability import children_of, logged_steps, wait_until
from tests.support import mock_cuda, tokenizers, upstream
from tests.support.jobs import ROOT, SMALL, as_flags, command, read_metrics
from tests.support.scenarios import full


@pytest.mark.parametrize("version", [next(iter(upstream.VERSIONS)), *full(*list(upstream.VERSIONS)[1:])])
def test_a_file_of_each_upstream_version_trains(jobs, tmp_path, version):
    (tmp_path / "old.toml").write_text(upstream.as_toml(version))
    job = jobs.run(dict.fromkeys([*SMALL, "training.dataset_path"]) | {"job.config_file": tmp_path / "old.toml"})
    assert job.column("loss")[2] < job.column("loss")[0] - 0.5
    assert (job.dump / "checkpoint/step-3").exists()


@pytest.mark.full
def test_weights_and_biases_offline(jobs):
    values = jobs.values({"metrics.enable_wandb": True, "training.steps": 2})
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    assert command("train", *as_flags(values), environment=environment).returncode == 0
    (path,) = values["job.dump_folder"].glob("wandb/offline-run-*/*.wandb")
    assert b"loss_metrics/global_avg_loss" in path.read_bytes()
    assert repr(read_metrics(values["job.dump_folder"])[-1]["loss"]).encode() in path.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_launch_listens_on_loopback_only(jobs):
    values = jobs.values({"training.steps": 10**6, "training.local_batch_size": 12})
    line = [sys.executable, "-m", "torchtitan", "launch", *as_flags(values)]
    launcher = subprocess.Popen(line, cwd=ROOT, env={**os.environ, "NGPU": "2"})
    try:
        wait_until(lambda: logged_steps(values["job.dump_folder"]))
        pids = [launcher.pid, *children_of(launcher.pid)]
        opened = {os.path.realpath(path).split("/")[-1] for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()}
        rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()]
    finally:
        launcher.kill()
    listening = {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in opened}
    assert listening == {socket.inet_aton("127.0.0.1")[::-1].hex().upper()}


PAGES = sorted(str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
QUICK_PAGES = ["docs/configuration.md", "docs/upstream.md"]
RECIPES_PAGE = "docs/experiments.md"  # test_recipes.py runs its blocks, and checks their results
SLOW_PAGES = [page for page in PAGES if page not in (*QUICK_PAGES, RECIPES_PAGE)]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [*QUICK_PAGES, *full(*(page for page in SLOW_PAGES if blocks(page, "(?:bash|python)")))]
)
def test_the_commands_of_a_docs_page_run(tmp_path, page):
    """Blocks marked bash or python run. Those marked sh need a GPU, a network, a cluster or minutes."""
    if page == "docs/clusters.md" and mock_cuda.is_installed():
        pytest.skip("the mock CUDA device has neither NCCL nor a GPU's speed")
    for name in ("run_train.sh", "scripts", "train_configs", "examples", "torchtitan", "pyproject.toml"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/notes.txt").write_text(tokenizers.TEXT)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/torchtitan").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m torchtitan "$@"\n')
    (tmp_path / "bin/torchtitan").chmod(0o755)
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": {**os.environ, "PATH": path}, "capture_output": True, "text": True}
    scripts = [["bash", "-ec", block] for block in blocks(page, "bash")]
    scripts += [[sys.executable, "-c", block] for block in blocks(page, "python")]
    assert scripts
    for script in scripts:
        result = subprocess.run(script, **options)
        assert result.returncode == 0 and "Warning" not in result.stderr, script[-1] + result.stdout + result.stderr


@pytest.mark.full
def test_the_plugins_in_the_extending_page_train(jobs, tmp_path):
    plugins = [block for block in blocks("docs/extending.md", "python") if "register_" in block]
    (tmp_path / "plugins.py").write_text("\n".join(plugins))
    values = {
        "experimental.custom_import": tmp_path / "plugins.py",
        "optimizer.name": "Momentum",
        "optimizer.lr": 0.1,
        "optimizer.early_step_in_backward": True,
        "training.loss": "focal",
        "training.dataset": "sums",
        "training.dataset_path": None,
        "lr_scheduler.name": "inverse_sqrt",
    }
    exact = jobs.run(values | {"training.max_norm": 0.1})
    assert all(exact.column("replayed"))  # so the inverse passed its trial, and was used
    first, *_, last = read_metrics(exact.dump)
    assert last["objective"] < last["loss"] < last["smoothed_loss"] < first["loss"]
    halving = jobs.run(values | {"training.max_norm": 0.1, "optimizer.early_step_clipping": "halving"})
    assert all(halving.column("clipped")) and not any(halving.column("replayed"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")])
def test_the_toml_blocks_of_a_docs_page_load(tmp_path, page):
    from torchtitan.config.manager import load_config

    for block in blocks(page, "toml"):
        (tmp_path / "a.toml").write_text(block)
        assert load_config([f"--job.config_file={tmp_path}/a.toml"]) != load_config()


def copy_of_the_checkout(folder):
    names = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.not_on_mock("the install has a torch of its own")
def test_an_install_outside_the_checkout_runs_the_default_job(tmp_path, source):
    checkout, pip = copy_of_the_checkout(tmp_path / "checkout"), [tmp_path / "env/bin/pip", "--quiet"]
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout], check=True)
        (target,) = tmp_path.glob("*.whl")
    else:
        commit = "git init -q && git add . && git -c user.name=test -c user.email=test@example.org commit -qm test"
        subprocess.run(commit, shell=True, cwd=checkout, check=True)
        target = f"git+{checkout.as_uri()}"
    subprocess.run([*pip, "install", "--constraint", ROOT / "constraints.txt", target], check=True)
    shutil.rmtree(checkout)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "check": True}
    result = subprocess.run([tmp_path / "env/bin/torchtitan", "train"], **options)
    losses = [line["loss"] for line in read_metrics(tmp_path / "outputs")]
    assert losses[0] - losses[-1] > 2 and "Sample: " in result.stdout and not result.stderr
    shown = subprocess.run([tmp_path / "env/bin/torchtitan", "config", "--job.config_file", "llama3_8b"], **options)
    assert 'flavor = "8B"' in shown.stdout and any(tmp_path.glob("env/lib/*/site-packages/torchtitan/py.typed"))
    shutil.rmtree(tmp_path / "env")


def test_an_interrupted_install_is_redone(tmp_path):
    """With a stand-in for Python that logs its calls, and whose first pip is killed."""
    for name in ("run_train.sh", "scripts/environment.sh"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text(
        """#!/bin/sh
        echo "$*" >> calls
        case "$*" in
            *has_requirements*) test -e "${0%/bin/python}/half" ;;
            "-m venv"*) mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;
            "-m pip install"*) touch .venv/half; test -e tried || { touch tried; kill -9 $$; } ;;
        esac
        """
    )
    (tmp_path / "bin/python").chmod(0o755)
    options = {"cwd": tmp_path, "env": {"PATH": f"{tmp_path}/bin:{os.defpath}"}}
    assert [subprocess.run(["./run_train.sh"], **options).returncode for _ in range(3)] == [1, 0, 0]
    calls = (tmp_path / "calls").read_text()
    assert (calls.count("-m venv"), calls.count("pip install"), calls.count("launch")) == (2, 2, 2)
