"""The sizes that the estimates are made of."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from torchtitan.config.layout import Layout
from torchtitan.config.schema import Config
from torchtitan.models.shape import Shape
from torchtitan.parallel.experts import expected_ranks_per_token
from torchtitan.plan import Plan, make_plan
from torchtitan.tools.estimate.trace import BlockCost, tensor_plan, trace_blocks
from torchtitan.tools.estimate.weights import Update, WeightCounts, Weights, meta_model, total


def element_bytes(dtype: str) -> int:
    return getattr(torch, dtype).itemsize


class Layer(NamedTuple):
    cost: BlockCost
    weights: Weights
    is_checkpointed: bool


class Stage(NamedTuple):
    weights: Weights
    layers: Counter[Layer]
    updates: set[Update]


class ModelCosts:
    """All that is read off the model. None of it depends on the layout."""

    def __init__(self, job: "Job") -> None:
        model = meta_model(job.config, job.shape, job.device_type)
        if job.layout.tensor > 1:
            model.layer_tensor_plan(0)  # refuses as the run would
        self.has_tensor_plan = bool(tensor_plan(model, 0))
        self.weights = WeightCounts(model, job.plan)
        self.updates = self.weights.updates()
        matrices = sum(math.prod(model.get_parameter(name).shape[:-2]) for name in model.hidden_matrices())
        self.matrices_in_a_block = matrices // job.shape.n_layers
        self.blocks = trace_blocks(model, job.layout.seq_len, job.config.activation_checkpoint)
        self.stage = cache(self._stage)  # a search meets the same stages many times

    def _stage(self, modules: tuple[str, ...], checkpointed: tuple[bool, ...]) -> Stage:
        layers = [int(name.removeprefix("layers.")) for name in modules if name.startswith("layers.")]
        of_module = self.weights.of_module
        counts = Counter(Layer(self.blocks[i], of_module[f"layers.{i}"], checkpointed[i]) for i in layers)
        is_whole = len(modules) == len(of_module)
        weights = self.weights.whole if is_whole else total(of_module[name] for name in modules)
        return Stage(weights, counts, set().union(*(self.updates[name] for name in modules)))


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

    @cached_property
    def stages(self) -> list[Stage]:
        checkpointed = tuple(map(self.config.activation_checkpoint.covers, range(self.shape.n_layers)))
        return [self.model.stage(tuple(modules), checkpointed) for modules in self.plan.stages.modules]

    @cached_property
    def layers(self) -> Counter[Layer]:
        return sum((stage.layers for stage in self.stages), Counter())

    def recomputed_share(self, layer: Layer) -> float:
        """How much of a block's forward arithmetic is done again in backward."""
        recompute, block = self.config.activation_checkpoint, layer.cost
        if not block.backward_flops:
            return 0.0
        if recompute.mode == "memory_budget":
            return 1 - recompute.memory_budget
        if recompute.by_operation:
            return block.flops_repeated_by_operation / block.forward_flops
        if not layer.is_checkpointed:
            return 0.0
        return block.flops_repeated_with_early_stop / block.forward_flops if recompute.early_stop else 1.0

    def sent_to_experts(self, layer: Layer) -> float:
        """A token's bytes in one all-to-all. It goes to each rank once, however many of its experts are there."""
        active, ranks = layer.cost.active_experts, self.layout.expert
        if not active or ranks == 1:
            return 0.0
        return layer.cost.dispatched / active * expected_ranks_per_token(self.shape.experts_in_a_layer, active, ranks)
