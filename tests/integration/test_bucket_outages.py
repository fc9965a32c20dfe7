"""Nodes that share nothing but a bucket, through kills, failing requests and mistakes in the set-up."""

import math
import os
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial

import pytest

from tests.support import s3
from tests.support.jobs import read_metrics
from torchtitan.distributed.ranks import LAUNCH_FOLDER

full = pytest.mark.full
RUN = {"training.steps": 8, "model.n_layers": 2, "training.local_batch_size": 12}
SAVING = {"checkpoint.enable": True, "checkpoint.interval": 2, "checkpoint.lease_seconds": 2}
PIPELINE = {"parallelism.pipeline_parallel_degree": 2}
LARGE = {"model.dim": 512, "model.ffn_hidden_dim": 1024, "optimizer.lr": 1e-4}  # each rank's file has several parts
SHARD = r"\.distcp"
TIMEOUT, GRACE = 4, 30  # the docs say that all ranks end within 30 s after the timeout


def be_a_node(disks, port, endpoints, prepare):
    """Each rank is a node with an empty disk of its own. It finds the others over TCP, as under torchrun."""
    rank = int(os.environ["RANK"])
    (disk := disks / f"node-{rank}").mkdir()
    os.chdir(disk)
    tempfile.tempdir = None
    del os.environ[LAUNCH_FOLDER]
    os.environ.update(dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "HF_HOME"), str(disk)))
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", AWS_ENDPOINT_URL=endpoints[rank])
    if prepare:
        prepare()


class Cluster:
    """Starts the same command on new nodes each time. Node i reaches the bucket through `links[i]`."""

    def __init__(self, jobs, bucket, links):
        self.jobs, self.bucket, self.links, self.folder = jobs, bucket, links, bucket / "run"
        (bucket / "tokens.npy").write_bytes(jobs.tokens.read_bytes())
        self.started, self.disks = [], None
        # On a busy machine, the many reads of a batch could exceed so short a timeout without any injected failure.
        self.impatient = {"comm.storage_timeout_seconds": TIMEOUT, "training.dataset_path": jobs.tokens}

    def start(self, changes=None, nodes=2, prepare=None):
        self.disks = self.jobs.new_folder("disks")
        places = {"checkpoint.folder": self.folder, "training.dataset_path": self.bucket / "tokens.npy"}
        values = {**RUN, **SAVING, **places, "job.dump_folder": "run", **(changes or {})}
        node = partial(be_a_node, self.disks, s3.free_port(), [link.endpoint for link in self.links], prepare)
        self.started.append(self.jobs.start(values, nodes, prepare=node))
        return self.started[-1]

    def run(self, changes=None, nodes=2, status=0, prepare=None):
        job = self.start(changes, nodes, prepare).wait()
        assert set(job.statuses) == {status} and "Traceback" not in job.output, job.output
        return job

    def repair(self):
        for link in self.links:
            link.rules.clear()

    def objects(self, *steps):
        return [info for step in steps for info in (self.folder / f"step-{step}").scan(recursive=True)]

    def assert_metrics_match(self, unbroken):
        """metrics.jsonl on the last nodes has every step once, with the losses of a run that was never interrupted."""
        lines = read_metrics(self.disks / "node-0/run")
        assert [line["step"] for line in lines] == list(range(1, 9))
        assert [line["loss"] for line in lines] == pytest.approx(unbroken, rel=1e-5)

    def assert_no_credentials(self):
        contents = [job.output.encode() for job in self.started]
        contents += [path.read_bytes() for path in self.disks.rglob("*") if path.is_file()]
        contents += [info.url.read_bytes() for info in self.folder.scan(recursive=True)]
        assert not any(key.encode() in content for key in (s3.ACCESS_KEY, s3.SECRET_KEY) for content in contents)


@pytest.fixture
def cluster(cpu_jobs, bucket, s3_endpoint):
    with ExitStack() as stack:
        cluster = Cluster(cpu_jobs, bucket, [stack.enter_context(s3.Proxy(s3_endpoint)) for _ in range(2)])
        yield cluster
        for job in cluster.started:
            job.kill()


