"""Training and the other commands with checkpoints in a bucket. Each job gets a new, empty dump folder."""

import math
import os
import re
import shutil
import signal
from contextlib import ExitStack
from functools import partial

import pytest

from tests.support import s3
from tests.support.jobs import as_flags, read_metrics
from tests.support.scenarios import full, full_rows
from torchtitan.checkpoint.bucket_storage import find_attempt
from torchtitan.checkpoint.saver import Saver
from torchtitan.config.manager import load_config
from torchtitan.errors import UserError

SAVING = {"checkpoint.enable": True, "checkpoint.interval": 2, "lr_scheduler.total_steps": 20, "model.n_layers": 1}


def losses(job):
    return [line["loss"] for line in read_metrics(job.dump)]


def upload(folder, url):
    for path in filter(os.path.isfile, folder.rglob("*")):
        (url / path.relative_to(folder)).write_bytes(path.read_bytes())


@s3.on_both_servers
@pytest.mark.parametrize("mode", ["async", *full("disabled")])
def test_a_run_resumes_on_empty_disks_as_if_it_had_not_stopped(jobs, bucket, mode):
    run = SAVING | {"checkpoint.folder": bucket / "run", "checkpoint.async_mode": mode, "checkpoint.keep_latest_k": 2}
    unbroken = jobs.run(SAVING | {"training.steps": 6})
    upload(unbroken.dump / "checkpoint/step-2", bucket / "run/step-2")
    assert f"Resumed from {bucket}/run/step-2\n" in jobs.run(run | {"training.steps": 3}).output
    resumed = jobs.run(run | {"training.steps": 6})
    assert f"Resumed from {bucket}/run/step-3/" in resumed.output and "has the lease" not in resumed.output
    assert losses(resumed) == losses(unbroken) and not (resumed.dump / "checkpoint").exists()
    kept = {info.url.relative_to(bucket).parts[1] for info in bucket.scan(recursive=True)}
    assert kept == {".lease.json", "step-4", "step-6"}
    assert losses(jobs.run(run | {"training.steps": 6})) == losses(unbroken), "a finished run restores its metrics too"


def test_commands_give_the_same_results_for_a_url_as_for_a_local_copy(jobs, bucket, tmp_path):
    job = jobs.run(SAVING | {"checkpoint.folder": bucket, "training.steps": 3, "training.skip_steps": "2"})
    attempt, local = find_attempt(bucket / "step-3"), tmp_path / "checkpoint/step-3"
    for info in attempt.scan(recursive=True):
        path = local / info.url.relative_to(attempt)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(info.url.read_bytes())

    def results(step, out):
        flags = as_flags(job.values | {"checkpoint.folder": step.parent})
        for arguments in (
            ["eval", step, "--json", "--validation.dataset_path", jobs.tokens, "--validation.steps", 1],
            ["generate", step, "--prompt", "a", "--max_new_tokens", 5],
            ["data", "--step", 2, "--json", *flags, "--training.skip_steps", "9"],
            ["export", step, out],
        ):
            result = jobs.command(*arguments)
            assert result.returncode == 0, result.stderr
            yield {path.name: path.read_bytes() for path in out.iterdir()} if out.exists() else result.stdout

    from_bucket = list(results(bucket / "step-3", tmp_path / "a"))
    assert from_bucket == list(results(local, tmp_path / "b")) and '"skipped_listed": true' in from_bucket[2]
    refused = jobs.command("export", local, bucket / "exported")
    assert refused.returncode == 2 and "Export to a local folder" in refused.stderr


def use_own_endpoint(endpoints):
    os.environ["AWS_ENDPOINT_URL"] = endpoints[int(os.environ["RANK"])]


