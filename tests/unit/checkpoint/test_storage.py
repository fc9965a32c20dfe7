"""The commit protocol, pruning and archiving: first what both storages promise, and then each one's own cases."""

import errno
import json
import math
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.manifests import write_manifest
from tests.support.scenarios import full
from torchtitan.checkpoint import bucket_files
from torchtitan.checkpoint.bucket_storage import find_attempt
from torchtitan.checkpoint.manifest import CorruptCheckpoint, Manifest, write_with_checksum
from torchtitan.checkpoint.saver import prune
from torchtitan.checkpoint.start import choose_start
from torchtitan.checkpoint.state import CheckpointReader
from torchtitan.checkpoint.storage import Branch, open_checkpoint, open_storage
from torchtitan.checkpoint.writer import Snapshot, Writer
from torchtitan.config.manager import load_config
from torchtitan.distributed.host import HostGroup
from torchtitan.errors import JobError, UserError
from torchtitan.outputs import Outputs
from torchtitan.utils.remote import Url, delete, set_timeout

in_folder = pytest.mark.parametrize("storage", ["folder"], indirect=True)
in_bucket = pytest.mark.parametrize("storage", ["bucket"], indirect=True)
with_another_driver = pytest.mark.parametrize("storage", ["another driver"], indirect=True)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return Manifest.read(write_manifest(tmp_path_factory.mktemp("template"), 1))


@pytest.fixture
def save(manifest):
    def save(storage, step, content=b"{}"):
        attempt = storage.new_attempt(step)
        files = {"base/config.json": write_with_checksum(open_checkpoint(attempt), "base/config.json", [content])}
        storage.commit(attempt, step, replace(manifest, step=step, files=files).to_bytes())

    return save


@pytest.fixture(params=["folder", "bucket", "another driver"])
def storage(request, tmp_path, save):
    """It has steps 4, 8 and 12, and this process has its lease."""
    if request.param == "bucket":
        request.getfixturevalue("proxy")
        storage = open_storage(request.getfixturevalue("bucket") / "run")
    else:
        storage = open_storage(tmp_path if request.param == "folder" else Url(f"file://{tmp_path}"))
    with storage.lease(3600):
        for step in (4, 8, 12):
            save(storage, step)
        yield storage


def keys(url):
    return {str(info.url.relative_to(url)) for info in url.scan(recursive=True)}


def take_over(storage):
    """A second job's lease, as if the first job had been suspended until its own expired."""
    lease = storage.path / ".lease.json"
    lease.write_bytes(json.dumps(json.loads(lease.read_text()) | {"seconds": 0.1}).encode())
    return open_storage(storage.path).lease(3600)


def start_of(storage, *flags):
    config = load_config(["--checkpoint.enable", f"--checkpoint.folder={storage.path}", *flags])
    return choose_start(config, HostGroup.single_process())


def test_an_attempt_is_invisible_until_it_is_committed(storage):
    open_checkpoint(storage.new_attempt(16)).write(".metadata", [b"abandoned"])
    attempt = storage.new_attempt(16)
    open_checkpoint(attempt).write("sub/file", [b"abc", memoryview(b"def")])
    assert storage.steps() == [12, 8, 4] and storage.uncommitted_steps() == []
    storage.commit(attempt, 16, b"the manifest")
    checkpoint = storage.checkpoint(16)
    assert checkpoint.path == storage.committed_path(attempt, 16) == find_attempt(storage.path / "step-16")
    assert storage.steps() == [16, 12, 8, 4] and sorted(checkpoint.list_names()) == ["manifest.json", "sub"]
    assert (checkpoint.read("sub/file"), checkpoint.read("manifest.json")) == (b"abcdef", b"the manifest")
    assert checkpoint.size("sub/file") == 6 and (checkpoint.local_path("sub") / "file").read_bytes() == b"abcdef"
    with checkpoint.open("sub/file", [range(1, 2), range(4, 6)]) as file:
        assert (file.seek(1), file.read(1), file.seek(4), file.read(2)) == (1, b"b", 4, b"ef")


def test_pruning_spares_later_checkpoints_and_the_users_files(storage, save):
    save(storage, 2)
    save(storage, 6)
    oldest = storage.checkpoint(2)
    oldest.write("base/notes.txt", [b"mine"])
    prune(storage, keep=2, newest_step=6)
    assert storage.steps() == [12, 8, 6, 4]
    assert oldest.read("base/notes.txt") == b"mine" and not oldest.exists("base/config.json")


