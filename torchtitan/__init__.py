"""Llama pretraining from a TOML file. These names are the Python API; each is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchtitan.build import build_trainer as build_trainer
    from torchtitan.config.manager import load_config as load_config
    from torchtitan.config.sections import register_config as register_config
    from torchtitan.data.catalog import register_dataset as register_dataset
    from torchtitan.models.registry import register_model as register_model
    from torchtitan.optim.early_step.routes import register_route as register_route
    from torchtitan.optim.rules.base import UpdateRule as UpdateRule
    from torchtitan.optim.rules.registry import register_optimizer as register_optimizer

_MODULES = {
    "UpdateRule": "optim.rules.base",
    "build_trainer": "build",
    "load_config": "config.manager",
    "register_config": "config.sections",
    "register_dataset": "data.catalog",
    "register_model": "models.registry",
    "register_optimizer": "optim.rules.registry",
    "register_route": "optim.early_step.routes",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'torchtitan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torchtitan.{_MODULES[name]}"), name)
