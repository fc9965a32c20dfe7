"""The commit protocol, pruning and archiving, through the storage interface."""

import errno
import shutil

import pytest

from tests.support.manifests import write_manifest
from torchtitan.checkpoint.saver import prune
from torchtitan.checkpoint.storage import Branch, open_checkpoint, open_storage


@pytest.fixture
def storage(tmp_path):
    for step in (4, 8, 12):
        write_manifest(tmp_path, step, files={"base/config.json": b"{}"})
    return open_storage(tmp_path)


def test_an_attempt_is_invisible_until_it_is_committed_and_an_abandoned_one_is_removed(storage):
    abandoned = storage.new_attempt(16)
    open_checkpoint(abandoned).write("stale", [b"x"])
    attempt = storage.new_attempt(16)
    open_checkpoint(attempt).write("sub/file", [b"abc", memoryview(b"def")])
    assert storage.steps() == [12, 8, 4] and storage.uncommitted_steps() == []
    storage.commit(attempt, 16, b"the manifest")
    checkpoint = storage.checkpoint(16)
    assert storage.steps() == [16, 12, 8, 4] and sorted(checkpoint.list_names()) == ["manifest.json", "sub"]
    assert (checkpoint.read("sub/file"), checkpoint.read("manifest.json")) == (b"abcdef", b"the manifest")


def test_a_rank_that_does_not_see_the_attempt_cannot_write_its_tensors(tmp_path):
    with pytest.raises(FileNotFoundError):
        open_checkpoint(tmp_path / "on another disk").write("__1_0.distcp", [b""])


def test_pruning_after_a_rollback_neither_counts_nor_deletes_later_checkpoints(storage):
    write_manifest(storage.path, 2)
    write_manifest(storage.path, 6)
    prune(storage, keep=2, newest_step=6)
    assert storage.steps() == [12, 8, 6, 4]


def test_an_old_checkpoint_that_cannot_be_removed_does_not_block_a_new_one(storage, monkeypatch, logged):
    def busy(path, ignore_errors=False):
        if not ignore_errors:
            raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(shutil, "rmtree", busy)
    prune(storage, keep=2, newest_step=12)
    assert storage.new_attempt(16).is_dir() and storage.steps() == [12, 8] and "busy" in logged()


def test_archiving_deletes_nothing_in_a_staged_branch_that_has_lost_its_record(storage):
    staged = storage.path / "set-aside/.branch.draft"
    staged.mkdir(parents=True)
    (storage.path / "step-12").rename(staged / "step-12")
    storage.archive(Branch([8], 4, [], "rolled back"), {})
    assert len(list(storage.path.glob("set-aside/branch-1/step-*/manifest.json"))) == 2
