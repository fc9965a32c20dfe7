"""The fields of a family's shape are config keys. Nothing here builds a model."""

import json
import subprocess
import sys
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import pytest

from torchtitan import load_config, register_model
from torchtitan.checkpoint.compatibility import compatibility_errors
from torchtitan.checkpoint.manifest import RunIdentity
from torchtitan.config.render import exit_on_help, reference, to_toml
from torchtitan.errors import UserError
from torchtitan.models.registry import FAMILIES, resolve_shape
from torchtitan.models.shape import Shape, model_key

if TYPE_CHECKING:
    from collections.abc import Callable


@dataclass(frozen=True)
class KeyedShape(Shape):
    rank: int = model_key(8, "The adapters' rank.", gt=0)
    cap: float | None = model_key(None, "A soft cap.", change="adjustable")
    rate: float = model_key(0.1, "A training rate.", change="training_only")
    targets: tuple[str, ...] = ("wq",)
    is_gated: bool = True
    kind: Literal["none", "relu"] = "relu"
    pair: tuple[int, str] = (1, "a")  # not a key
    gate_function: "Callable[..., float] | None" = None  # nor is this
    gated_layers: "list[int]" = field(default_factory=list)


class Keyed:
    shape_type = KeyedShape


@pytest.fixture(autouse=True)
def keyed():
    register_model("keyed", Keyed, {"debugmodel": {"dim": 32, "n_layers": 2, "n_heads": 2, "rank": 4}})
    yield
    del FAMILIES["keyed"]


def shape_of(flags):
    return resolve_shape(load_config(f"--model.name keyed {flags}".split()).model, 100)


def test_flags_override_the_flavor_and_survive_a_saved_config(tmp_path):
    assert (shape_of("").rank, shape_of("--model.rank 3 --model.rank None").rank) == (4, 4)
    flags = "--model.rank 2 --model.cap 30 --model.targets wk,wv --model.no-is-gated --model.kind none"
    expected = replace(shape_of(""), rank=2, cap=30.0, targets=("wk", "wv"), is_gated=False, kind="none")
    assert shape_of(flags) == expected
    (tmp_path / "saved.toml").write_text(to_toml(load_config(f"--model.name keyed {flags}".split())))
    assert shape_of(f"--job.config_file {tmp_path / 'saved.toml'}") == expected


def test_a_field_may_be_annotated_as_a_list():
    assert shape_of("--model.gated_layers 0,1").gated_layers == (0, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.rank 0", "--model.rank should be greater than 0, not 0"),
        ("--model.rank many", "--model.rank should be a valid integer"),
        ("--model.cap nan", "--model.cap should be a finite number"),
        ("--model.kind rleu", "Did you mean relu"),
        ("--model.targest wq", "not a known key. Did you mean model.targets"),
        ("--model.pair 1,a", "not a known key"),
        ("--model.gate_function relu", "not a known key"),
        ("--model.name llama3 --model.rank 2", "model.rank is set, but it is not a key of llama3"),
        ("--model.normalize_top_k", "not a key of keyed"),
        ("--model.full_attention_layers 2", "the layers are 0 to 1"),
    ],
)
def test_a_bad_value_is_refused_by_name(flags, message):
    with pytest.raises(UserError, match=message):
        shape_of(flags)


def test_help_lists_a_plugins_keys_and_the_reference_only_built_in_ones(capsys):
    with pytest.raises(SystemExit):
        exit_on_help("train", ["--help"])
    assert "name = keyed\n  --model.rank <int>  (default: unset)\n      The adapters' rank." in capsys.readouterr().out
    assert "### Keys of mixtral" in reference()
    assert "keyed" not in reference()


def test_each_key_may_change_only_as_it_is_declared():
    def problems(flags, *, weights_only):
        saved, now = (json.loads(json.dumps(asdict(shape_of(each)))) for each in ("", flags))
        identities = (RunIdentity("keyed", sizes, None, {}, "", 1) for sizes in (saved, now))
        options = load_config(["--checkpoint.enable", "--checkpoint.exclude_from_loading", "dataloader"]).checkpoint
        return " ".join(compatibility_errors(*identities, options, weights_only=weights_only))

    assert "model.rank was 4 and is now 2" in problems("--model.rank 2", weights_only=True)
    assert "model.cap was None and is now 5.0" in problems("--model.cap 5", weights_only=False)
    assert not problems("--model.cap 5", weights_only=True)
    assert not problems("--model.rate 1 --model.rope_original_context 8192", weights_only=False)


def test_a_built_in_familys_keys_need_no_torch():
    script = (
        "import sys, torchtitan; config = torchtitan.load_config(['--model.no-normalize_top_k']); "
        "assert config.model.normalize_top_k is False and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
