"""The layout: a job's parallel degrees and batch sizes. `plan.py` checks them against the model. Imports no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torchtitan.config.schema import Config, ParallelismConfig, TrainingConfig
from torchtitan.errors import nearest_multiples, refuse


@dataclass(frozen=True)
class Layout:
    """The degrees are in the order of the device mesh's dimensions, so a tensor-parallel group has adjacent ranks."""

    pipeline: int
    replicate: int  # data parallelism with replicated weights, as in DDP
    shard: int  # data parallelism with sharded weights: FSDP
    context: int
    tensor: int
    seq_len: int
    global_batch_size: int  # the sequences of one optimizer step; under a batch schedule, its last entry's
    local_batch_size: int  # the sequences of one data-parallel rank in one accumulation step
    microbatch_size: int  # the sequences of one forward call
    expert: int = 1  # adds no ranks: an expert-parallel group is made of adjacent ranks of shard × context × tensor
    has_experts: bool = False

    @property
    def world_size(self) -> int:
        return self.pipeline * self.data * self.context * self.tensor

    @property
    def data(self) -> int:
        """The data-parallel degree: the number of ranks that read different sequences."""
        return self.replicate * self.shard

    @property
    def ranks_with_same_rows(self) -> int:
        """The number of ranks that read the same sequences."""
        return self.world_size // self.data

    @property
    def weight_shards(self) -> int:
        """The number of ranks that FSDP shards a weight over, which includes the context-parallel ones."""
        return self.shard * self.context

    @property
    def expert_shards(self) -> int:
        """The number of ranks that FSDP shards the experts over, after expert parallelism has divided them."""
        return self.weight_shards * self.tensor // self.expert

    @property
    def accumulation_steps(self) -> int:
        return self.global_batch_size // (self.data * self.local_batch_size)

    @property
    def microbatches(self) -> int:
        """The number of pipeline microbatches in one accumulation step."""
        return self.local_batch_size // self.microbatch_size

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch_size * self.seq_len

    def needs_fsdp(self, training: TrainingConfig, device_type: str) -> bool:
        reduces_gradients = self.replicate * self.weight_shards > 1 or (self.has_experts and self.expert_shards > 1)
        # In a mixed-precision pipeline, FSDP lets all microbatches in flight share one cast copy of the weights.
        shares_cast_weights = self.pipeline > 1 and training.compute_dtype(device_type) != training.dtype
        return reduces_gradients or training.enable_cpu_offload or shares_cast_weights

    def reshards_after_forward(self, policy: str) -> bool:
        return policy == "always" or (policy == "default" and self.pipeline == 1)

    def describe(self) -> str:
        degrees = {
            "PP": self.pipeline,
            "replicate": self.replicate,
            "FSDP": self.shard,
            "CP": self.context,
            "TP": self.tensor,
        }
        text = " × ".join(f"{name}={degree}" for name, degree in degrees.items() if degree > 1) or "one process"
        return f"{text}, EP={self.expert}" if self.expert > 1 else text


def resolve_layout(config: Config, world_size: int) -> Layout:
    """FSDP takes all ranks that the other degrees leave. Raises an error if the degrees do not fit the world size."""
    parallelism, training = config.parallelism, config.training
    refuse(_degree_problems(parallelism, world_size))
    pipeline, replicate, context, tensor = _fixed_degrees(parallelism).values()
    shard = world_size // (pipeline * replicate * context * tensor)
    global_batch_size = training.final_batch_size
    if global_batch_size <= 0:  # the default: no gradient accumulation
        global_batch_size = training.local_batch_size * replicate * shard
    return Layout(
        pipeline=pipeline,
        replicate=replicate,
        shard=shard,
        context=context,
        tensor=tensor,
        seq_len=training.seq_len,
        global_batch_size=global_batch_size,
        local_batch_size=training.local_batch_size,
        microbatch_size=parallelism.pipeline_parallel_microbatch_size if pipeline > 1 else training.local_batch_size,
        expert=parallelism.expert_parallel_degree,
    )


def fewest_ranks(config: Config) -> int:
    """The smallest world size that the configured degrees allow."""
    parallelism = config.parallelism
    shard = parallelism.data_parallel_shard_degree
    if shard < 0:  # FSDP supplies the ranks that expert parallelism needs beyond those of CP × TP
        expert = parallelism.expert_parallel_degree
        shard = expert // math.gcd(expert, parallelism.context_parallel_degree * parallelism.tensor_parallel_degree)
    return math.prod(_fixed_degrees(parallelism).values()) * shard


def _fixed_degrees(parallelism: ParallelismConfig) -> dict[str, int]:
    """The degrees that do not depend on the world size, by their config keys."""
    return {
        "pipeline_parallel_degree": parallelism.pipeline_parallel_degree,
        "data_parallel_replicate_degree": parallelism.data_parallel_replicate_degree,
        "context_parallel_degree": parallelism.context_parallel_degree,
        "tensor_parallel_degree": parallelism.tensor_parallel_degree,
    }


def _degree_problems(parallelism: ParallelismConfig, world_size: int) -> Iterator[str]:
    degrees = _fixed_degrees(parallelism)
    is_shard_set = parallelism.data_parallel_shard_degree > 0
    if is_shard_set:
        degrees["data_parallel_shard_degree"] = parallelism.data_parallel_shard_degree
    ranks = math.prod(degrees.values())
    if is_shard_set and world_size != ranks:
        need = f"exactly {ranks} ranks"
        fix = f"Start {ranks}, or leave data_parallel_shard_degree at -1."
    elif world_size % ranks:
        need = f"a multiple of {ranks} ranks"
        fix = nearest_multiples(world_size, ranks)
    else:
        return
    factors = " × ".join(f"{name} {degree}" for name, degree in degrees.items() if degree > 1 or is_shard_set)
    yield f"The layout ({factors}) needs {need}, but the world size (NGPU) is {world_size}. {fix}"
