"""Changes to torch end with the trainer that made them, and fail where their target has gone."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch.distributed.pipelining import PipelineStage, schedules, stage
from torch.torch_version import TorchVersion

from tests.unit.models.test_llama import make
from torchtitan._compat import compiler, pipelining
from torchtitan._compat.process_groups import start_fake_group
from torchtitan._compat.settings import override, restoring_settings
from torchtitan.build import build_trainer
from torchtitan.config.manager import load_config
from torchtitan.errors import UserError
from torchtitan.parallel.compile import apply_checkpointing_and_compile
from torchtitan.parallel.float8 import apply_float8


def test_each_scope_undoes_its_own_changes_even_after_an_error():
    owner = SimpleNamespace(value=0)
    override(owner, "value", 1)  # outside any scope
    with restoring_settings():
        override(owner, "value", 2)
        with pytest.raises(KeyError), restoring_settings():
            override(owner, "value", 3)
            override(owner, "value", 4)
            raise KeyError
        assert owner.value == 2
        override(owner, "value", 5)
    assert owner.value == 1


def test_a_trainers_settings_end_with_it(tmp_path):
    def settings():
        return torch.are_deterministic_algorithms_enabled(), autograd_config.activation_memory_budget

    values = {"job.dump_folder": str(tmp_path), "model.n_layers": 1, "debug.deterministic": True}
    values |= {"compile.enable": True, "compile.backend": "aot_eager", "activation_checkpoint.mode": "memory_budget"}
    with build_trainer(load_config(overrides=values | {"activation_checkpoint.memory_budget": 0.25})):
        assert settings() == (True, 0.25)
    assert settings() == (False, 1.0)


@pytest.fixture
def old_torch_on_gloo(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0"))
    monkeypatch.setattr(dist, "get_backend", lambda: "gloo")


PATCHES = [
    (pipelining.apply_timeout_to_gloo_p2p, schedules, "_wait_batch_p2p"),
    (pipelining.repair_weight_backward, stage, "stage_backward_input"),
    (pipelining.repair_weight_backward, stage, "stage_backward_weight"),
]
SETTINGS = [
    (compiler.allow_backward_twice, autograd_config, "donated_buffer"),
    (lambda: compiler.set_activation_budget(0.25), autograd_config, "activation_memory_budget"),
]


@pytest.mark.parametrize(("change", "owner", "name"), PATCHES + SETTINGS)
def test_a_change_ends_with_its_scope(old_torch_on_gloo, change, owner, name):
    before = getattr(owner, name)
    with restoring_settings():
        change()
        assert getattr(owner, name) != before
    assert getattr(owner, name) == before


@pytest.mark.parametrize(("change", "owner", "name"), PATCHES)
def test_a_patch_whose_target_has_gone_names_it(old_torch_on_gloo, monkeypatch, change, owner, name):
    monkeypatch.delattr(owner, name)
    with restoring_settings(), pytest.raises(UserError, match=f"has no {owner.__name__}.{name},"):
        change()


def test_a_stage_that_could_not_report_its_gradients_is_refused(monkeypatch):
    owner = next(base for base in PipelineStage.__mro__ if "perform_reduce_grad" in vars(base))
    monkeypatch.delattr(owner, "perform_reduce_grad")
    start_fake_group(0, 2)
    try:
        with pytest.raises(UserError, match=r"has no PipelineStage\.perform_reduce_grad"):
            pipelining.ReportingStage(torch.nn.Identity(), 0, 2, torch.device("cpu"))
    finally:
        dist.destroy_process_group()


def test_a_later_trainer_compiles_its_own_graphs():
    graphs = []

    @torch._dynamo.register_backend
    def counting(module, inputs):
        graphs.append(module)
        return module.forward

    config = load_config(["--compile.enable", "--compile.backend=counting", "--compile.components=loss"])
    tokens = torch.arange(16)[None]
    for count in (1, 2):
        with restoring_settings():
            model = make(ffn_hidden_dim=96, vocab_size=32)
            apply_checkpointing_and_compile(model, config)
            model(tokens, labels=tokens)
        assert len(graphs) == count


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_compiled_rowwise_float8_keeps_precision_casts(recipe):
    flags = ["--compile.enable", "--quantize.linear.float8.emulate", f"--quantize.linear.float8.recipe_name={recipe}"]
    with restoring_settings():
        apply_float8(make(ffn_hidden_dim=96, vocab_size=32), load_config(flags), torch.device("cpu"))
        assert inductor_config.emulate_precision_casts == (recipe != "tensorwise")
    assert not inductor_config.emulate_precision_casts
