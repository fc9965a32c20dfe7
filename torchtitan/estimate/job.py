"""The sizes that the estimates are made of."""

from dataclasses import dataclass

from torchtitan.config.layout import Layout
from torchtitan.config.schema import Config
from torchtitan.models.shape import Shape
from torchtitan.plan import Plan

_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_STATE_TENSORS = 2  # the optimizer's, for each weight


def checkpoint_bytes(config: Config, shape: Shape, parameters: int) -> int:
    tied_copy = shape.vocab_size * shape.dim * shape.tie_embeddings
    return ((1 + _STATE_TENSORS) * parameters + tied_copy) * _BYTES[config.training.dtype]


def export_bytes(config: Config, parameters: int) -> int:
    """The Hugging Face files that the last save adds."""
    return parameters * _BYTES[config.checkpoint.export_dtype] * config.checkpoint.last_save_in_hf


@dataclass(frozen=True)
class Job:
    config: Config
    shape: Shape
    plan: Plan
    device_type: str = "cuda"

    @property
    def layout(self) -> Layout:
        return self.plan.layout

    @property
    def master_bytes(self) -> int:
        return _BYTES[self.config.training.dtype]

    @property
    def compute_bytes(self) -> int:
        return _BYTES[self.config.training.compute_dtype(self.device_type)]

    @property
    def kv_dim(self) -> int:
        return self.shape.n_kv_heads * self.shape.head_dim

    @property
    def block_parameters(self) -> int:
        return self.shape.dim * (2 * self.shape.dim + 2 * self.kv_dim + 3 * self.shape.ffn_hidden_dim + 2)

    @property
    def end_parameters(self) -> int:
        """Of the embedding, or of the output head."""
        return self.shape.vocab_size * self.shape.dim

    @property
    def parameters(self) -> int:
        ends = 1 if self.shape.tie_embeddings else 2
        return self.shape.n_layers * self.block_parameters + ends * self.end_parameters + self.shape.dim

    @property
    def shard_bytes(self) -> float:
        """The master weights of a typical rank."""
        return self.parameters * self.master_bytes * self.layout.replicate / self.layout.world_size

    @property
    def offloaded_bytes(self) -> float:
        """The weights, gradients and optimizer state that a typical rank keeps on the host."""
        return (2 + _STATE_TENSORS) * self.shard_bytes * self.config.training.enable_cpu_offload

    @property
    def microbatch_tokens(self) -> int:
        """On one context-parallel rank."""
        return self.layout.microbatch_size * self.layout.seq_len // self.layout.context

    @property
    def hidden_bytes(self) -> float:
        """One microbatch's residual stream, on one rank."""
        return self.microbatch_tokens * self.shape.dim * self.compute_bytes / self.layout.tensor

    def layers_of(self, stage: int) -> list[int]:
        return [int(name[7:]) for name in self.plan.stages.modules[stage] if name.startswith("layers.")]

    def stage_parameters(self, stage: int) -> int:
        if self.layout.pipeline == 1:
            return self.parameters
        modules = self.plan.stages.modules[stage]
        ends = ("tok_embeddings" in modules) + ("output" in modules)
        return len(self.layers_of(stage)) * self.block_parameters + ends * self.end_parameters

    def recomputed_share(self, layer: int) -> float:
        """How much of a block's forward arithmetic is done again in backward."""
        recompute = self.config.activation_checkpoint
        if recompute.mode == "memory_budget":
            return 1 - recompute.memory_budget
        if recompute.by_operation:
            return 2 * self.shape.dim * self.shape.ffn_hidden_dim / self.block_parameters
        return float(recompute.covers(layer))
