"""Which checkpoint a run starts from, and that the preview agrees with what training chooses."""

import errno
import json
import shutil
from dataclasses import asdict, make_dataclass, replace
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.manifests import write_manifest
from torchtitan.checkpoint.archiving import archive_abandoned_checkpoints
from torchtitan.checkpoint.compatibility import check_start
from torchtitan.checkpoint.manifest import Manifest
from torchtitan.checkpoint.start import choose_rollback, choose_start
from torchtitan.checkpoint.storage import Branch, open_storage
from torchtitan.config.manager import load_config
from torchtitan.config.sections import REGISTERED, register_config
from torchtitan.distributed.host import HostGroup
from torchtitan.errors import JobError, UserError
from torchtitan.run import Run

SAVES = Path("outputs/checkpoint")
STORAGE = open_storage(SAVES)
HOST = HostGroup.single_process()


def configured(*flags):
    return load_config(["--checkpoint.enable", "--model.hf_assets_path", "./gone", *flags])


def save(step, *flags, phases=None):
    files = {"base/config.json": b"{}"}
    write_manifest(SAVES, step, config=configured(*flags), phases=phases or [[f"data of {step}"]], files=files)


@pytest.fixture(autouse=True)
def three_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (4, 8, 12):
        save(step)


def started_from(*flags):
    """The loaded step, and the data sources that resume."""
    config = configured(*flags)
    start = choose_start(config, HOST)
    previewed = Run(config)
    assert previewed.start == start and Path(previewed.model.hf_assets_path) == start.path / "base"
    return start.manifest.step, {source.identity for source in previewed.recorded_sources}


def test_load_step_counts_until_it_is_applied():
    assert started_from() == (12, {"data of 12"})
    assert started_from("--checkpoint.load_step=4") == (4, {"data of 4"})
    save(16, "--checkpoint.load_step=4")
    assert started_from("--checkpoint.load_step=4") == (16, {"data of 16"})


def test_data_that_was_reset_resumes_without_its_earlier_sources():
    reset = "--checkpoint.exclude_from_loading=dataloader"
    assert started_from(reset) == (12, set())
    save(16, reset, phases=[["with the validation file"], ["without it"]])
    assert started_from(reset) == started_from() == (16, {"without it"})


def test_checkpoints_that_a_killed_job_was_archiving_do_not_count():
    draft = SAVES / "set-aside/.branch.draft"
    draft.mkdir(parents=True)
    (draft / "branch.json").write_text(json.dumps(asdict(Branch([12, 8], 4, [], "rolled back"))))
    assert started_from() == (4, {"data of 4"})


@pytest.mark.parametrize(("excluded", "sources"), [([], {"data of 8"}), (["dataloader"], set())])
def test_after_a_reset_of_the_step_count_a_restart_loads_the_archived_checkpoint(excluded, sources):
    STORAGE.archive(Branch([12, 8, 4], 8, ["train_state", *excluded], "reset"), {})
    assert started_from() == (8, sources)


def test_a_corrupt_manifest_or_base_file_is_skipped():
    manifest = SAVES / "step-12/manifest.json"
    manifest.write_text(manifest.read_text().replace("data of 12", "data of 13"))
    assert started_from() == (8, {"data of 8"})
    (SAVES / "step-8/base/config.json").write_text("[]")
    assert started_from()[0] == 4


def test_the_advice_on_an_unreadable_manifest_works(monkeypatch):
    def open_file(path, *args, real=Path.open, **options):
        if path.match("step-12/manifest.json"):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *args, **options)

    monkeypatch.setattr(Path, "open", open_file)
    for flags in ([], ["--checkpoint.load_step=4"]):  # only that manifest can tell whether load_step was applied
        with pytest.raises(JobError, match="move its step folder away"):
            started_from(*flags)
    (SAVES / "step-12").rename("elsewhere")
    assert started_from()[0] == 8


def test_a_rollback_takes_the_newest_intact_checkpoint_up_to_its_step_and_archives_the_rest():
    assert choose_rollback(STORAGE, 8, HOST).step == choose_rollback(STORAGE, 11, HOST).step == 8
    (SAVES / "step-8/base/config.json").write_text("[]")
    start = choose_rollback(STORAGE, 11, HOST)
    assert archive_abandoned_checkpoints(start, STORAGE, [])
    branch = STORAGE.last_branch()
    assert (STORAGE.steps(), branch.saves, branch.loaded_step) == ([4], [12, 8], 4) and "rolled back" in branch.reason


def test_a_rollback_needs_full_training_state():
    replace(Manifest.read(SAVES / "step-4"), weights_only=True).write(SAVES / "step-4")
    with pytest.raises(UserError, match=r"at or before step 7\. It has steps 4, 8, 12"):
        choose_rollback(STORAGE, 7, HOST)


def test_asking_for_an_archived_step_names_its_latest_copy():
    for _ in range(10):  # so that branch-10 must sort after branch-9
        STORAGE.archive(Branch([12], 8, [], "rolled back"), {})
        save(12)
    shutil.rmtree(SAVES / "step-12")
    with pytest.raises(UserError, match=r"can start from .*branch-10/step-12"):
        choose_start(configured("--checkpoint.load_step=12"), HOST)


def test_a_seed_checkpoint_is_not_made_among_later_checkpoints():
    for path in SAVES.glob("*/base/config.json"):
        path.unlink()
    flags = ["--checkpoint.create_seed_checkpoint", "--checkpoint.initial_load_path", "other/step-1"]
    write_manifest(Path("other"), 1)
    config = configured(*flags)
    start = choose_start(config, HOST)
    with pytest.raises(UserError, match="has step 12"):
        check_start(start, config, start.manifest.run, None)


def test_a_resume_names_the_changed_keys_of_a_plug_in(logged):
    with patch.dict(REGISTERED, clear=True):
        register_config("smooth", make_dataclass("Options", [("decay", float, 0.9), ("every", int, 1)]))
        save(16)
        config = configured("--smooth.decay=0.5", "--checkpoint.exclude_from_loading=dataloader")
    start = choose_start(config, HOST)
    start.manifest.run.shape.update(dim=8, n_layers=1, n_heads=2, n_kv_heads=2, ffn_hidden_dim=8, vocab_size=8)
    check_start(start, config, start.manifest.run, None)
    assert "Changed since the checkpoint: smooth.decay: 0.9 → 0.5." in logged() and "smooth.every" not in logged()


def test_a_request_applies_once_where_config_json_gives_the_family():
    flags = "--model.flavor=auto", "--checkpoint.load_step=4"
    save(16, *flags, "--model.name=qwen2")
    assert choose_start(configured(*flags), HOST).step == 16
