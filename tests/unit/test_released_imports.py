"""What a release's docs named or its examples imported can still be imported from where it stood then."""

import importlib

import pytest

RELEASED = {
    "build": ["build_trainer"],
    "checkpoint.manifest": ["Manifest"],
    "config.manager": ["load_config"],
    "config.schema": ["Config"],
    "config.sections": ["register_config"],
    "data.catalog": ["register_dataset"],
    "data.datasets": ["register_dataset"],
    "data.loader": ["Loader"],
    "data.mix_history": ["rows_of_step"],
    "data.order": ["shuffled"],
    "errors": ["UserError"],
    "metrics.record": ["StepRecord"],
    "models.attention": ["Attend"],
    "models.decoder": ["Decoder"],
    "models.hugging_face": ["HuggingFaceFormat"],
    "models.init": ["Normal"],
    "models.layers": ["Linear", "RMSNorm"],
    "models.llama.model": ["Llama"],
    "models.loss_terms": ["add_loss"],
    "models.objective": ["register_loss"],
    "models.qwen3.model": ["Qwen3"],
    "models.registry": ["register_model"],
    "models.rope": ["rotate"],
    "models.shape": ["Shape"],
    "models.sparse.model": ["MixtureOfExperts", "SparseBlock", "SparseLlama"],
    "optim.container": ["OptimizerContainer"],
    "optim.early_step.one_pass": ["OnePass", "scale_down"],
    "optim.early_step.routes": ["register_route"],
    "optim.route": ["Route"],
    "optim.rules.adam": ["Adam", "AdamW"],
    "optim.rules.base": ["UpdateRule"],
    "optim.rules.muon": ["Muon"],
    "optim.rules.registry": ["register_optimizer"],
    "optim.schedule": ["register_schedule"],
    "optim.weight": ["Weight"],
    "parallel.executor": ["Executor"],
    "train": ["main"],
    "trainer": ["Trainer"],
    "training.callbacks": ["Callback", "register_callback"],
}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_import_path_still_gives_its_names(path):
    module = importlib.import_module(f"torchtitan.{path}")
    assert [name for name in RELEASED[path] if not hasattr(module, name)] == []


def test_an_old_path_gives_the_same_objects_as_the_new_one():
    import torchtitan
    from torchtitan.training.callbacks import Callback

    assert Callback is torchtitan.Callback


def test_a_path_that_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("torchtitan.training.nothing")
