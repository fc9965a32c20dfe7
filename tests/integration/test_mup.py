"""muP in the real trainer: a coordinate check, a reference loop with factors written out, and resuming."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests.integration.test_muon import PlainMuon
from tests.support import reference
from tests.support.jobs import as_flags
from tests.support.scenarios import full, run_scenario
from torchtitan.build import build_trainer
from torchtitan.config.manager import load_config
from torchtitan.models.experts import Router

NARROW, WIDE = 32, 512
MAX_DRIFT = 2.0  # a factor that is wrong by √width gives 4 over this range
EXPERTS = {"model.n_experts": 4, "model.n_active_experts": 2}
FAMILIES = {
    "llama3": {},
    "qwen2": {},
    "qwen3": {"model.head_dim": 16},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"model.head_dim": 16},
    "deepseek_v3": EXPERTS | {"model.q_lora_rank": 16, "model.kv_lora_rank": 16, "model.v_head_dim": 16}
    | {"model.qk_nope_head_dim": 8, "model.qk_rope_head_dim": 8, "model.dense_layers": []},
}


def trainer_for(jobs, changes):
    return build_trainer(load_config(overrides=jobs.values({"debug.deterministic": None, **changes})))


def activations(model, tokens):
    """The outputs of the embedding, every linear layer, router and block, and the logits."""
    outputs = {}

    def keep(name, module, inputs, output):
        outputs[name] = output[0] if isinstance(output, tuple) else output  # a router's logits, a block's hidden state

    names = {name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding | Router)}
    names |= {name for name, _ in model.named_modules() if name.endswith(".moe")} | {"layers.0", "output"}
    hooks = [model.get_submodule(name).register_forward_hook(partial(keep, name)) for name in names]
    with torch.no_grad():
        model(tokens)
    for hook in hooks:
        hook.remove()
    return outputs


def changes_of_activations(jobs, family, tied, optimizer, dim, base_dim):
    """The RMS of what three steps add to each activation."""
    values = FAMILIES[family] | {"model.name": family, "model.tie_embeddings": tied, "model.n_layers": 1}
    values |= {"model.dim": dim, "model.base_dim": base_dim, "model.n_heads": dim // 16, "model.n_kv_heads": dim // 16}
    values |= {"model.ffn_hidden_dim": dim} | ({"model.expert_hidden_dim": dim // 2} if "model.n_experts" in values else {})
    values |= {"optimizer.name": optimizer, "optimizer.lr": 0.01, "lr_scheduler.warmup_steps": 0}
    values |= {"training.steps": 3, "training.global_batch_size": 4, "training.local_batch_size": 4}
    tokens = torch.from_numpy(np.load(jobs.tokens)[:192].astype("int64")).view(8, 24)
    with trainer_for(jobs, values) as trainer:
        (model,) = trainer.executor.parts
        tokens = tokens.to(trainer.world.device)
        before = activations(model, tokens)
        list(trainer.steps())
        after = activations(model, tokens)
    return {name: (after[name] - before[name]).square().mean().sqrt().item() for name in before}
