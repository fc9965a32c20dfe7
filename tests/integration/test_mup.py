"""muP in the real trainer: a coordinate check, a reference loop with the factors written out, and checkpoints."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

from tests.integration.test_muon import PlainMuon
from tests.support import reference
from tests.support.jobs import ROOT
from tests.support.scenarios import full_rows, run_scenario
from torchtitan.build import build_trainer
from torchtitan.config.manager import load_config
from torchtitan.models.experts import Router

NARROW, WIDE = 32, 512
MAX_DRIFT = 2.0  # over this range, a factor that is wrong by √width gives 4
EXPERTS = {"model.n_experts": 4, "model.n_active_experts": 2}
LATENT = {"model.q_lora_rank": 16, "model.kv_lora_rank": 16, "model.v_head_dim": 16, "model.dense_layers": []}
FAMILIES = {
    "llama3": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {"model.head_dim": 16},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"model.head_dim": 16},
    "deepseek_v3": EXPERTS | LATENT,
}


def trainer_for(jobs, changes):
    values = jobs.values({"debug.deterministic": None, **changes})
    paths = {key: str(values[key]) for key in ("job.dump_folder", "training.dataset_path")}
    return build_trainer(load_config(overrides=values | paths))


def weights_of(trainer):
    return {name: weight.detach().cpu().clone() for name, weight in trainer.executor.parts[0].named_weights()}


def without(weights, names):
    return {name: weight for name, weight in weights.items() if name not in names}


def activations(model, tokens):
    """The logits, and the outputs of the embedding, the block, and each linear layer, router and MoE layer."""
    outputs = {}

    def keep(name, module, inputs, output):
        outputs[name] = output[0] if isinstance(output, tuple) else output  # a router's logits, or a hidden state

    hooks = [
        module.register_forward_hook(partial(keep, name))
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Embedding | Router) or name in ("layers.0", "layers.0.moe", "output")
    ]
    with torch.no_grad():
        model(tokens)
    for hook in hooks:
        hook.remove()
    return outputs


def coordinates(jobs, family, tied, optimizer, dim, base_dim):
    """The RMS of each activation after three steps on one batch, and that of its change in those steps."""
    values = FAMILIES[family] | {"model.name": family, "model.tie_embeddings": tied, "model.n_layers": 1}
    values |= {"model.dim": dim, "model.base_dim": base_dim, "model.n_heads": dim // 16, "model.n_kv_heads": dim // 16}
    values |= {"model.expert_hidden_dim": dim // 2} if "model.n_experts" in values else {"model.ffn_hidden_dim": dim}
    values |= {"optimizer.name": optimizer, "optimizer.lr": 0.01, "lr_scheduler.warmup_steps": 0, "training.steps": 3}
    values |= {"training.global_batch_size": 1, "training.local_batch_size": 1, "training.seq_len": 8}
    with trainer_for(jobs, values) as trainer:
        (model,), batch = trainer.executor.parts, trainer.loader.next_batch()
        trainer.loader.next_batch = lambda: batch
        before = activations(model, batch.inputs)
        list(trainer.steps())
        after = activations(model, batch.inputs)
    tensors = after | {f"the change of {name}": after[name] - before[name] for name in before}
    return {name: tensor.square().mean().sqrt().item() for name, tensor in tensors.items()}


def drifts(jobs, family, tied, optimizer, base_dim):
    """The coordinates that grow or shrink by more than MAX_DRIFT from the narrow model to the wide one."""
    narrow, wide = (coordinates(jobs, family, tied, optimizer, dim, base_dim) for dim in (NARROW, WIDE))
    ratios = {name: wide[name] / narrow[name] for name in narrow}
    for name in ratios.keys() & {"output", "layers.0.moe.router"}:
        # By design, logits start at a size of 1/√width. So they may shrink, and only their change must be steady.
        ratios[name] = max(ratios[name], 1)
    print(f"the wide model's coordinates are {min(ratios.values()):.2f} to {max(ratios.values()):.2f} × the narrow's")
    return {name: ratio for name, ratio in ratios.items() if not 1 / MAX_DRIFT < ratio < MAX_DRIFT}


QUICK = [("llama3", False, "AdamW"), ("mixtral", True, "AdamW"), ("deepseek_v3", False, "Muon")]
OTHERS = [case for case in itertools.product(FAMILIES, (False, True), ("AdamW", "Muon")) if case not in QUICK]


@pytest.mark.parametrize(("family", "tied", "optimizer"), [*QUICK, *full_rows(*OTHERS)])
def test_activations_are_steady_over_a_16_fold_range_of_widths(jobs, family, tied, optimizer):
    assert not drifts(jobs, family, tied, optimizer, base_dim=NARROW)


@pytest.mark.parametrize(("family", "tied", "optimizer"), [QUICK[0], *full_rows(*QUICK[1:], ("llama3", True, "Muon"))])
def test_without_mup_they_are_not(jobs, family, tied, optimizer):
    found = drifts(jobs, family, tied, optimizer, base_dim=None)
    # Muon's updates grow only with √width, so its blocks drift by at most 4.
    assert found["the change of layers.0"] > (MAX_DRIFT if optimizer == "Muon" else 2 * MAX_DRIFT)
    assert max(found.values()) > 4 * MAX_DRIFT


def with_factors_for_4_times_the_width(optimizer, tied, groups, lr, weight_decay, **options):
    for group in groups:
        name = group["weight_name"]
        if name == ("norm.weight" if tied else "output.weight") or "router" in name:
            factor = 1 / 4
        elif name.startswith("layers.") and "norm" not in name:
            factor = 1 / 2 if optimizer == "Muon" else 1 / 4
        else:
            factor = 1
        group.update(lr=group.get("lr", lr) * factor, weight_decay=group.get("weight_decay", weight_decay) / factor)
    return (PlainMuon if optimizer == "Muon" else torch.optim.AdamW)(groups, **options)


SHORT = {"model.n_layers": 2, "training.steps": 6, "optimizer.lr": 0.01}
GROUPS = [{"pattern": "layers.1.*", "lr": 0.02, "weight_decay": 0.5}]


@pytest.mark.parametrize(
    ("scenario", "optimizer", "tied"),
    [
        ("single early", "AdamW", False),
        ("pp=2", "Muon", True),
        *full_rows(("fsdp=2 tp=2 early", "Muon", False), ("fsdp=2 offload", "AdamW", True)),
    ],
)
def test_it_follows_a_plain_loop_with_groups_and_a_frozen_weight(jobs, scenario, optimizer, tied):
    frozen = ["layers.0.attention.wk.weight"]
    settings = SHORT | {"model.base_dim": 16, "model.tie_embeddings": tied, "model.frozen": frozen}
    job = run_scenario(jobs, scenario, settings | {"optimizer.name": optimizer, "optimizer.param_groups": GROUPS})
    with trainer_for(jobs, settings) as trainer:
        initial = weights_of(trainer)
    torch.testing.assert_close(job.whole("initial"), without(initial, frozen), rtol=0, atol=0)

    stds = {"layers.0.attention.wq.weight": 0.02 / 2, "layers.1.feed_forward.w2.weight": 0.02 / 2 / 2}
    stds |= {"tok_embeddings.weight": 16**-0.5} if tied else {"tok_embeddings.weight": 1, "output.weight": 16**-0.5 / 4}
    assert {name: initial[name].std().item() for name in stds} == pytest.approx(stds, rel=0.04)
    assert (initial["norm.weight"] == (1 / 4 if tied else 1)).all() and (initial["layers.0.ffn_norm.weight"] == 1).all()

    make_optimizer = partial(with_factors_for_4_times_the_width, optimizer, tied)
    oracle = reference.train(initial, job.batches, job.values, frozen=frozen, make_optimizer=make_optimizer)
    assert job.column("loss") == pytest.approx(oracle.losses, rel=0, abs=1e-4)
    assert job.column("grad_norm") == pytest.approx(oracle.norms, rel=1e-3)
    torch.testing.assert_close(job.whole("weights"), without(oracle.weights, frozen), rtol=0, atol=1e-4)
    assert max(job.column("lr")) == 0.01


def weights_after_training(jobs, changes):
    with trainer_for(jobs, SHORT | {"training.steps": 2} | changes) as trainer:
        list(trainer.steps())
        return weights_of(trainer)


def test_at_the_base_width_it_changes_nothing(jobs):
    settings = EXPERTS | {"model.name": "mixtral", "model.tie_embeddings": True, "optimizer.name": "Muon"}
    standard, at_base = (weights_after_training(jobs, settings | {"model.base_dim": dim}) for dim in (None, 64))
    torch.testing.assert_close(at_base, standard, rtol=0, atol=0)


@pytest.mark.parametrize("is_resume", [True, False])
def test_with_saved_weights_a_new_base_dim_changes_only_the_rates(jobs, tmp_path, logged, is_resume):
    first = {"checkpoint.enable": True, "checkpoint.last_save_model_only": False, "job.dump_folder": tmp_path}
    saved = weights_after_training(jobs, first | {"model.base_dim": 16})
    start = first if is_resume else {"checkpoint.initial_load_path": str(tmp_path / "checkpoint/step-2")}
    with trainer_for(jobs, SHORT | start | {"model.base_dim": 32}) as trainer:
        torch.testing.assert_close(weights_of(trainer), saved, rtol=0, atol=0)
        groups = {weight.name: weight.group for weight in trainer.optimizers.weights.values()}
        assert groups["output.weight"]["lr"] == trainer.optimizers.lr / 2 == groups["norm.weight"]["lr"] / 2
        assert groups["output.weight"]["weight_decay"] == 0.2
    assert "model.base_dim: 16 → 32; the learning rates" in logged() and "Loaded weights are not rescaled" in logged()


def log_of(jobs, example, changes):
    settings = {"experimental.custom_import": ROOT / f"examples/{example}.py", "model.base_dim": 16}
    return jobs.start(settings | {"model.n_layers": 2, "training.steps": 1} | changes).wait().output


@pytest.mark.parametrize(
    ("example", "changes", "expected"),
    [
        # Its std is 1/√dim already.
        ("speedrun", {"model.name": "speedrun"}, ["hidden (initial values × 1, AdamW lr × 0.25): layers.*.attention"]),
        *full_rows(
            (
                "lora",
                {"model.name": "llama3_lora"},
                ["bottleneck (initial values × 1, AdamW lr × 0.25): layers.*.attention.wq.lora_a", "× 0.5, frozen)"],
            ),
            ("gemma3", {"model.name": "gemma3"}, ["Gemma3 has no such weight. Turn model.tie_embeddings off"]),
            (
                "gemma3",
                {"model.name": "gemma3", "model.tie_embeddings": False},
                ["scaled input (initial values × 0.5, AdamW lr × 0.5)", "output (initial values × 0.25,"],
            ),
            ("signum", {"optimizer.name": "Signum"}, ["hidden (initial values × 0.5, Signum lr × 0.25)"]),
            ("shampoo", {"optimizer.name": "Shampoo"}, ["no learning rate factors for Shampoo. Set its mup_like"]),
        ),
    ],
)
def test_the_examples_are_classed_or_refused(jobs, example, changes, expected):
    log = log_of(jobs, example, changes)
    assert all(line in log for line in expected), log
