"""The start that the predicting commands preview is the one that training chooses."""

import errno
import json
import shutil
from dataclasses import asdict, make_dataclass
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.manifests import write_manifest
from torchtitan.checkpoint.exchange import Alone
from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.history import Branch, History
from torchtitan.checkpoint.manager import check_start
from torchtitan.checkpoint.start import choose_start
from torchtitan.config.manager import load_config
from torchtitan.config.sections import REGISTERED, register_config
from torchtitan.errors import JobError, UserError
from torchtitan.run import Run

SAVES = Path("outputs/checkpoint")


def configured(*flags):
    return load_config(["--checkpoint.enable", "--model.hf_assets_path", "./gone", *flags])


def save(step, *flags, phases=None):
    files = {"base/config.json": b"{}"}
    write_manifest(SAVES, step, config=configured(*flags), phases=phases or [[f"data of {step}"]], files=files)


@pytest.fixture(autouse=True)
def three_saves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (4, 8, 12):
        save(step)


def started_from(*flags):
    """The step, and the sources that go on."""
    config = configured(*flags)
    start = choose_start(config, Alone())
    previewed = Run(config)
    assert previewed.start == start and Path(previewed.model.hf_assets_path) == start.path / "base"
    return start.manifest.step, start.resumed_sources()


def test_load_step_counts_until_it_is_applied():
    assert started_from() == (12, {"data of 12"})
    assert started_from("--checkpoint.load_step=4") == (4, {"data of 4"})
    save(16, "--checkpoint.load_step=4")
    assert started_from("--checkpoint.load_step=4") == (16, {"data of 16"})


def test_data_that_started_afresh_goes_on_without_its_earlier_sources():
    afresh = "--checkpoint.exclude_from_loading=dataloader"
    assert started_from(afresh) == (12, set())
    save(16, afresh, phases=[["with the validation file"], ["without it"]])
    assert started_from(afresh) == started_from() == (16, {"without it"})


def test_saves_that_a_dead_job_was_setting_aside_do_not_count():
    draft = SAVES / "set-aside/.branch.draft"
    draft.mkdir(parents=True)
    (draft / "branch.json").write_text(json.dumps(asdict(Branch([12, 8], 4, [], "went back"))))
    assert started_from() == (4, {"data of 4"})


@pytest.mark.parametrize(("excluded", "sources"), [([], {"data of 8"}), (["dataloader"], set())])
def test_a_step_count_that_began_anew_looks_at_its_origin(excluded, sources):
    History(SAVES).set_aside(Branch([12, 8, 4], 8, ["train_state", *excluded], "anew"), [])
    assert started_from() == (8, sources)


def test_a_damaged_manifest_or_copy_is_passed_over():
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


def test_setting_aside_deletes_nothing_in_a_draft_that_has_lost_its_record():
    (SAVES / "set-aside/.branch.draft").mkdir(parents=True)
    (SAVES / "step-12").rename(SAVES / "set-aside/.branch.draft/step-12")
    History(SAVES).set_aside(Branch([8], 4, [], "went back"), [])
    assert len(list(SAVES.glob("set-aside/branch-1/step-*/manifest.json"))) == 2


def test_an_old_save_that_cannot_be_removed_stops_no_new_one(monkeypatch, logged):
    def busy(path, ignore_errors=False):
        if not ignore_errors:
            raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(shutil, "rmtree", busy)
    folder = CheckpointFolder(SAVES)
    folder.prune(keep=2)
    folder.new_draft(16)
    assert folder.steps() == [12, 8] and folder.draft_of(16).is_dir() and "busy" in logged()


def test_a_seed_checkpoint_is_not_made_among_later_saves():
    for path in SAVES.glob("*/base/config.json"):
        path.unlink()
    flags = ["--checkpoint.create_seed_checkpoint", "--checkpoint.initial_load_path", "other/step-1"]
    write_manifest(Path("other"), 1)
    config = configured(*flags)
    start = choose_start(config, Alone())
    with pytest.raises(UserError, match="has step 12"):
        check_start(start, config, start.manifest.run, None)


def test_a_resume_names_the_changed_keys_of_a_plug_in(logged):
    with patch.dict(REGISTERED, clear=True):
        register_config("ema", make_dataclass("Options", [("decay", float, 0.9), ("every", int, 1)]))
        save(16)
        config = configured("--ema.decay=0.5", "--checkpoint.exclude_from_loading=dataloader")
    start = choose_start(config, Alone())
    start.manifest.run.shape.update(dim=8, n_layers=1, n_heads=2, n_kv_heads=2, ffn_hidden_dim=8, vocab_size=8)
    check_start(start, config, start.manifest.run, None)
    assert "Changed since the checkpoint: ema.decay: 0.9 → 0.5." in logged() and "ema.every" not in logged()


def test_a_request_applies_once_where_config_json_gives_the_family():
    flags = "--model.flavor=auto", "--checkpoint.load_step=4"
    save(16, *flags, "--model.name=qwen2")
    assert choose_start(configured(*flags), Alone()).step == 16