@pytest.fixture(scope="module")
def unbroken(cpu_jobs):
    """The losses on one rank, with local files."""
    return cpu_jobs.run(RUN).column("loss")


def wait_until(condition, job):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline and set(job.statuses) == {None}, job.output
        time.sleep(0.02)


def first_step(job):
    return job.column("step")[0]


@s3.on_both_servers
@pytest.mark.parametrize("mode", ["disabled", pytest.param("async", marks=full)])
def test_nodes_killed_in_an_upload_resume_on_empty_disks_in_another_layout(cluster, unbroken, mode):
    stall = cluster.links[1].inject("stall", "PUT", f"step-6/.*{SHARD}", times=math.inf)
    job = cluster.start({"checkpoint.async_mode": mode})
    wait_until(lambda: stall.fired and any(re.search(SHARD, info.url.name) for info in cluster.objects(6)), job)
    job.kill()
    saved = cluster.objects(2, 4)
    cluster.repair()

    # The new nodes also meet each transient failure, in their reads and in their writes.
    rules = []
    for link in cluster.links:
        rules += [link.inject(fault, "GET", SHARD) for fault in ("truncate", "reset", "slow_down")]
        rules += [link.inject(fault, "PUT", SHARD) for fault in ("error", "lost")]
    rules += [cluster.links[0].inject("lost", "PUT", name) for name in ("lease", "manifest")]
    resumed = cluster.run({"checkpoint.async_mode": mode, **PIPELINE})
    assert first_step(resumed) == 5 and all(rule.fired for rule in rules)
    cluster.assert_metrics_match(unbroken)
    assert saved and cluster.objects(2, 4) == saved
    cluster.assert_no_credentials()


@full
@s3.on_both_servers
def test_a_kill_between_the_parts_of_an_upload(cluster, cpu_jobs):
    stall = cluster.links[1].inject("stall", "PUT", "step-4/.*partNumber=2", times=math.inf)
    job = cluster.start(LARGE)
    wait_until(lambda: stall.fired, job)
    job.kill()
    cluster.repair()
    rules = [cluster.links[0].inject("lost", *kind) for kind in (("PUT", "partNumber=2"), ("POST", "uploadId"))]
    assert first_step(cluster.run(LARGE, nodes=1)) == 3 and all(rule.fired for rule in rules)
    cluster.assert_metrics_match(cpu_jobs.run(RUN | LARGE).column("loss"))


@full
@s3.on_both_servers
def test_stalls_are_retried(cluster, unbroken):
    short = {"comm.storage_timeout_seconds": 8}
    rules = [cluster.links[1].inject("stall", "PUT", SHARD), cluster.links[0].inject("stall", "PUT", "manifest")]
    rules += [cluster.links[1].inject("stall_body", "GET", pattern) for pattern in ("tokens.npy", SHARD)]
    cluster.run(short)
    (next(info.url for info in cluster.objects(8) if "manifest" in info.url.name)).unlink()
    assert first_step(cluster.run(short)) == 7 and all(rule.fired for rule in rules)
    cluster.assert_metrics_match(unbroken)


@pytest.mark.parametrize(
    ("mode", "node", "fault", "method", "pattern"),
    [
        ("async", 1, "stall", "PUT", f"step-4/.*{SHARD}"),
        pytest.param("disabled", 1, "error", "PUT", f"step-4/.*{SHARD}", marks=full),
        pytest.param("disabled", 0, "reset", "PUT", "step-4/.*manifest", marks=full),
        pytest.param("async", 0, "error", "PUT", "step-4/.*manifest", marks=full),
        pytest.param("disabled", 1, "denied", "PUT", f"step-4/.*{SHARD}", marks=full),
    ],
)
def test_a_lasting_failure_in_a_save_ends_all_ranks(cluster, mode, node, fault, method, pattern):
    rule = cluster.links[node].inject(fault, method, pattern, times=math.inf)
    # The job must not need another save, or its last step, to notice.
    endless = {"training.steps": 10**6, "checkpoint.interval": 4, "checkpoint.enable_first_step_checkpoint": True}
    job = cluster.start({"checkpoint.async_mode": mode, **cluster.impatient, **endless})
    wait_until(lambda: rule.fired, job)
    saved = cluster.objects(1)
    job.wait(TIMEOUT + GRACE)
    assert set(job.statuses) <= {1, 2} and "Traceback" not in job.output, job.output
    assert ("Permission denied" if fault == "denied" else "comm.storage_timeout_seconds") in job.output
    assert any("manifest" in info.url.name for info in saved) and cluster.objects(1) == saved
    assert not any("manifest" in info.url.name for info in cluster.objects(4))