def test_an_archived_checkpoint_outlives_a_new_one_of_its_step(storage, save):
    branch = Branch([12, 8], 4, [], "rolled back")
    storage.archive(branch, {"metrics.jsonl": b"so far"})
    assert (storage.steps(), storage.uncommitted_steps(), storage.last_branch()) == ([4], [], branch)
    storage.archive(Branch([], 4, [], "only a record"), {})
    save(storage, 8, b"new")
    assert storage.checkpoint(8).read("base/config.json") == b"new"
    storage.delete(8, ["base/config.json"])
    assert storage.steps() == [4] and storage.last_branch().reason == "only a record"
    assert (storage.path / "set-aside/branch-1/metrics.jsonl").read_bytes() == b"so far"
    archived = storage.archived_checkpoint(8)
    assert archived.read("base/config.json") == b"{}" and find_attempt(archived.path) == archived.path


def test_a_checkpoint_that_was_replaced_does_not_come_back(storage, save):
    save(storage, 12, b"new")
    assert storage.checkpoint(12).read("base/config.json") == b"new"
    storage.delete(12, ["base/config.json"])
    assert storage.steps() == [8, 4]


def test_a_step_folder_that_was_copied_in_is_a_checkpoint_once_it_is_complete(storage):
    write_manifest(storage.path, 16, files={"base/config.json": b"{}"})
    assert start_of(storage).path == storage.path / "step-16"
    (storage.path / "step-16/manifest.json").unlink()
    assert (storage.steps(), storage.uncommitted_steps()) == ([12, 8, 4], [16])


@in_folder
def test_a_rank_that_does_not_see_the_attempt_cannot_write_its_tensors(storage):
    with pytest.raises(FileNotFoundError):
        open_checkpoint(storage.path / "on another disk").write("__1_0.distcp", [b""])


@in_folder
def test_an_old_checkpoint_that_cannot_be_removed_does_not_block_a_new_one(storage, monkeypatch, logged):
    def busy(path, ignore_errors=False):
        if not ignore_errors:
            raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(shutil, "rmtree", busy)
    prune(storage, keep=2, newest_step=12)
    assert storage.new_attempt(16).is_dir() and storage.steps() == [12, 8] and "busy" in logged()


@in_folder
def test_archiving_deletes_nothing_in_a_staged_branch_that_has_lost_its_record(storage):
    staged = storage.path / "set-aside/.branch.draft"
    staged.mkdir(parents=True)
    (storage.path / "step-12").rename(staged / "step-12")
    storage.archive(Branch([8], 4, [], "rolled back"), {})
    assert len(list(storage.path.glob("set-aside/branch-1/step-*/manifest.json"))) == 2


@in_bucket
def test_a_job_that_has_lost_its_lease_changes_nothing(storage):
    attempt = storage.new_attempt(16)
    open_checkpoint(attempt).write("__0_0.distcp", [b"x"])
    with take_over(storage):
        before = keys(storage.path)
        assert not attempt.exists()
        for change in (
            lambda: storage.commit(attempt, 16, b""),
            lambda: storage.new_attempt(20),
            lambda: storage.delete(4, []),
            lambda: storage.archive(Branch([12], 8, [], ""), {"metrics.jsonl": b""}),
        ):
            with pytest.raises(JobError, match="lost its lease"):
                change()
        assert keys(storage.path) == before
        open_checkpoint(attempt).write_manifest(b"was on its way during the takeover")
        assert storage.steps() == [12, 8, 4]
    with open_storage(storage.path).lease(3600):
        assert storage.steps() == [12, 8, 4] and not [key for key in keys(storage.path) if "step-16" in key]


def test_a_lease_that_is_renewed_keeps_a_second_job_out_until_it_is_released(bucket, proxy):
    first, second = open_storage(bucket), open_storage(bucket)
    with first.lease(60):
        assert second.wait_for_lease()
    assert not second.wait_for_lease()
    with second.lease(3), pytest.raises(UserError, match=r"Another job \(process .*\) is writing to s3://"):
        proxy.inject("denied", "PUT", "lease")  # one failed renewal is no reason to give up
        with open_storage(bucket).lease(3):
            pass


@in_bucket
def test_the_next_job_finishes_an_interrupted_deletion_and_archive(storage, proxy):
    oldest = storage.checkpoint(4).path
    (oldest / "notes.txt").write_bytes(b"mine")
    proxy.inject("denied", "POST", "delete")
    prune(storage, keep=2, newest_step=12)
    proxy.inject("denied", "PUT", "archived")
    with pytest.raises(PermissionError):
        storage.archive(Branch([12], 8, [], ""), {})
    assert storage.steps() == [8] and (oldest / "manifest.json").exists()
    (storage.path / ".lease.json").unlink()
    with (restarted := open_storage(storage.path)).lease(3600):
        restarted.finish_archiving()
    delete(info.url for info in (storage.path / "set-aside").scan(recursive=True))
    assert storage.steps() == [8] and keys(oldest) == {"notes.txt"}
    with pytest.raises(UserError, match=r"archived or incomplete.*step-12/attempt-1-"):
        start_of(open_storage(storage.path / "new"), f"--checkpoint.initial_load_path={storage.path}/step-12")