@pytest.mark.parametrize("degree", ["replicate", *full("shard")])
def test_a_ranks_requests_grow_with_neither_the_ranks_nor_the_tensors(jobs, bucket, s3_endpoint, degree):
    def most_requests(ranks):
        """Of rank 0, and of any other rank, in a job that saves three times and prunes, and then in a resume."""
        run = SAVING | {"checkpoint.folder": bucket / str(ranks), "checkpoint.interval": 1, "training.steps": 3}
        run |= {"checkpoint.keep_latest_k": 2, "checkpoint.lease_seconds": 3600, "model.n_layers": ranks}
        run |= {f"parallelism.data_parallel_{degree}_degree": ranks, "training.local_batch_size": 24 // ranks}
        with ExitStack() as stack:
            proxies = [stack.enter_context(s3.Proxy(s3_endpoint)) for _ in range(ranks)]
            prepare = partial(use_own_endpoint, [proxy.endpoint for proxy in proxies])
            assert "Resumed from" in jobs.run(run, ranks, prepare=prepare, legs=({}, {})).output
        counts = [len(proxy.requests) for proxy in proxies]
        return counts[0], max(counts[1:])

    for on_two, on_four in zip(most_requests(2), most_requests(4), strict=True):
        assert 0 < on_four <= on_two


def die_after_saving():
    save = Saver.save
    Saver.save = lambda *arguments, **options: save(*arguments, **options) or os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.full
def test_a_restart_waits_for_a_lease_that_outlasts_the_other_ranks_timeout(jobs, bucket):
    run = SAVING | {"checkpoint.folder": bucket, "training.steps": 3}
    jobs.run(run | {"checkpoint.lease_seconds": 20}, prepare=die_after_saving, status=-signal.SIGKILL)
    job = jobs.run(run | {"comm.file_timeout_seconds": 12, "training.local_batch_size": 12}, ranks=2)
    assert "this one continues in 20 s" in job.output and f"Resumed from {bucket}/step-2/" in job.output


@pytest.mark.full
def test_new_machines_take_the_tokenizer_and_the_base_model_from_the_checkpoint(jobs, bucket, tmp_path):
    first, base = jobs.run(SAVING | {"training.steps": 2}), tmp_path / "base model"
    assert jobs.command("export", first.dump / "checkpoint/step-2", base).returncode == 0
    run = SAVING | {"checkpoint.folder": bucket / "run", "model.hf_assets_path": base}
    run |= {"checkpoint.initial_load_in_hf": True, "training.dataset_path": None, "training.local_batch_size": 12}
    unbroken = jobs.run(run | {"training.steps": 4, "checkpoint.folder": None}, ranks=2)
    jobs.run(run | {"training.steps": 2}, ranks=2)
    shutil.rmtree(base)
    resumed = jobs.run(run | {"training.steps": 4}, ranks=2)
    assert losses(resumed) == losses(unbroken)
    saved = (find_attempt(bucket / "run/step-4") / "base/tokenizer.json").read_bytes()
    assert saved == (unbroken.dump / "checkpoint/step-4/base/tokenizer.json").read_bytes()

    branch = {"checkpoint.initial_load_path": bucket / "run/step-2", "checkpoint.initial_load_model_only": False}
    branch |= {"checkpoint.initial_load_in_hf": None, "checkpoint.folder": bucket / "branch", "training.steps": 4}
    assert losses(jobs.run(run | branch, ranks=2)) == losses(unbroken)[2:]


@pytest.mark.parametrize(
    ("suffix", "message"), [("", "cannot write to s3://.*AccessDenied"), *full_rows(("-gone", "does not exist"))]
)
def test_a_missing_permission_or_bucket_is_refused_before_training(jobs, bucket, proxy, suffix, message):
    proxy.inject("denied", "PUT", times=math.inf)
    job = jobs.run(SAVING | {"checkpoint.folder": f"{bucket}{suffix}/run"}, status=2)
    assert re.search(f"checkpoint.folder: .*{message}", job.output) and not (job.dump / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--checkpoint.folder=s3://b/run --checkpoint.last_save_in_hf", "torchtitan export"),
        ("--checkpoint.initial_load_path=s3://b/model --checkpoint.initial_load_in_hf", "Download the folder"),
        ("--job.dump_folder=s3://b/run", "takes a local path"),
    ],
)
def test_what_needs_a_local_folder_refuses_a_url(flags, message):
    with pytest.raises(UserError, match=message):
        load_config(["--checkpoint.enable", *flags.split()])