@full
@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_a_total_outage_ends_all_ranks_and_the_run_resumes_after_it(cluster, unbroken, mode):
    changes = {"checkpoint.async_mode": mode, **cluster.impatient}
    trigger = cluster.links[0].inject("stall", "PUT", f"step-4/.*{SHARD}")
    job = cluster.start(changes)
    wait_until(lambda: trigger.fired, job)
    for link in cluster.links:
        link.inject("stall", times=math.inf)
    assert set(job.wait(TIMEOUT + GRACE).statuses) == {1} and "Traceback" not in job.output, job.output
    cluster.repair()
    assert first_step(cluster.run(changes | {"comm.storage_timeout_seconds": None})) == 3
    cluster.assert_metrics_match(unbroken)


@full
@pytest.mark.parametrize(
    ("node", "fault", "pattern"),
    [
        (1, "truncate", SHARD),
        (0, "error", "step-8/.*manifest"),
        (0, "reset", "step-8/.*metadata"),
        (1, "error", "step-8"),
        (0, "error", "prefix=run/step-8"),
        (0, "denied", f"step-8/.*{SHARD}"),
        (1, "reset", "tokens.npy"),
    ],
)
def test_an_outage_at_a_resume_is_not_taken_for_a_corrupt_checkpoint(cluster, node, fault, pattern):
    data = {"training.dataset_path": cluster.bucket / pattern} if pattern == "tokens.npy" else {}
    cluster.run(cluster.impatient | data | {"checkpoint.interval": 4, "comm.storage_timeout_seconds": None})
    saved = cluster.objects(4, 8)
    rule = cluster.links[node].inject(fault, "GET|HEAD", pattern, times=math.inf)
    job = cluster.start(cluster.impatient | data | {"training.steps": 10})
    wait_until(lambda: rule.fired, job)
    assert set(job.wait(TIMEOUT + GRACE).statuses) <= {1, 2} and "Traceback" not in job.output, job.output
    assert cluster.objects(4, 8) == saved and not (cluster.folder / "set-aside").exists()


def lack_s3fs_on_node_1():
    if os.environ["RANK"] == "1":
        sys.modules["s3fs"] = None


def test_one_node_without_the_extra_is_refused_at_start_up(cluster):
    job = cluster.run(status=2, prepare=lack_s3fs_on_node_1)
    assert "need the s3 extra" in job.output and cluster.objects(2) == []


@full
@s3.on_both_servers
def test_a_missing_bucket_or_permission_is_refused_at_start_up(cluster):
    for key in ("checkpoint.folder", "checkpoint.initial_load_path", "training.dataset_path"):
        assert "The bucket absent does not exist" in cluster.run({key: "s3://absent/run"}, status=2).output
    cluster.links[1].inject("denied", "PUT", times=math.inf)
    assert f"checkpoint.folder: cannot write to {cluster.folder}" in cluster.run(status=2).output
    assert cluster.objects(2) == []
    cluster.assert_no_credentials()


@full
def test_text_and_validation_need_no_shared_cache(cluster, cpu_jobs):
    text = {"training.dataset_path": None, "model.vocab_size": None, "validation.enable": True, "validation.freq": 4}
    text |= {"validation.steps": 2, "lr_scheduler.total_steps": 8}
    cluster.run(text | {"training.steps": 4})
    assert first_step(cluster.run(text | PIPELINE)) == 5
    cluster.assert_metrics_match(cpu_jobs.run(RUN | text).column("loss"))
