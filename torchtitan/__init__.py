"""LLM pretraining from a TOML file. These names are the Python API; each is imported on first use.

Read `run.py`, `build.py` and `trainer.py` in that order: they resolve a config, assemble a trainer, and train.
"""

import importlib
from typing import TYPE_CHECKING, Any

from torchtitan import _moved

if TYPE_CHECKING:
    from torchtitan.build import build_trainer as build_trainer
    from torchtitan.callbacks.base import Callback as Callback
    from torchtitan.callbacks.base import register_callback as register_callback
    from torchtitan.config.manager import load_config as load_config
    from torchtitan.config.schema import Config as Config
    from torchtitan.config.sections import register_config as register_config
    from torchtitan.data.catalog import register_dataset as register_dataset
    from torchtitan.metrics.record import StepRecord as StepRecord
    from torchtitan.models.carried import carry as carry
    from torchtitan.models.loss_terms import add_loss as add_loss
    from torchtitan.models.objective import register_loss as register_loss
    from torchtitan.models.registry import register_model as register_model
    from torchtitan.optim.clipping.routes import register_route as register_route
    from torchtitan.optim.rules.base import UpdateRule as UpdateRule
    from torchtitan.optim.rules.registry import register_optimizer as register_optimizer
    from torchtitan.optim.schedule import register_schedule as register_schedule
    from torchtitan.optim.weight import Weight as Weight
    from torchtitan.trainer import Trainer as Trainer

_MODULES = {
    "Callback": "callbacks.base",
    "Config": "config.schema",
    "StepRecord": "metrics.record",
    "Trainer": "trainer",
    "UpdateRule": "optim.rules.base",
    "Weight": "optim.weight",
    "add_loss": "models.loss_terms",
    "build_trainer": "build",
    "carry": "models.carried",
    "load_config": "config.manager",
    "register_callback": "callbacks.base",
    "register_config": "config.sections",
    "register_dataset": "data.catalog",
    "register_loss": "models.objective",
    "register_model": "models.registry",
    "register_optimizer": "optim.rules.registry",
    "register_route": "optim.clipping.routes",
    "register_schedule": "optim.schedule",
}

_moved.install()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'torchtitan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torchtitan.{_MODULES[name]}"), name)
