"""Model families: their sizes, names, initial values and Hugging Face formats."""

import json
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import own_models
from torchtitan.checkpoint.compatibility import compatibility_errors
from torchtitan.checkpoint.manifest import RunIdentity
from torchtitan.config.manager import load_config
from torchtitan.config.render import to_table
from torchtitan.errors import UserError
from torchtitan.models import attention
from torchtitan.models.registry import BUILT_IN, architecture, hugging_face_format, read_folder, saved_shape
from torchtitan.models.shape import Shape
from torchtitan.models.transformer import Block, Llama
from torchtitan.parallel.context import shard_positions
from torchtitan.plan import make_plan
from torchtitan.run import Run

SHAPE = Shape(32, 2, 2, 2, 48, 259)
SIZES = {"hidden_size": 64, "num_hidden_layers": 30, "num_attention_heads": 32, "intermediate_size": 8, "vocab_size": 9}


def configured(**model):
    return load_config(overrides={f"model.{key}": value for key, value in model.items()})


def initialized(model_class):
    with torch.device("meta"):
        model = model_class(SHAPE)
    model.materialize(torch.device("cpu"), 0)
    return model


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_class_passes_its_familys_shape_and_format_to_subclasses(name):
    family = BUILT_IN[name]
    with torch.device("meta"):
        model = family.build(Run(configured(name=name, vocab_size=259)).shape)
    subclass = type("Subclass", (type(model),), {})
    assert (subclass.shape_type, subclass.hugging_face) == (family.shape_type, family.hugging_face)


