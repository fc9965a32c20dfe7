"""Keeps the import paths of earlier releases working after a module has moved.

An old path is listed here if a release's docs named something in it, or its examples imported it.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

# Each old module, and the module that holds its names now.
MOVED = {
    "torchtitan.data.datasets": "torchtitan.data.catalog",
    "torchtitan.models.llama.family": "torchtitan.models.families.llama",
    "torchtitan.models.llama.model": "torchtitan.models.transformer",
    "torchtitan.models.loss": "torchtitan.models.head",
    "torchtitan.models.mistral.family": "torchtitan.models.families.mistral",
    "torchtitan.models.mistral.model": "torchtitan.models.transformer",
    "torchtitan.models.mixtral.family": "torchtitan.models.families.mixtral",
    "torchtitan.models.mixtral.model": "torchtitan.models.moe",
    "torchtitan.models.qwen2.family": "torchtitan.models.families.qwen2",
    "torchtitan.models.qwen2.model": "torchtitan.models.transformer",
    "torchtitan.models.qwen3.family": "torchtitan.models.families.qwen3",
    "torchtitan.models.qwen3.model": "torchtitan.models.transformer",
    "torchtitan.models.qwen3_moe.family": "torchtitan.models.families.qwen3_moe",
    "torchtitan.models.qwen3_moe.model": "torchtitan.models.moe",
    "torchtitan.models.sparse.model": "torchtitan.models.moe",
    "torchtitan.optim.early_step.one_pass": "torchtitan.optim.clipping.one_pass",
    "torchtitan.optim.early_step.routes": "torchtitan.optim.clipping.routes",
    "torchtitan.training.callbacks": "torchtitan.callbacks.base",
}


class _MovedModules:
    """A finder and loader that imports an old path as an alias of the new module, and old packages as empty ones.

    It does not derive from the classes in importlib.abc, whose import would slow down every command's start.
    """

    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_package = any(old.startswith(f"{fullname}.") for old in MOVED)
        if not (is_package or fullname in MOVED):
            return None
        return ModuleSpec(fullname, cast(Any, self), is_package=is_package)

    def create_module(self, spec: ModuleSpec) -> None:
        """Returning None asks for an ordinary, empty module."""

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def install() -> None:
    # Last, so that it is asked only for modules that have no file.
    sys.meta_path.append(_MovedModules())
