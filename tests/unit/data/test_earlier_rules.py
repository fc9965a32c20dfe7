"""Each source of a resumed run is read with the rules that the checkpoint records for it."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import chat, producer_folders
from tests.support.manifests import write_manifest
from torchtitan import register_dataset
from torchtitan.checkpoint.manifest import FORMAT_VERSION, Manifest
from torchtitan.config.manager import load_config
from torchtitan.data import catalog, earlier_rules
from torchtitan.data.mix_history import MixHistory, SourceEntry
from torchtitan.data.reading_rules import FIRST_RULES, LATEST_RULES
from torchtitan.errors import UserError
from torchtitan.run import Run
from torchtitan.utils.plugins import Registry


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("shards", "llm_c"):
        Path(name).mkdir()
    producer_folders.build_nanogpt(Path("shards"))
    producer_folders.llm_c_stories(Path("llm_c"))


def configured(*sources, **keys):
    tables = [{"dataset_path": source} if isinstance(source, str) else source for source in sources]
    values = {"training.sources": tables, "training.seq_len": 4, "training.data_cache_path": "cache"}
    return load_config(overrides=values | {"checkpoint.enable": True} | keys)


def save_as_first_release(config, names=None, weights_only=False, format_version=FORMAT_VERSION, **entry_keys):
    """A checkpoint that records no rules, of sources that were read with the first."""
    datasets = config.training.datasets
    entries = [SourceEntry(0, source.source_name, "", "", {}, 1) for source in datasets]
    sources = Run(config, recorded_sources=entries).open_data(1).sources
    folder = write_manifest(Path("outputs/checkpoint"), 9, config=config, phases=[[one.identity for one in sources]])
    manifest = Manifest.read(folder)
    for entry, name in zip(manifest.run.history[0]["sources"], names or [one.name for one in sources], strict=True):
        entry.update(name=name, **entry_keys)
    replace(manifest, weights_only=weights_only, format_version=format_version).write(folder)
    return folder


def rules_of(config):
    return [source.rules for source in Run(config).open_data(1).sources]


def test_a_source_that_joins_an_old_run_gets_the_latest_rules():
    save_as_first_release(configured("shards"))
    assert rules_of(configured("llm_c", "shards")) == [LATEST_RULES, FIRST_RULES]
    Path("shards").rename("moved")
    assert rules_of(configured("llm_c", "moved")) == [LATEST_RULES, FIRST_RULES]


@pytest.mark.parametrize("keys", [{"validation.held_out_share": 0.25}, {"validation.dataset_path": "link.npy"}])
def test_a_moved_source_is_recognized_without_its_validation_data(keys):
    Path("link.npy").hardlink_to("shards/edufineweb_train_000002.npy")
    save_as_first_release(configured("shards", **keys))
    Path("shards").rename("moved")
    assert rules_of(configured("moved", **keys)) == [FIRST_RULES]


def test_only_a_run_that_continues_the_data_keeps_the_rules():
    folder = save_as_first_release(configured("shards"))
    branch = {"job.dump_folder": "branch", "checkpoint.initial_load_path": str(folder)}
    assert rules_of(configured("shards", **branch, **{"checkpoint.initial_load_model_only": False})) == [FIRST_RULES]
    assert rules_of(configured("shards", **branch)) == [LATEST_RULES]
    assert rules_of(configured("shards", **{"checkpoint.exclude_from_loading": ["dataloader"]})) == [LATEST_RULES]


def test_a_finished_run_of_weights_only_keeps_its_rules():
    save_as_first_release(configured("shards"), weights_only=True)
    assert rules_of(configured("shards")) == [FIRST_RULES]


def test_validation_keeps_its_rules_while_it_names_the_same_data():
    def validating(path):
        return configured("shards", **{"validation.enable": True, "validation.dataset_path": path})

    save_as_first_release(validating("shards"))
    assert Run(validating("./shards/")).inputs.validation.rules == FIRST_RULES
    assert Run(validating("llm_c")).inputs.validation.rules == LATEST_RULES


def test_rules_of_a_later_release_are_refused():
    save_as_first_release(configured("shards"), reading_rules=LATEST_RULES.version + 1)
    with pytest.raises(UserError, match="Use the release that wrote it"):
        rules_of(configured("shards"))


def test_a_loss_mask_that_the_run_ignored_is_a_warning(logged):
    Path("masked").mkdir()
    keys = producer_folders.olmo_fine_tuning(Path("masked"), masked=[3])
    config = configured(keys | {"dataset_path": "masked/token_ids_*.npy"})
    save_as_first_release(config)
    assert rules_of(config) == [FIRST_RULES]
    assert "A new run would refuse it: masked/labels_mask_part_0000.npy leaves token 3" in logged()


def test_the_warning_says_how_much_of_a_large_source_was_compared(logged, monkeypatch):
    chat.write_rows(Path("chat.jsonl"), chat.conversations(20))
    keys = {"model.tokenizer_path": str(chat.write_tokenizer(Path("tokenizer"), "chatml")), "training.seq_len": 96}
    save_as_first_release(config := configured("chat.jsonl", **keys))
    assert "A new run" not in logged()
    monkeypatch.setattr(earlier_rules, "_COMPARED_TOKENS", 50)
    rules_of(config)
    assert "A new run gets the same first 50 tokens from it, but may differ after those" in logged()


@pytest.mark.parametrize("saved_name", ["mine", "mine b"])  # as the first releases named it, and as it is named now
def test_another_path_of_a_registered_dataset_is_a_new_source(saved_name, monkeypatch):
    def resume_errors(path, text):
        monkeypatch.setattr(catalog, "_REGISTERED", Registry("dataset"))
        register_dataset("mine", lambda path: [text * 9], version=text)
        config = configured("shards", {"dataset": "mine", "dataset_path": path})
        if not Path("outputs").exists():
            save_as_first_release(config, names=["shards", saved_name], format_version=2)
        run = Run(config)
        entries = [SourceEntry(0, one.name, one.identity, "", {}, 1) for one in run.open_data(1).sources]
        return list(MixHistory.from_json(run.start.manifest.run.history).resume_errors(entries))

    assert resume_errors("b", "first") == resume_errors("c", "second") == []
    assert "the tokens of mine b are not the same" in resume_errors("b", "second")[0]


def test_a_datasets_subset_path_and_split_are_all_in_its_name():
    variants = [{}, {"dataset_subset": "a"}, {"dataset_path": "b"}, {"dataset_split": "a"}]
    config = configured(*({"dataset": "hf:owner/name"} | keys for keys in variants))
    assert len({source.source_name for source in config.training.datasets}) == len(variants)
