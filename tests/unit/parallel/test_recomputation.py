"""What the activation checkpointing and compile options do to a block."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointError

from tests.unit.models.test_llama import make
from torchtitan.build import build_model
from torchtitan.config.manager import load_config
from torchtitan.parallel.compile import apply_checkpointing_and_compile
from torchtitan.run import Run

TOKENS = torch.arange(16)[None]


def prepared(options, change_input=None):
    model = make(ffn_hidden_dim=96, vocab_size=32)
    if change_input:
        model.layers["0"].feed_forward.register_forward_pre_hook(lambda module, inputs: change_input(*inputs))
    apply_checkpointing_and_compile(model, load_config(overrides={"activation_checkpoint": options}))
    return model


def matmuls_in_backward(**options):
    return operations_in_backward(prepared(options))[torch.ops.aten.mm.default]


def operations_in_backward(model):
    counts = Counter()

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            counts[operation] += 1
            return operation(*args, **(kwargs or {}))

    loss = model(TOKENS, labels=TOKENS)
    with Count():
        loss.backward()
    return counts


@pytest.mark.parametrize(
    ("options", "recomputed"),
    [
        ({"mode": "full", "early_stop": False}, 14),
        ({"mode": "full"}, 12),  # nothing needs the output of a block's last matmul
        ({"mode": "selective"}, 6),
        ({"mode": "selective", "selective_ac_option": "op"}, 4),
        ({"mode": "selective", "selective_ac_option": "op", "per_op_sac_force_recompute_mm_shapes_by_fqns": ["wk"]}, 8),
    ],
)
def test_how_many_of_two_blocks_matmuls_are_recomputed(options, recomputed):
    assert matmuls_in_backward(**options) - matmuls_in_backward() == recomputed


@pytest.mark.parametrize("preserve", [False, True])
def test_dropout_is_recomputed_identically_only_with_the_random_state(preserve):
    def gradient(options):
        model = prepared(options, torch.nn.functional.dropout)
        torch.manual_seed(0)
        model(TOKENS, labels=TOKENS).backward()
        return model.tok_embeddings.weight.grad

    assert torch.equal(gradient({"mode": "full", "preserve_rng_state": preserve}), gradient({})) == preserve


def test_a_recomputation_that_differs_is_noticed_and_explained():
    def backward(**options):
        shapes = iter([(1, 1, 64), (64,)])
        model = prepared({"mode": "full", **options}, lambda x: x * torch.ones(next(shapes)))
        model(TOKENS, labels=TOKENS).backward()

    backward(determinism_check="none")
    with pytest.raises(CheckpointError, match="different metadata") as plain:
        backward()
    with pytest.raises(CheckpointError, match="Operations executed during recomputation"):
        backward(debug=True)
    assert "Operations executed" not in str(plain.value)


@pytest.mark.parametrize("component", ["model", "loss"])
def test_only_the_named_components_are_compiled(component):
    model = make(ffn_hidden_dim=96, vocab_size=32)
    forward, softmax = model.layers["0"].forward, model.output._chunk_loss
    apply_checkpointing_and_compile(model, load_config(["--compile.enable", "--compile.components", component]))
    assert (model.layers["0"].forward != forward, model.output._chunk_loss != softmax) == (
        component == "model",
        component == "loss",
    )


@pytest.mark.parametrize(
    ("family", "changes", "recomputed"),
    [
        ("qwen2", {}, {"mm": 2}),  # the two wide projections of the feed-forward, and none of the biased ones
        ("mixtral", {}, {"mm": 1}),  # the router, which the default pattern names
        ("mixtral", {"activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns": []}, {}),
    ],
)
def test_checkpointing_by_operation_knows_biased_layers_and_routers(family, changes, recomputed):
    def matmul_counts(mode):
        values = {
            "model.name": family,
            "model.dim": 32,
            "model.n_layers": 1,
            "model.n_heads": 2,
            "model.vocab_size": 32,
        }
        values |= {"activation_checkpoint": {"mode": mode, "selective_ac_option": "op"}}
        config = load_config(overrides=values | changes)
        model = build_model(config, Run(config).shape, torch.device("cpu"))
        model.materialize(torch.device("cpu"), seed=0)
        apply_checkpointing_and_compile(model, config)
        counts = operations_in_backward(model)
        return Counter({name: counts[getattr(torch.ops.aten, name).default] for name in ("mm", "addmm")})

    assert matmul_counts("selective") - matmul_counts("none") == recomputed
