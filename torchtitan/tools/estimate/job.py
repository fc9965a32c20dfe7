"""The inputs of the estimate's formulas: a job's config and layout, and the measured costs of its model."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from torchtitan.config.layout import Layout
from torchtitan.config.schema import Config
from torchtitan.models.shape import Shape
from torchtitan.plan import Plan, make_plan
from torchtitan.tools.estimate.trace import BlockCost, tensor_plan, trace_blocks
from torchtitan.tools.estimate.weights import UpdateMemory, WeightCounts, Weights, meta_model, total


class Layer(NamedTuple):
    cost: BlockCost
    weights: Weights
    is_checkpointed: bool


class Stage(NamedTuple):
    weights: Weights
    layers: Counter[Layer]  # how many of each distinct layer the stage has
    updates: set[UpdateMemory]


class ModelCosts:
    """Everything that is measured on the model. None of it depends on the layout, so a search measures it once."""

    def __init__(self, job: "Job") -> None:
        model = meta_model(job.config, job.shape, job.device_type)
        if job.layout.tensor > 1:
            model.layer_tensor_plan(0)  # raises the same error as training would, if the model has no plan
        self.has_tensor_plan = bool(tensor_plan(model, 0))
        self.stage_output_dim = model.stage_output_dim
        self.transforms_logits = getattr(model.output, "transform", None) is not None
        self.weights = WeightCounts(model, job.plan, job.config)
        self.updates = self.weights.update_memory()
        n_matrices = sum(math.prod(model.get_parameter(name).shape[:-2]) for name in model.hidden_matrices())
        self.matrices_per_block = n_matrices // job.shape.n_layers
        self.blocks = trace_blocks(model, job.layout.seq_len, job.config.activation_checkpoint)
        self.stage = cache(self._stage)  # a search asks for the same stages many times

    def _stage(self, modules: tuple[str, ...], is_checkpointed: tuple[bool, ...]) -> Stage:
        by_module = self.weights.by_module
        indices = [int(name.removeprefix("layers.")) for name in modules if name.startswith("layers.")]
        layers = Counter(Layer(self.blocks[i], by_module[f"layers.{i}"], is_checkpointed[i]) for i in indices)
        is_whole_model = len(modules) == len(by_module)  # a tied weight then counts only once
        weights = self.weights.whole if is_whole_model else total(by_module[name] for name in modules)
        return Stage(weights, layers, set().union(*(self.updates[name] for name in modules)))


@dataclass(frozen=True)
class Job:
    """A run to estimate, in one layout and at one global batch size."""

    config: Config
    shape: Shape
    plan: Plan
    device_type: str = "cuda"

    @cached_property
    def model(self) -> ModelCosts:
        return ModelCosts(self)

    def with_values(self, settings: dict[str, Any]) -> "Job":
        """The same model with other settings. They must not affect the global batch or `ModelCosts`."""
        config = self.config.with_values(settings)
        plan = make_plan(config, self.shape, self.layout.world_size, self.device_type, self.plan.batch_sizes)
        return self._with_plan(plan.with_batch_size(self.layout.global_batch_size))

    def with_batch_size(self, global_batch_size: int) -> "Job":
        return self._with_plan(self.plan.with_batch_size(global_batch_size))

    def _with_plan(self, plan: Plan) -> "Job":
        other = replace(self, config=plan.config, plan=plan)
        vars(other)["model"] = self.model
        return other

    @property
    def layout(self) -> Layout:
        return self.plan.layout

    @property
    def master_bytes(self) -> int:
        """The size of one element of the master weights."""
        return getattr(torch, self.config.training.dtype).itemsize

    @property
    def compute_bytes(self) -> int:
        """The size of one element in the compute dtype."""
        return getattr(torch, self.config.training.compute_dtype(self.device_type)).itemsize

    @property
    def parameters(self) -> int:
        return int(self.model.weights.whole.parameters)

    @property
    def shard(self) -> Weights:
        """The weights that an average rank stores."""
        return self.model.weights.whole / (self.layout.world_size // self.layout.replicate)

    @property
    def offloads_from_gpu(self) -> bool:
        return self.config.training.enable_cpu_offload and self.device_type == "cuda"

    @property
    def offloaded_bytes(self) -> float:
        """The weights, gradients, optimizer state and EMA that an average rank keeps on the host."""
        if not self.config.training.enable_cpu_offload:
            return 0.0
        shard = self.shard
        return (shard.parameters + shard.trained) * self.master_bytes + shard.state_bytes + shard.ema_bytes

    @property
    def microbatch_tokens(self) -> int:
        """The tokens of one microbatch on one context-parallel rank."""
        return self.layout.microbatch_size * self.layout.seq_len // self.layout.context

    @property
    def hidden_bytes(self) -> float:
        """The size of one microbatch's hidden state between two blocks, on one rank."""
        return self.microbatch_tokens * self.shape.dim * self.compute_bytes / self.layout.tensor

    @property
    def stage_output_bytes(self) -> float:
        """What a pipeline stage sends for one microbatch: the hidden state and the carried tensors."""
        return self.hidden_bytes * self.model.stage_output_dim / self.shape.dim

    @cached_property
    def stages(self) -> list[Stage]:
        is_checkpointed = tuple(map(self.config.activation_checkpoint.covers, range(self.shape.n_layers)))
        return [self.model.stage(tuple(modules), is_checkpointed) for modules in self.plan.stages.modules]

    @cached_property
    def layers(self) -> Counter[Layer]:
        return sum((stage.layers for stage in self.stages), Counter())

    def recomputed_fraction(self, layer: Layer) -> float:
        """The fraction of a block's forward FLOPs that activation checkpointing repeats in backward."""
        checkpointing, cost = self.config.activation_checkpoint, layer.cost
        if not cost.backward_flops:
            return 0.0
        if checkpointing.mode == "memory_budget":
            return 1 - checkpointing.memory_budget
        if checkpointing.by_operation:
            return cost.recomputed_flops_per_op / cost.forward_flops
        if not layer.is_checkpointed:
            return 0.0
        return cost.recomputed_flops_with_early_stop / cost.forward_flops if checkpointing.early_stop else 1.0
