import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import reference
from torchtitan import build_trainer, load_config
from torchtitan.batch import IGNORED_LABEL, PADDING, Batch
from torchtitan.errors import UserError
from torchtitan.models.experts import Router
from torchtitan.models.registry import architecture, read_folder
from torchtitan.models.shape import complete_shape
from torchtitan.plan import make_plan
from torchtitan.run import Run

SMALL = {"model.name": "mixtral", "model.dim": 32, "model.n_layers": 2, "model.n_heads": 2, "model.vocab_size": 258}
SMALL |= {"model.n_experts": 12, "model.n_active_experts": 2, "model.expert_hidden_dim": 8}


def plan_of(changes, ranks=1):
    config = load_config([], SMALL | changes)
    return make_plan(config, Run(config).shape, ranks)


def test_load_balancing_counts_prompt_tokens_but_not_padding(tmp_path, jobs):
    values = SMALL | {"model.balance_loss": 1.0, "model.router_z_loss": 0.1, "training.seq_len": 8}
    inputs = torch.randint(256, (8, 8), generator=torch.Generator().manual_seed(0))
    is_token = torch.arange(8) < torch.tensor([8, 3, 5, 8, 4, 6, 7, 3])[:, None]
    labels = inputs.roll(-1, 1).masked_fill(~is_token | (torch.arange(8) < 2), IGNORED_LABEL)
    batch = Batch(inputs, labels, torch.where(is_token, 0, PADDING))
    run = {"job.dump_folder": str(tmp_path), "training.dataset_path": str(jobs.tokens), "model.vocab_size": 259}
    with build_trainer(load_config([], values | run | {"training.mixed_precision_param": "float32"})) as trainer:
        (model,), executor, device = trainer.executor.parts, trainer.executor, trainer.world.device
        executor.forward_backward(batch.map(lambda tensor: tensor.to(device)), lambda weight: None)
        executor.end_step(executor.loss_terms.totals.tolist(), applied=True)
    weights = {name: weight.detach().cpu().requires_grad_() for name, weight in model.named_weights()}
    experts = reference.Experts(values)
    experts.start_step(is_token)
    logits = reference.llama_logits(weights, inputs, 2, theta=1e6, scaling=1, experts=experts)
    (torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) + experts.loss()).backward()
    for name, weight in model.named_weights():
        torch.testing.assert_close(weight.grad.cpu(), weights[name].grad, rtol=0, atol=1e-6)
    assert model.layers["1"].moe.router.previous_counts.tolist() == experts.counts["layers.1"].tolist()


def test_a_flavors_balance_loss_applies_unless_the_key_is_set():
    family = architecture("mixtral")
    flavor = {"dim": 32, "n_layers": 1, "n_heads": 2, "balance_loss": 0.5}
    for changes, expected in (({}, 0.5), ({"model.balance_loss": 0}, 0)):
        assert complete_shape(flavor, load_config([], changes).model, 9, family.shape_type).balance_loss == expected


def test_the_number_of_operations_does_not_grow_with_the_experts_and_none_syncs_with_the_host():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen[-1].append(operation.name())
            return operation(*args, **(kwargs or {}))

    seen = []
    for n_experts in (4, 64):
        model = architecture("mixtral").build(Run(load_config([], SMALL | {"model.n_experts": n_experts})).shape)
        model.materialize(torch.device("cpu"), seed=0)
        seen.append([])
        with Counting():
            model.layers["0"].moe(torch.randn(2, 5, 32, requires_grad=True)).hidden.sum().backward()
    assert seen[0] == seen[1] and seen[0].count("aten::_grouped_mm") == 9
    assert not {"aten::_local_scalar_dense", "aten::nonzero", "aten::bincount"} & set(seen[0])


@pytest.mark.parametrize(
    ("changes", "ranks", "message"),
    [
        ({"parallelism.expert_parallel_degree": 8}, 8, "12 experts and the 8 ranks.* Nearest that work: 4"),
        ({"parallelism.expert_parallel_degree": 3}, 4, "Nearest that work: 2 or 4"),
        ({"parallelism.expert_parallel_degree": 2, "parallelism.data_parallel_replicate_degree": 2}, 2, "work: 1"),
        ({"parallelism.expert_parallel_degree": 2, "model.dense_layers": [0, 1]}, 2, "has no experts"),
        ({"model.name": "llama3"}, 1, "model.n_experts is set, but llama3 has no experts"),
        ({"model.n_active_experts": 13}, 1, "more than the 12 experts"),
        ({"model.dense_layers": [2]}, 1, "the layers are 0 to 1"),
        (
            {"model.dense_layers": [0], "checkpoint.enable": True, "checkpoint.last_save_in_hf": True},
            1,
            "qwen3_moe has",
        ),
    ],
)
def test_invalid_expert_settings_are_refused(changes, ranks, message):
    with pytest.raises(UserError, match=message):
        plan_of(changes, ranks)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"decoder_sparse_step": 2, "mlp_only_layers": [3]}, {"dense_layers": (0, 2, 3), "n_experts": 128}),
        ({"num_experts": 16, "router_aux_loss_coef": 0.5}, {"n_experts": 16, "balance_loss": None}),
        ({"model_type": "mixtral"}, {"n_experts": 8, "norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": 0}),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise = 0.1"),
        ({"num_experts": 4}, "num_experts_per_tok must be an integer from 1 to 4"),
        ({"num_experts": 16, "num_local_experts": 32}, "disagree"),
        ({"rope_theta": float("inf")}, "rope_theta must be a positive number"),
        ({"mlp_only_layers": "0"}, "list of integers"),
    ],
)
def test_config_json_is_read_as_transformers_reads_it(tmp_path, stated, expected):
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "vocab_size": 9, **sizes, **stated}))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read_folder(tmp_path)
    else:
        assert {name: read_folder(tmp_path)[1].get(name) for name in expected} == expected


def test_the_routers_logits_are_not_rounded_to_bfloat16():
    torch.manual_seed(0)
    router, x = Router(32, 12, 2, normalize=True), torch.randn(2, 5, 32, dtype=torch.bfloat16, requires_grad=True)
    torch.nn.init.normal_(router.weight)
    logits, expected = router(x).logits, x.float() @ router.weight.bfloat16().float().T
    torch.testing.assert_close(logits, expected)
    ours, theirs = (torch.autograd.grad(each.sum(), (x, router.weight)) for each in (logits, expected))
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=0)
