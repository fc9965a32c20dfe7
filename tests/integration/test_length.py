"""A run's length in tokens or epochs."""

import json

import numpy as np
import pytest

from torchtitan import build_trainer, load_config
from torchtitan.cli import estimate
from torchtitan.config.render import to_toml
from torchtitan.errors import UserError

TINY = {"model.dim": 16, "model.n_layers": 1, "model.n_heads": 2, "model.ffn_hidden_dim": 16, "training.seq_len": 8}


def length(*flags):
    training = load_config(list(map(str, flags))).training
    return training.max_tokens or training.epochs or training.steps


@pytest.fixture
def values(tmp_path):
    """Thirty sequences of 8 tokens, at 4 a step."""
    np.save(tmp_path / "tokens.npy", np.arange(241, dtype=np.uint16))
    data = {"training.dataset_path": str(tmp_path / "tokens.npy"), "training.local_batch_size": 4}
    return TINY | data | {"job.dump_folder": str(tmp_path / "run"), "lr_scheduler.warmup_steps": 1}


def train(values):
    with build_trainer(load_config(overrides=values)) as trainer:
        return list(trainer.steps())


def test_the_later_length_wins_and_two_in_one_place_are_refused(tmp_path):
    (tmp_path / "base.toml").write_text("[training]\nsteps = 7")
    (tmp_path / "run.toml").write_text('extends = "base.toml"\n[training]\nmax_tokens = 1e9')
    file = ["--job.config_file", tmp_path / "run.toml"]
    assert length(*file) == 10**9
    assert length(*file, "--training.epochs", 0.5) == 0.5
    assert length(*file, "--training.steps", 100) == 100
    assert length(*file, "--training.max_tokens", "None") == 7
    with pytest.raises(UserError, match=r"--training.epochs gives the run's length, as does training.steps"):
        length("--training.steps", 5, "--training.epochs", 1)
    (tmp_path / "run.toml").write_text("[training]\nsteps = 7\nmax_tokens = 9")
    with pytest.raises(UserError, match=r"run.toml: training.max_tokens gives"):
        length(*file, "--training.epochs", 1)


@pytest.mark.parametrize("key", ["training.max_tokens", "training.epochs"])
def test_a_printed_configuration_loads_again(tmp_path, key):
    config = load_config([f"--{key}", "3"])
    (tmp_path / "run.toml").write_text(to_toml(config))
    assert load_config(["--job.config_file", str(tmp_path / "run.toml")]).training == config.training


@pytest.mark.parametrize("data", [{"training.dataset": "c4"}, {"training.sources": [{"weight": 1.0}, {"weight": 2.0}]}])
def test_epochs_need_one_local_source(data):
    with pytest.raises(UserError, match=r"training.epochs needs one"):
        load_config(overrides=data | {"training.epochs": 1})


@pytest.mark.parametrize("given", [{"training.max_tokens": 97}, {"training.epochs": 0.5}])
def test_the_run_its_files_and_the_estimate_see_the_length_in_steps(tmp_path, values, given, capsys):
    records = train(values | given)
    written = load_config(["--job.config_file", str(tmp_path / "run/config.toml")]).training
    assert (written.steps, written.max_tokens, written.epochs) == (4, None, None)
    in_steps = train(values | {"training.steps": 4})
    assert [(each.lr, each.loss) for each in records] == [(each.lr, each.loss) for each in in_steps]
    capsys.readouterr()
    estimate.main(["--json", "--world_size=2", *(f"--{key}={value}" for key, value in (values | given).items())])
    assert json.loads(capsys.readouterr().out)["steps"] == 2


@pytest.mark.parametrize("given", [{"training.max_tokens": 480}, {"training.epochs": 2}])
def test_a_resume_with_another_batch_ends_at_the_same_tokens(values, given):
    values |= {"checkpoint.enable": True}
    train(values | {"training.steps": 5})
    values |= given | {"training.local_batch_size": 10}
    assert [record.tokens_seen for record in train(values)] == [240, 320, 400, 480]
    assert train(values) == []
    restarted = train(values | {"checkpoint.exclude_from_loading": ["train_state", "lr_scheduler"]})
    assert [record.step for record in restarted] == [1, 2, 3, 4, 5, 6]


def test_epochs_count_only_the_present_source(tmp_path, values):
    np.save(tmp_path / "other.npy", np.arange(65, dtype=np.uint16))
    train(values | {"checkpoint.enable": True, "training.steps": 3})
    values |= {"checkpoint.enable": True, "checkpoint.exclude_from_loading": ["dataloader"]}
    values |= {"training.dataset_path": str(tmp_path / "other.npy")}
    assert [record.step for record in train(values | {"training.epochs": 1})] == [4, 5]
    assert [record.step for record in train(values | {"training.epochs": 2})] == [6, 7]