def test_every_built_in_family_is_checked_without_importing_torch():
    script = """
import sys
from torchtitan.config.manager import load_config
from torchtitan.models.registry import BUILT_IN, resolve_shape
from torchtitan.plan import make_plan

for name in BUILT_IN:
    config = load_config(["--model.name", name, "--checkpoint.enable", "--checkpoint.last_save_in_hf"])
    make_plan(config, resolve_shape(config.model, 259), 1)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("name", "flavor", "count"),
    [
        *(("qwen3", "0.6B", 596_049_920), ("qwen3", "1.7B", 1_720_574_976), ("qwen3", "4B", 4_022_468_096)),
        *(("qwen3", "8B", 8_190_735_360), ("qwen3", "14B", 14_768_307_200), ("qwen3", "32B", 32_762_123_264)),
        ("mistral", "7B", 7_241_732_096),
    ],
)
def test_flavors_have_their_published_sizes_here_and_in_transformers(name, flavor, count):
    shape = Run(configured(name=name, flavor=flavor)).shape
    with torch.device("meta"):
        ours = architecture(name).build(shape)
        theirs = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**hugging_face_format(name, shape).write_config(1))
        )
    assert ours.parameter_count() == theirs.num_parameters() == count
    assert theirs.config.rope_parameters["rope_type"] == "default"


@pytest.mark.parametrize(
    "stated",
    [
        {"model_type": "llama", "head_dim": 4},
        {"model_type": "mistral"},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 0},
        {"model_type": "qwen2", "use_sliding_window": True},
        {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": None},
        {
            "model_type": "qwen3",
            "use_sliding_window": True,
            "layer_types": ["sliding_attention", "full_attention"] * 15,
        },
    ],
)
def test_a_config_means_what_it_means_to_transformers_before_and_after_an_export(tmp_path, stated):
    def assert_same(shape, config):
        theirs = AutoConfig.for_model(**config)
        kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * shape.n_layers
        windows = [(getattr(theirs, "sliding_window", 0) or 0) * (kind == "sliding_attention") for kind in kinds]
        assert [shape.window_of(layer) for layer in range(shape.n_layers)] == windows
        assert (shape.head_dim, shape.n_kv_heads) == (getattr(theirs, "head_dim", 2), theirs.num_key_value_heads)
        assert (shape.norm_eps, shape.rope_theta) == (theirs.rms_norm_eps, theirs.rope_parameters["rope_theta"])

    (tmp_path / "config.json").write_text(json.dumps(base := SIZES | stated))
    name, sizes = read_folder(tmp_path)
    assert_same(shape := saved_shape(name, sizes), base)
    for window in {shape.sliding_window, 0, 0 if name == "llama3" else 17}:
        changed = replace(shape, sliding_window=window, head_dim=2)
        for start in (base, None):
            assert_same(changed, hugging_face_format(name, changed).write_config(1, start))


def test_the_flavor_auto_takes_the_family_from_the_folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": "qwen3"}))
    auto = {"flavor": "auto", "hf_assets_path": str(tmp_path)}
    assert to_table(Run(configured(**auto)).config)["model"]["name"] == "qwen3"
    assert "name" not in to_table(configured(**auto))["model"]
    assert Run(configured(**auto, name="biased")).config.model.name == "biased"
    for name in ("llama3", "mistral"):
        with pytest.raises(UserError, match=f"model.name is {name}, but .* describes qwen3"):
            Run(configured(**auto, name=name))


def test_sizes_that_an_older_manifest_lacks_get_their_defaults():
    def problems(shape):
        older = dict(list(asdict(SHAPE).items())[:10])
        saved, now = (RunIdentity("llama3", sizes, None, {}, "", 1) for sizes in (older, asdict(shape)))
        options = load_config(["--checkpoint.enable", "--checkpoint.exclude_from_loading", "dataloader"]).checkpoint
        return " ".join(compatibility_errors(saved, now, options, weights_only=False))

    assert not problems(SHAPE)
    assert "model.sliding_window was 0 and is now 8" in problems(replace(SHAPE, sliding_window=8))
    assert "model.head_dim was 16 and is now 8" in problems(replace(SHAPE, head_dim=8))


def test_flops_count_the_heads_width_and_only_the_keys_in_a_window():
    shape = replace(SHAPE, head_dim=64, sliding_window=10, full_attention_layers=(0,), tie_embeddings=True)
    assert shape.flops_per_token(1000, 50) == 6 * 1000 + 12 * 128 * (50 + 10)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_sliding_window_applies_in_both_the_boolean_mask_and_the_block_mask(monkeypatch):
    monkeypatch.setattr(attention, "_compiled", lambda function: function)
    positions, documents = shard_positions(512, 2, "headtail"), torch.arange(512)[None] // 200
    queries, keys = positions[0], positions.flatten()
    visible = torch.tensor(
        [[0 <= q - k < 30 and q // 200 == k // 200 for k in keys.tolist()] for q in queries.tolist()]
    )
    assert attention.attention_mask(queries, keys, documents, 30)[0, 0].equal(visible)
    tensors = torch.randn(1, 256, 2, 16), torch.randn(1, 512, 1, 16), torch.randn(1, 512, 1, 16)
    blocks = attention.block_mask(queries, keys, documents, 30)
    torch.testing.assert_close(attention.attention(*tensors, blocks), attention.attention(*tensors, visible))


def test_a_parameter_without_an_initial_value_names_the_method_to_write():
    class Gated(Llama):
        def make_block(self):
            block = Block(self.shape)
            block.gate = nn.Parameter(torch.empty(4))
            return block

    class Told(own_models.WithLayerNorm):
        def initial_value(self, name):
            return 0.25 if name == "norm.bias" else super().initial_value(name)

    with pytest.raises(UserError, match=r"norm\.bias has no initial value.*WithLayerNorm\.initial_value"):
        initialized(own_models.WithLayerNorm)
    with pytest.raises(UserError, match=r"layers\.0\.gate has no initial value.*Gated\.block_init"):
        initialized(Gated)
    assert (initialized(Told).norm.bias == 0.25).all()


def test_a_parameter_that_belongs_to_no_stage_is_refused_in_a_pipeline():
    model = initialized(Llama)
    model.shift = nn.Parameter(torch.zeros(4))
    model.keep_only(SHAPE.module_names())
    with pytest.raises(UserError, match="shift belongs to no pipeline stage"):
        model.keep_only(["tok_embeddings", "layers.0"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "biased"}, r"has layers\.0\.attention\.wq\.bias.*`hugging_face`.*block_names"),
        ({"name": "buffered"}, r"has layers\.0\.offset"),
        ({"sliding_window": 8}, "LlamaForCausalLM has no model.sliding_window"),
        ({"name": "mixtral", "normalize_top_k": False}, "needs model.normalize_top_k"),
        ({"name": "mixtral", "sliding_window": 8, "full_attention_layers": [0]}, "no full_attention_layers"),
        ({"name": "qwen3_moe", "sliding_window": 8, "full_attention_layers": [0]}, "no full_attention_layers"),
    ],
)
def test_a_final_checkpoint_that_could_not_be_exported_is_refused_in_the_plan(model, message):
    config = configured(**model)
    make_plan(config, shape := Run(config).shape, 1)
    with pytest.raises(UserError, match=f"last_save_in_hf.*{message}"):
        make_plan(config.with_values({"checkpoint.last_save_in_hf": True}), shape, 1)
