"""The built-in model families, one file each. Imports no torch.

A family's file declares its default sizes, its flavors and its Hugging Face format, and ends with a `FAMILY` that names
its model class. The class itself is in `transformer.py`, `moe.py` or `deepseek.py`, because it needs torch, and
importing torch would add seconds to every command that only checks a config.

To add a family, copy `qwen3.py` and the class `Qwen3`, and list the new `FAMILY` in `registry.py`.
"""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.shape import Shape

if TYPE_CHECKING:
    from torchtitan.models.decoder import Decoder


@dataclass(frozen=True)
class Family:
    """What `model.name` selects: a model class, and the sizes that it can be built with."""

    model_class: Callable[[Shape], "Decoder"] | str  # or its import path, "module:Class", to import it only when needed
    flavors: Mapping[str, Mapping[str, Any]]  # the named sets of sizes that `model.flavor` selects
    shape_type: type[Shape] = Shape
    hugging_face: type[HuggingFaceFormat] | None = None
    # Flavors that upstream torchtitan has and we do not, each with our nearest model and what differs.
    refused_flavors: Mapping[str, str] = field(default_factory=dict)

    def build(self, shape: Shape) -> "Decoder":
        if isinstance(self.model_class, str):
            return pkgutil.resolve_name(self.model_class)(shape)
        return self.model_class(shape)
