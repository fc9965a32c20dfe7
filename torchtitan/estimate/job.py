"""The sizes that the estimates are made of."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from torchtitan.config.layout import Layout
from torchtitan.config.schema import Config
from torchtitan.estimate.trace import tensor_plan, trace_blocks
from torchtitan.estimate.weights import WeightCounts, Weights, meta_model, total
from torchtitan.models.shape import Shape
from torchtitan.plan import Plan, make_plan


def element_bytes(dtype: str) -> int:
    return getattr(torch, dtype).itemsize


class ModelCosts:
    """All that is read off the model. None of it depends on the layout."""

    def __init__(self, job: "Job") -> None:
        model = meta_model(job.config, job.shape, job.device_type)
        if job.layout.tensor > 1:
            model.block_tensor_plan()  # refuses as the run would
        self.has_tensor_plan = bool(tensor_plan(model))
        self.weights = WeightCounts(model, job.plan)
        self.updates = self.weights.updates()
        self.blocks = trace_blocks(model, job.layout.seq_len, job.config.activation_checkpoint)


@dataclass(frozen=True)
class Job:
    config: Config
    shape: Shape
    plan: Plan
    device_type: str = "cuda"

    @cached_property
    def model(self) -> ModelCosts:
        return ModelCosts(self)

    def with_values(self, settings: dict[str, Any]) -> "Job":
        """The same model, run in another way. It is not traced again."""
        config = self.config.with_values(settings)
        other = replace(self, config=config, plan=make_plan(config, self.shape, self.layout.world_size))
        vars(other)["model"] = self.model
        return other

    @property
    def layout(self) -> Layout:
        return self.plan.layout

    @property
    def master_bytes(self) -> int:
        return element_bytes(self.config.training.dtype)

    @property
    def compute_bytes(self) -> int:
        return element_bytes(self.config.training.compute_dtype(self.device_type))

    @property
    def parameters(self) -> int:
        return int(self.model.weights.whole.parameters)

    @property
    def shard(self) -> Weights:
        """What a typical rank holds."""
        return self.model.weights.whole / (self.layout.world_size // self.layout.replicate)

    @property
    def offloaded_bytes(self) -> float:
        """The weights, gradients and optimizer state that a typical rank keeps on the host."""
        held = (self.shard.parameters + self.shard.trained) * self.master_bytes + self.shard.state_bytes
        return held * self.config.training.enable_cpu_offload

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

    def stage_weights(self, stage: int) -> Weights:
        if self.layout.pipeline == 1:
            return self.model.weights.whole
        return total(self.model.weights.of_module[name] for name in self.plan.stages.modules[stage])

    def recomputed_share(self, layer: int) -> float:
        """How much of a block's forward arithmetic is done again in backward."""
        recompute, block = self.config.activation_checkpoint, self.model.blocks[layer]
        if not block.backward_flops:
            return 0.0
        if recompute.mode == "memory_budget":
            return 1 - recompute.memory_budget
        if recompute.by_operation:
            return block.flops_repeated_by_operation / block.forward_flops
        return float(recompute.covers(layer))
