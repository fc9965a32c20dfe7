import math
import pickle
import sys
from dataclasses import dataclass, field, make_dataclass
from typing import Annotated, Literal
from unittest.mock import patch

import pytest
from pydantic import BaseModel, Field

from torchtitan import load_config, register_config
from torchtitan.config.render import changed_keys, reference, to_table, to_toml
from torchtitan.config.sections import REGISTERED
from torchtitan.errors import UserError

PLUGIN = """from __future__ import annotations
import dataclasses, torchtitan
@dataclasses.dataclass
class Options:
    decay: float = 0.999
torchtitan.register_config("smooth", Options)
"""


@dataclass(frozen=True)
class AsDataclass:
    decay: Annotated[float, Field(lt=1)] = 0.999
    every: int | None = None
    mode: Literal["mean", "last"] = "mean"
    warm: bool = True
    at: list[int] = field(default_factory=list)
    limit: float = math.inf

    def __post_init__(self):
        if self.every == 13:
            raise ValueError("every is unlucky")


class AsModel(BaseModel):
    decay: float = Field(0.999, lt=1)
    every: int | None = None
    mode: Literal["mean", "last"] = "mean"
    warm: bool = True
    at: list[int] = []
    limit: float = math.inf


@pytest.fixture(autouse=True)
def no_sections():
    with patch.dict(REGISTERED, clear=True):
        yield


@pytest.mark.parametrize("kind", [AsDataclass, AsModel])
def test_a_section_works_as_a_built_in_one(kind, tmp_path):
    before = reference()
    register_config("smooth", kind)
    (tmp_path / "base.toml").write_text("[smooth]\ndecay = 0.9\nevery = 1e2")
    (tmp_path / "a.toml").write_text('extends = "base.toml"\n[smooth]\nmode = "last"')
    config = load_config([f"--job.config_file={tmp_path}/a.toml", "--smooth.no-warm", "--smooth.at", "1,20"])
    assert config.smooth == kind(decay=0.9, every=100, mode="last", warm=False, at=[1, 20])
    assert config.sets("smooth.decay") and not config.sets("smooth.limit")
    changed = config.with_values({"smooth.decay": 0.5, "training.steps": 3})
    assert (config.value_of("smooth.decay"), changed.smooth.decay, changed.smooth.every) == (0.9, 0.5, 100)
    assert pickle.loads(pickle.dumps(changed)) == changed != config.with_values({"training.steps": 3})
    for written in (changed, load_config()):
        (tmp_path / "b.toml").write_text(to_toml(written))
        assert load_config([f"--job.config_file={tmp_path}/b.toml"]).smooth == written.smooth
    assert reference() == before
    assert changed_keys(to_table(config), changed) == {"smooth.decay": (0.9, 0.5), "training.steps": (100, 3)}


@pytest.mark.parametrize("kind", [AsDataclass, AsModel])
def test_its_errors_are_listed_with_the_others(kind):
    register_config("smooth", kind)
    flags = "--smooth.decay 2 --smooth.every 1.5 --smooth.mode lest --smooth.worm --smooth.at 1,x --training.steps 0"
    with pytest.raises(UserError, match="6 problems") as caught:
        load_config(flags.split())
    for part in ("--smooth.decay should be less than 1, not 2.", "Did you mean last?", "Did you mean smooth.warm?"):
        assert part in str(caught.value)
    with pytest.raises(UserError, match="finite"):
        load_config(["--smooth.decay=-inf"])


def test_the_class_may_refuse_a_value():
    register_config("smooth", AsDataclass)
    with pytest.raises(UserError, match=r"\[smooth\] is refused by AsDataclass: every is unlucky"):
        load_config(["--smooth.every=13"])


def test_the_plugin_is_imported_before_its_keys_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "a_section.py").write_text(PLUGIN)
    (tmp_path / "a.toml").write_text("[smooth]\ndecay = 0.9")
    flags = [f"--job.config_file={tmp_path}/a.toml"]
    with pytest.raises(UserError, match=r"smooth\.decay is not a known key.*experimental\.custom_import"):
        load_config(flags)
    assert load_config([*flags, f"--experimental.custom_import={tmp_path}/a_section.py"]).smooth.decay == 0.9


@pytest.mark.parametrize(
    ("name", "key", "cause"),
    [
        *((name, ("a", int, 1), "is taken") for name in ("training", "float8", "extends", "sets")),
        ("a.b", ("a", int, 1), "identifier"),
        ("smooth", ("a", int), "needs a default"),
        ("smooth", ("a", int, "1"), "has the default '1'"),
        ("smooth", ("a", int | None, 1), "None must be its default"),
        ("smooth", ("a", int | str, 1), "should be a bool"),
    ],
)
def test_an_invalid_name_or_field_is_refused(name, key, cause):
    with pytest.raises(UserError, match=cause):
        register_config(name, make_dataclass("Options", [key]))
