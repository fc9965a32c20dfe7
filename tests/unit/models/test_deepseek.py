"""DeepSeek-V3's sizes, its config.json, and what it refuses."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.unit.models.test_families import configured
from torchtitan.errors import UserError
from torchtitan.models.deepseek import SigmoidRouter
from torchtitan.models.registry import (
    architecture,
    export_problems,
    hugging_face_format,
    read_folder,
    resolve_shape,
    saved_shape,
)


def shape_of(**keys):
    return resolve_shape(configured(name="deepseek_v3", **keys).model, 259)


def read(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return saved_shape(*read_folder(folder))


@pytest.mark.parametrize(
    ("flavor", "billions", "active"),
    [("16B-A3B", 16.0, 2.9), pytest.param("671B", 671.0, 37.6, marks=pytest.mark.full)],
)
def test_the_flavors_have_their_published_sizes_here_and_in_transformers(tmp_path, flavor, billions, active):
    shape = shape_of(flavor=flavor)
    config = hugging_face_format("deepseek_v3", shape).write_config(1)
    assert read(config, tmp_path) == shape
    with torch.device("meta"):
        count = architecture("deepseek_v3").build(shape).parameter_count()
        assert count == AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).num_parameters()
    assert (round(count / 1e9, 1), round(shape.active_parameters(count) / 1e9, 1)) == (billions, active)


def test_keys_that_a_config_leaves_out_have_the_defaults_of_transformers(tmp_path):
    whole = AutoConfig.for_model("deepseek_v3").to_dict()
    required = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    short = {key: whole[key] for key in (*required, "vocab_size")}
    assert read(short, tmp_path) == read(whole, tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"quantization_config": {"quant_method": "fp8"}},
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
        {"attention_bias": True},
        {"q_lora_rank": "8"},
        {"n_group": None},
        {"routed_scaling_factor": None},
    ],
    ids=str,
)
def test_a_config_that_we_cannot_follow_is_refused_by_name(tmp_path, change):
    with pytest.raises(UserError, match=next(iter(change))):
        read(AutoConfig.for_model("deepseek_v3").to_dict() | change, tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"head_dim": 64}, "qk_nope_head_dim + qk_rope_head_dim"),
        ({"n_kv_heads": 2}, "model.n_kv_heads must be 8"),
        ({"qk_rope_head_dim": 7, "qk_nope_head_dim": 7}, "must be even"),
        ({"n_group": 3}, "must divide the 8 experts"),
        ({"topk_group": 2}, "more than model.n_group"),
        ({"n_group": 8, "topk_group": 4}, "two best experts"),
        ({"n_group": 4, "n_active_experts": 3}, "more than the 2 experts"),
        ({"dense_layers": [1]}, "the first layers"),
        ({"sliding_window": 8}, "no model.sliding_window"),
    ],
)
def test_sizes_that_cannot_be_built_or_exported_are_named(keys, message):
    shape = shape_of(**keys)
    (problem,) = *shape.problems(), *export_problems("deepseek_v3", shape)
    assert message in problem


def test_the_balancing_loss_takes_the_sigmoids_over_their_sum():
    router, x = SigmoidRouter(shape_of(dim=4, n_experts=2)), torch.randn(1, 3, 4)
    torch.nn.init.normal_(router.weight)
    router.expert_bias.copy_(torch.tensor([5.0, 0.0]))
    router.previous_counts.copy_(torch.tensor([3, 1]))
    first, second = (x @ router.weight.T).sigmoid().unbind(-1)
    torch.testing.assert_close(router.balance_loss(router(x)), 2 * (0.75 * first + 0.25 * second) / (first + second))


@pytest.mark.parametrize(
    ("name", "flavor", "message"),
    [("deepseek_v3", "16B", "softmax.*16B-A3B"), ("qwen3", "debugmodel_moe", "qwen3_moe with the flavor debugmodel")],
)
def test_a_flavor_that_only_upstream_has_is_refused_with_our_nearest_model(name, flavor, message):
    with pytest.raises(UserError, match=message):
        resolve_shape(configured(name=name, flavor=flavor).model, 259)


def test_an_export_updates_the_head_size_that_transformers_wrote_for_its_base():
    shape = shape_of()
    config = hugging_face_format("deepseek_v3", shape).write_config(1, AutoConfig.for_model("deepseek_v3").to_dict())
    assert AutoConfig.for_model(**config).qk_head_dim == shape.head_dim
