"""How transformers stores experts: one by one, or fused. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torchtitan.errors import UserError
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.sparse.shape import SparseShape

if TYPE_CHECKING:
    from torch import Tensor

_COUNTS = "moe.router.previous_counts"  # transformers has no place for them, and so no name
_MAX_EXPERTS = 2**16  # as for model.n_experts


class SparseFormat(HuggingFaceFormat):
    shape: SparseShape
    module_name: ClassVar[str]  # of the mixture, within their block
    expert_names: ClassVar[dict[str, str]]  # of w1, w2 and w3

    def names_in_block(self, layer: int) -> Mapping[str, str]:
        if layer in self.shape.dense_layers:
            return self.block_names
        shared = {ours: theirs for ours, theirs in self.block_names.items() if not ours.startswith("feed_forward.")}
        experts = {
            f"moe.experts.{ours}": f"{self.module_name}.experts.{{}}.{theirs}.weight"
            for ours, theirs in self.expert_names.items()
        }
        return shared | experts | {"moe.router.weight": f"{self.module_name}.gate.weight", _COUNTS: ""}

    def export_weight(self, name: str, weight: "Tensor") -> dict[str, "Tensor"]:
        if name.endswith(_COUNTS):
            return {}
        if ".moe.experts." not in name:
            return super().export_weight(name, weight)
        return {self.names[name].format(expert): matrix for expert, matrix in enumerate(weight)}

    def import_shard(self, name: str, ranges: list[range], stored: Mapping[str, Any]) -> "Tensor":
        import torch

        if name.endswith(_COUNTS):
            return torch.zeros(len(ranges[0]))
        if ".moe.experts." not in name:
            return super().import_shard(name, ranges, stored)
        experts, *spans = ranges
        within = tuple(slice(span.start, span.stop) for span in spans)
        return torch.stack([stored[self.names[name].format(expert)][within] for expert in experts])

    def as_exported(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Fused experts are under the name that the module has in memory, with the gate's rows first."""
        found, shape = dict(stored), self.shape
        width = shape.expert_hidden_dim
        sizes = {"gate_up_proj": [2 * width, shape.dim], "down_proj": [shape.dim, width]}
        places = {"w1": ("gate_up_proj", range(width)), "w3": ("gate_up_proj", range(width, 2 * width))}
        places["w2"] = "down_proj", range(shape.dim)
        for layer in shape.sparse_layers:
            ours, theirs = f"layers.{layer}.moe", f"model.layers.{layer}.mlp"
            fused = {name: stored.get(f"{theirs}.experts.{name}") for name in sizes}
            if any(each is None or each.get_shape() != [shape.n_experts, *sizes[name]] for name, each in fused.items()):
                continue
            for name in sizes:
                del found[f"{theirs}.experts.{name}"]
            if f"{theirs}.gate.weight" in found:
                found[self.names[f"{ours}.router.weight"]] = found.pop(f"{theirs}.gate.weight")
            for weight, (name, rows) in places.items():
                pattern = self.names[f"{ours}.experts.{weight}"]
                found |= {pattern.format(index): _Part(fused[name], index, rows) for index in range(shape.n_experts)}
        return found

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        config = cls.with_defaults(stated)
        # transformers takes either name for both families.
        names = [name for name in ("num_experts", "num_local_experts") if stated.get(name) is not None]
        if len(names) == 2 and stated[names[0]] != stated[names[1]]:
            raise UserError(f"{path}: num_experts and num_local_experts disagree.")
        n_experts = read_count(config, names[0] if names else "num_local_experts", path, _MAX_EXPERTS)
        active = read_count(config, "num_experts_per_tok", path, n_experts)
        return super().read_sizes(stated, path) | {"n_experts": n_experts, "n_active_experts": active}

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """router_aux_loss_coef is left alone: transformers' balancing loss is another formula than ours."""
        config = super().write_config(seq_len, base)
        names = {"num_experts", "num_local_experts"} & config.keys()
        return (
            config | dict.fromkeys(names, self.shape.n_experts) | {"num_experts_per_tok": self.shape.n_active_experts}
        )


def read_count(config: Mapping[str, Any], key: str, path: Path, most: int = 2**31) -> int:
    count = config.get(key)
    if type(count) is not int or not 0 < count <= most:
        raise UserError(f"{path}: {key} must be an integer from 1 to {most:,}, not {count!r}.")
    return count


@dataclass(frozen=True)
class _Part:
    """One expert's matrix in a stored, fused tensor. Like that tensor, it loads only what is sliced out of it."""

    fused: Any
    expert: int
    rows: range

    def get_shape(self) -> list[int]:
        return [len(self.rows), self.fused.get_shape()[2]]

    def __getitem__(self, spans: tuple[slice, slice]) -> "Tensor":
        rows = self.rows[spans[0]]
        return self.fused[self.expert : self.expert + 1, rows.start : rows.stop, spans[1]][0]
