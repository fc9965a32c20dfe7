"""LoRA (Hu et al., 2021) for every dense family. It trains low-rank adapters, and exports them merged into the weights.

torchtitan train --experimental.custom_import examples/lora.py --model.name llama3_lora --model.flavor auto \\
    --model.hf_assets_path HuggingFaceTB/SmolLM2-135M --checkpoint.initial_load_in_hf \\
    --checkpoint.initialize_missing '*.lora_*' --model.lora_rank 16 --checkpoint.enable

It adds NAME_lora for each dense family that is registered so far, so import a model of your own before it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan import register_model
from torchtitan.errors import UserError
from torchtitan.models.decoder import Decoder
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.init import InitialValue, Normal
from torchtitan.models.layers import Linear
from torchtitan.models.registry import model_classes
from torchtitan.models.shape import SparseShape, model_key

ALL_PROJECTIONS = ("wq", "wk", "wv", "wo", "w1", "w2", "w3")


@dataclass(frozen=True, kw_only=True)
class LoRAKeys:
    lora_rank: int = model_key(8, "The rank of each adapter.", gt=0, le=2**16)
    lora_alpha: float = model_key(16.0, "An adapter's output is scaled by lora_alpha / lora_rank.", gt=0)
    lora_targets: tuple[str, ...] = model_key(ALL_PROJECTIONS, "The linear layers that get adapters.", min_length=1)

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    def is_lora_target(self, module_name: str) -> bool:
        return module_name.startswith("layers.") and module_name.rpartition(".")[2] in self.lora_targets


class LoRALinear(Linear):
    """Computes x (W + scale × B A)ᵀ. W keeps its name, so the base model's checkpoints and TP plan still apply."""

    def __init__(self, base: Linear, keys: LoRAKeys) -> None:
        super().__init__(base.in_features, base.out_features)
        self.weight = base.weight
        self.bias = base.bias
        self.scale = keys.lora_scale
        self.lora_a = nn.Parameter(torch.empty(keys.lora_rank, base.in_features))
        self.lora_b = nn.Parameter(torch.empty(base.out_features, keys.lora_rank))

    def forward(self, input: Tensor) -> Tensor:
        low_rank = self.scale * F.linear(input, self.lora_a.to(input.dtype))  # [batch, seq, rank]
        return F.linear(low_rank, self.lora_b.to(input.dtype)) + super().forward(input)


class LoRAModel(Decoder):
    """Freezes a family's model, and adds the adapters."""

    def __init__(self, shape: Any) -> None:
        super().__init__(shape)
        self.requires_grad_(False)
        modules = self.layers.named_modules(prefix="layers")
        linears = {name: module for name, module in modules if type(module) is Linear}
        choices = sorted({name.rpartition(".")[2] for name in linears})
        for target in shape.lora_targets:
            if target not in choices:
                raise UserError(f"model.lora_targets takes {', '.join(choices)}, not {target!r}.")
        for name, linear in linears.items():
            if shape.is_lora_target(name):
                self.set_submodule(name, LoRALinear(linear, shape))

    def initial_value(self, name: str) -> InitialValue:
        if name.endswith(".lora_a"):
            return Normal(self.get_parameter(name).shape[1] ** -0.5)
        if name.endswith(".lora_b"):
            return 0.0  # so that training starts from the base model's outputs
        return super().initial_value(name)


class MergingFormat(HuggingFaceFormat):
    """Exports a plain model of the base family."""

    shape: Any

    def merged_weights(self, name: str) -> tuple[str, ...]:
        module_name, _, leaf = name.rpartition(".")
        if leaf == "weight" and self.shape.is_lora_target(module_name):
            return f"{module_name}.lora_a", f"{module_name}.lora_b"
        return ()

    def merge(self, name: str, weight: Tensor, *merged: Tensor) -> Tensor:
        lora_a, lora_b = merged
        return weight + self.shape.lora_scale * lora_b @ lora_a


def with_lora(base: type[Decoder]) -> type[Decoder]:
    """Combines the three classes above with those of one family."""

    @dataclass(frozen=True)
    class LoRAShape(LoRAKeys, base.shape_type):
        pass

    class LoRA(LoRAModel, base):
        shape_type = LoRAShape

    if base.hugging_face:

        class LoRAFormat(MergingFormat, base.hugging_face):
            pass

        LoRA.hugging_face = LoRAFormat
    return LoRA


for family, (model_class, flavors) in model_classes().items():
    if isinstance(model_class, type) and not issubclass(model_class.shape_type, SparseShape):
        register_model(f"{family}_lora", with_lora(model_class), flavors)