@in_bucket
@pytest.mark.parametrize("pattern", ["step-12/.*base/config", *full("prefix=run/step-12/", "step-12/.*manifest")])
def test_an_outage_is_not_taken_for_a_corrupt_or_absent_checkpoint(storage, proxy, pattern):
    set_timeout(3)
    outage = proxy.inject("error", "", pattern, times=math.inf)
    with pytest.raises((JobError, OSError), match="kept failing") as raised:
        start_of(storage)
    assert outage.fired and not isinstance(raised.value, (CorruptCheckpoint, FileNotFoundError))


@in_bucket
def test_a_checkpoint_that_has_lost_its_manifest_is_corrupt_and_stays(storage, logged):
    newest = storage.checkpoint(12)
    newest.write(".metadata", [b""])
    newest.write("config.toml", [b""])
    (newest.path / "manifest.json").unlink()
    with take_over(storage):
        assert start_of(storage).step == 8 and "step-12 IS CORRUPT" in logged() and newest.exists("base/config.json")


@in_bucket
def test_a_downloaded_step_folder_loads_its_live_attempt(storage, save, tmp_path):
    save(storage, 12, b"new")
    for key in keys(storage.path):
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes((storage.path / key).read_bytes())
    start = start_of(open_storage(tmp_path / "new"), f"--checkpoint.initial_load_path={tmp_path}/step-12")
    assert (start.path / "base/config.json").read_bytes() == b"new"
    with pytest.raises(UserError, match="is a copy from a bucket"):  # and not a start from random weights
        start_of(open_storage(tmp_path))


@with_another_driver
def test_a_downloaded_run_resumes_once_its_live_attempts_are_moved_up(storage, tmp_path):
    """This driver stores the bucket's layout in tmp_path, as a download would."""
    storage.archive(Branch([12], 8, [], "rolled back"), {})
    for step in (4, 8):
        for file in (tmp_path / f"step-{step}").glob("attempt-*/*"):
            file.rename(file.parent.parent / file.name)
    assert start_of(open_storage(tmp_path)).path == tmp_path / "step-8"


@with_another_driver
def test_choosing_a_start_lists_the_records_equally_often_however_many_steps_there_are(storage, save, monkeypatch):
    def listings():
        scanned.clear()
        start_of(storage)
        return scanned.count(".pending")

    scanned, scan = [], Url.scan
    monkeypatch.setattr(Url, "scan", lambda url, **options: scanned.append(url.name) or scan(url, **options))
    before = listings()
    save(storage, 16)
    assert listings() == before


@in_folder
def test_a_finished_run_completes_the_metrics_that_an_earlier_job_left_on_this_machine(storage, tmp_path):
    metrics, lines = tmp_path / "metrics.jsonl", b'{"step": 1}\n{"step": 16}\n'
    write_manifest(storage.path, 16, files={metrics.name: lines})
    config = load_config(["--checkpoint.enable", f"--job.dump_folder={tmp_path}", "--training.steps=16"])
    for present, expected in ((lines[:12], lines), (lines + b"more", lines + b"more")):
        metrics.write_bytes(present)
        Outputs(config, start_of(storage), storage, SimpleNamespace(host=HostGroup.single_process()))
        assert metrics.read_bytes() == expected


def test_tensors_load_from_a_file_that_is_larger_than_the_read_buffer(bucket, proxy, monkeypatch):
    monkeypatch.setattr(bucket_files, "_READ_BYTES", 20_000)
    tensors = {str(index): torch.arange(size) + index for index, size in enumerate([500] * 6 + [9000, 1])}
    Writer(HostGroup.single_process()).write(Snapshot.of({(name,): each for name, each in tensors.items()}), bucket)
    reader, template = CheckpointReader(bucket), {name: torch.zeros_like(tensors[name]) for name in reversed(tensors)}
    proxy.requests.clear()
    torch.testing.assert_close(reader.read(template), tensors, rtol=0, atol=0)
    assert len(proxy.requests) == 4, "three small tensors twice, the large one, and the last"
    proxy.inject("denied", "GET", "distcp")
    with pytest.raises(JobError, match=r"Reading s3://.* failed: .*AccessDenied"):
        reader.read(template)


@given(st.lists(st.tuples(st.integers(0, 3 << 20), st.integers(1, 80 << 20), st.integers(1, 2))))
def test_coalesced_ranges_cover_each_wanted_range_within_a_bounded_buffer(layout):
    wanted, offset = [], 0
    for gap, length, repeats in layout:
        wanted += [range(offset + gap, offset + gap + length)] * repeats
        offset += gap + length
    merged = bucket_files.coalesce(reversed(wanted))
    assert all(sum(span.start <= each.start and each.stop <= span.stop for span in merged) == 1 for each in wanted)
    assert all(len(span) <= 64 << 20 or span in wanted for span in merged)
