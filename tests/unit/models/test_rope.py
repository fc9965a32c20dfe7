"""RoPE's scaling against that of transformers, from config.json and back."""

import json
from dataclasses import dataclass, replace

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.support.jobs import as_flags
from torchtitan.config.manager import load_config
from torchtitan.errors import UserError
from torchtitan.models.registry import hugging_face_format, read_folder, resolve_shape, saved_shape
from torchtitan.models.rope import rotations
from torchtitan.models.shape import Shape

BASE = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
BASE |= {"intermediate_size": 8, "max_position_embeddings": 4096}
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 1024}
LLAMA_3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 512}
POSITIONS = torch.tensor([0, 1, 2, 17, 100])  # all within the original context, where YaRN applies too


def shape_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return saved_shape(*read_folder(folder))


def assert_same_rotations(shape, config):
    theirs = LlamaRotaryEmbedding(AutoConfig.for_model(**json.loads(json.dumps(config))))
    expected = torch.stack(theirs(torch.zeros(1), POSITIONS[None]), -1)[0, :, :16]
    torch.testing.assert_close(rotations(shape, POSITIONS)[:, 0], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "stated",
    [
        {},
        {"rope_scaling": YARN},
        {"rope_parameters": YARN | {"rope_theta": 1e6}},
        {"rope_scaling": {"type": "yarn", "factor": 2}},
        {"rope_scaling": YARN | {"factor": None}},
        {"rope_scaling": YARN, ORIGINAL: 256},
        {"rope_scaling": YARN | {ORIGINAL: 16}},  # the ramp starts at pair 0
        {"rope_scaling": YARN | {ORIGINAL: 2**30}},  # and here it ends after the last pair
        {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}},
        {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 4, "truncate": False}},
        {"rope_scaling": YARN | {"factor": 1.0, "attention_factor": 1.5, "mscale": 3.0, "mscale_all_dim": 1.0}},
        {"rope_scaling": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": YARN | {"mscale": 3.0, "mscale_all_dim": 0}},
        {"rope_scaling": LLAMA_3},
        {"rope_parameters": LLAMA_3, ORIGINAL: 256},
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ],
    ids=str,
)
def test_a_config_gives_the_rotations_of_transformers_before_and_after_an_export(tmp_path, stated):
    shape = shape_of(base := BASE | stated, tmp_path)
    assert_same_rotations(shape, base)
    changes = [
        {},
        {"rope_type": "llama3", "rope_scaling": 1.0},
        {"rope_type": "llama3", "rope_scaling": 3.0, "rope_original_context": 128},
        {"rope_type": "yarn", "rope_scaling": 3.0, "rope_original_context": 128},
    ]
    for changed in (replace(shape, **change) for change in changes):
        for start in (base, None):
            # A longer context must not change what a scaling with implicit values means.
            assert_same_rotations(changed, hugging_face_format("llama3", changed).write_config(10_000, start))


@pytest.mark.parametrize("stated", [{"beta_fast": 8}, {"beta_slow": 4}, {"truncate": False}, {"attention_factor": 1.5}])
def test_a_yarn_key_acts_as_the_same_value_in_transformers(stated):
    settings = {"model.dim": 64, "model.n_heads": 2, "model.n_kv_heads": 2, "model.rope_theta": 10_000}
    settings |= {"model.rope_type": "yarn", "model.rope_scaling": 4, "model.rope_original_context": 1024}
    settings |= {f"model.yarn_{name}": value for name, value in stated.items()}
    shape = resolve_shape(load_config(as_flags(settings)).model, 256)
    assert_same_rotations(shape, BASE | {"rope_scaling": YARN | stated})


def test_an_export_keeps_the_scaling_of_its_base_as_it_was_written(tmp_path):
    base = BASE | {"rope_scaling": {"type": "yarn", "factor": 4, ORIGINAL: 1024}}
    exported = hugging_face_format("llama3", shape_of(base, tmp_path)).write_config(0, base)
    assert json.dumps(exported["rope_scaling"]) == json.dumps(base["rope_scaling"])


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"rope_type": "dynamic", "factor": 2}, "dynamic"),
        ({"rope_type": "linear"}, "factor must be a positive number"),
        (YARN | {"beta_fast": "32"}, "beta_fast"),
        (YARN | {ORIGINAL: -1}, ORIGINAL),
        (YARN | {"attention_factor": 0}, "attention_factor"),
        (YARN | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_a_scaling_that_we_cannot_follow_is_refused_by_name(tmp_path, scaling, message):
    with pytest.raises(UserError, match=message):
        shape_of(BASE | {"rope_scaling": scaling}, tmp_path)


def test_a_plugins_own_rotary_dim_leaves_the_table_as_it_was():
    @dataclass(frozen=True)
    class PartialShape(Shape):
        rotary_dim: int = 8

    sizes, positions = (64, 1, 2, 2, 64, 256), torch.arange(4)
    assert torch.equal(rotations(PartialShape(*sizes), positions), rotations(Shape(*sizes), positions))


@pytest.mark.parametrize(
    ("flags", "idle_key"),
    [
        ("linear", "rope_original_context"),
        ("yarn --model.yarn_mscale 2", "yarn_mscale"),
        ("yarn --model.yarn_mscale 2 --model.yarn_mscale_all_dim 1", None),
    ],
)
def test_a_scaling_key_without_effect_gets_a_warning(flags, idle_key):
    model = load_config(f"--model.rope_original_context 64 --model.rope_type {flags}".split()).model
    named = [notice.rpartition(": ")[2] for notice in resolve_shape(model, 256).notices(model)]
    assert named == ([f"model.{idle_key}."] if idle_key else [])
