"""muP's classes, its refusals and its warnings, and the log's line about a rounded FFN."""

from dataclasses import dataclass

import pytest
import torch

from torchtitan.build import build_model
from torchtitan.config.manager import load_config
from torchtitan.errors import UserError
from torchtitan.models.families.deepseek_v3 import DeepSeekV3Shape
from torchtitan.models.mup import HIDDEN, INPUT, classify, size_notices
from torchtitan.models.registry import architecture, resolve_shape
from torchtitan.models.shape import rounded_sizes
from torchtitan.models.transformer import Llama
from torchtitan.optim.groups import ParamGroups


def configured(**model):
    config = load_config(overrides={f"model.{name}": value for name, value in model.items()})
    return config, resolve_shape(config.model, 256)


def test_the_classes_of_latent_attention_and_experts():
    config, shape = configured(name="deepseek_v3", q_lora_rank=32, n_layers=2, base_dim=64)
    scalings = build_model(config, shape, torch.device("cpu")).mup_scalings
    expected = {  # the class, and the factors on the initial value, AdamW's rate and Muon's
        "tok_embeddings.weight": ("input", 1, 1, 1),
        "layers.0.feed_forward.w2.weight": ("hidden", 1 / 2, 1 / 4, 1 / 2),
        "layers.1.attention.wkv_a.weight": ("bottleneck", 1 / 2, 1 / 4, 1 / 4),
        "layers.1.attention.wq_b.weight": ("input", 1, 1, 1),
        "layers.1.moe.experts.w2": ("hidden", 1 / 2, 1 / 4, 1 / 2),
        "layers.1.moe.router.weight": ("output", 1 / 4, 1 / 4, 1 / 4),
        "norm.weight": ("input", 1, 1, 1),
        "output.weight": ("output", 1 / 2, 1 / 4, 1 / 4),
    }
    for name, (weight_class, *factors) in expected.items():
        scaling = scalings[name]
        assert scaling.weight_class.name == weight_class, name
        assert [scaling.init_factor, scaling.lr_factor("AdamW"), scaling.lr_factor("Muon")] == pytest.approx(factors)


def classes_of(build, shape):
    with torch.device("meta"):
        model = build(shape)
    return {name: scaling.weight_class for name, scaling in classify(model, build, 64).items()}


def test_a_family_says_which_sizes_grow():
    @dataclass(frozen=True)
    class GrowingLatent(DeepSeekV3Shape):
        def width_fields(self):
            return *super().width_fields(), "kv_lora_rank"

    shape = GrowingLatent(**vars(configured(name="deepseek_v3", n_layers=1)[1]))
    classes = classes_of(architecture("deepseek_v3").build, shape)
    assert classes["layers.0.attention.wkv_a.weight"] == classes["layers.0.attention.wkv_b.weight"] == HIDDEN


def test_a_family_overrides_a_class_and_must_return_one():
    class Overriding(Llama):
        def mup_class(self, name, default):
            return INPUT if "wq" in name else default

    class Forgetful(Llama):
        def mup_class(self, name, default):
            return INPUT if "wq" in name else None

    shape = configured(n_layers=1)[1]
    classes = classes_of(Overriding, shape)
    assert (classes["layers.0.attention.wq.weight"], classes["layers.0.attention.wk.weight"]) == (INPUT, HIDDEN)
    with pytest.raises(UserError, match=r"Forgetful\.mup_class must return a WeightClass, also for tok_embeddings"):
        classes_of(Forgetful, shape)


def test_weights_that_depend_on_the_width_are_refused():
    class GainPerHead(Llama):
        def __init__(self, shape):
            super().__init__(shape)
            self.gains = torch.nn.ParameterList(torch.empty(()) for _ in range(shape.n_heads))

    with pytest.raises(UserError, match=r"same weights at every width, but only some have gains\.16"):
        classes_of(GainPerHead, configured(n_layers=1)[1])


def test_adam_with_its_coupled_weight_decay_is_refused():
    groups = [{"pattern": "output.*", "name": "Adam"}]
    with pytest.raises(UserError, match=r"no learning rate factors for Adam\. Use AdamW or Muon"):
        ParamGroups(load_config(overrides={"model.base_dim": 64, "optimizer.param_groups": groups}))


def lines_of(function, model):
    config, shape = configured(**model)
    return list(function(shape, architecture(config.model.name).flavors[config.model.flavor], config.model))


@pytest.mark.parametrize(
    ("model", "warning"),
    [
        ({"dim": 128, "n_heads": 8, "ffn_hidden_dim": 384}, None),
        ({"flavor": "8B", "base_dim": 512}, None),
        ({"dim": 128, "ffn_hidden_dim": 384}, "keep the flavor's values: model.n_heads = 16."),
        ({"name": "qwen3_moe", "dim": 128, "n_heads": 8}, "keep the flavor's values: model.expert_hidden_dim = 384."),
        ({"name": "mixtral", "dim": 128, "n_heads": 8, "expert_hidden_dim": 128}, None),
        ({"flavor": "8B", "base_dim": 256}, "model.n_kv_heads = 8 corresponds to 0.5 at model.base_dim = 256"),
        ({"dim": 96, "n_heads": 6}, "rounding makes it 256 at width 32 and 256 at width 96"),
        ({"dim": 1024, "n_heads": 16, "base_dim": 256}, None),
        ({"dim": 96, "base_dim": None}, None),
    ],
)
def test_sizes_that_are_out_of_proportion_get_a_warning(model, warning):
    notices = lines_of(size_notices, {"base_dim": 32} | model)
    assert len(notices) == bool(warning) and all(warning in notice for notice in notices), notices


@pytest.mark.parametrize(
    ("model", "is_rounded"),
    [
        ({"dim": 64}, True),
        ({"dim": 64, "name": "deepseek_v3"}, True),
        ({"dim": 96}, False),  # exactly 256
        ({"dim": 64, "ffn_hidden_dim": 256}, False),
        ({"dim": 64, "name": "qwen3_moe"}, False),  # which has only experts
        ({"flavor": "8B"}, False),
    ],
)
def test_a_rounded_ffn_is_reported_with_its_key(model, is_rounded):
    lines = lines_of(rounded_sizes, model)
    assert len(lines) == is_rounded
    assert all("170 is rounded up to 256" in line and "model.ffn_hidden_dim" in line for line in lines)
