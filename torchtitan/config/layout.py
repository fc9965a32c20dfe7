"""How a job's ranks and batch are divided. A layout that cannot work is refused here."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torchtitan.config.schema import Config, TrainingConfig
from torchtitan.errors import nearest_multiples, nearest_values, refuse


@dataclass(frozen=True)
class Layout:
    """Degrees from the outermost to the innermost: neighbouring ranks share a tensor-parallel group."""

    pipeline: int
    replicate: int
    shard: int
    context: int
    tensor: int
    seq_len: int
    global_batch_size: int
    local_batch_size: int
    microbatch_size: int  # the rows of one forward call
    expert: int = 1  # adds no ranks: they are neighbours among those of shard × context × tensor
    has_experts: bool = False

    @property
    def world_size(self) -> int:
        return self.pipeline * self.data * self.context * self.tensor

    @property
    def data(self) -> int:
        """Ranks that read different rows."""
        return self.replicate * self.shard

    @property
    def ranks_with_same_rows(self) -> int:
        return self.world_size // self.data

    @property
    def weight_shards(self) -> int:
        """Context-parallel ranks share their weights as FSDP ranks do."""
        return self.shard * self.context

    @property
    def expert_shards(self) -> int:
        """The ranks over which FSDP shards the experts that expert parallelism gave them."""
        return self.weight_shards * self.tensor // self.expert

    @property
    def accumulation_steps(self) -> int:
        return self.global_batch_size // (self.data * self.local_batch_size)

    @property
    def microbatches(self) -> int:
        """In one pass through the pipeline."""
        return self.local_batch_size // self.microbatch_size

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch_size * self.seq_len

    def needs_fsdp(self, training: TrainingConfig, device_type: str) -> bool:
        # In a pipeline, FSDP lets all microbatches in flight share one cast copy of the weights.
        shares_casts = self.pipeline > 1 and training.compute_dtype(device_type) != training.dtype
        shares_weights = self.replicate * self.weight_shards > 1 or (self.has_experts and self.expert_shards > 1)
        return shares_weights or training.enable_cpu_offload or shares_casts

    def reshards_after_forward(self, policy: str) -> bool:
        return policy == "always" or (policy == "default" and self.pipeline == 1)

    def describe(self) -> str:
        names = ("PP", "replicate", "FSDP", "CP", "TP")
        degrees = (self.pipeline, self.replicate, self.shard, self.context, self.tensor)
        used = [f"{name}={degree}" for name, degree in zip(names, degrees, strict=True) if degree > 1]
        return (" × ".join(used) or "one process") + f", EP={self.expert}" * (self.expert > 1)


def resolve_layout(config: Config, world_size: int) -> Layout:
    parallelism, training = config.parallelism, config.training
    refuse(_degree_problems(config, world_size))
    pipeline, replicate, context, tensor = _fixed_degrees(config).values()
    shard = world_size // (pipeline * replicate * context * tensor)
    local, asked = training.local_batch_size, training.global_batch_size
    return Layout(
        pipeline=pipeline,
        replicate=replicate,
        shard=shard,
        context=context,
        tensor=tensor,
        seq_len=training.seq_len,
        global_batch_size=asked if asked > 0 else local * replicate * shard,
        local_batch_size=local,
        microbatch_size=parallelism.pipeline_parallel_microbatch_size if pipeline > 1 else local,
        expert=parallelism.expert_parallel_degree,
    )


def fewest_ranks(config: Config) -> int:
    options = config.parallelism
    shard, expert = options.data_parallel_shard_degree, options.expert_parallel_degree
    if shard < 0:  # FSDP supplies the ranks that expert parallelism needs beyond those of CP × TP
        shard = expert // math.gcd(expert, options.context_parallel_degree * options.tensor_parallel_degree)
    return math.prod(_fixed_degrees(config).values()) * shard


def _fixed_degrees(config: Config) -> dict[str, int]:
    kinds = ("pipeline_parallel", "data_parallel_replicate", "context_parallel", "tensor_parallel")
    return {f"{kind}_degree": config.value_of(f"parallelism.{kind}_degree") for kind in kinds}


def _degree_problems(config: Config, world_size: int) -> Iterator[str]:
    degrees = _fixed_degrees(config)
    shard = config.parallelism.data_parallel_shard_degree
    if shard > 0:
        degrees["data_parallel_shard_degree"] = shard
    product = math.prod(degrees.values())
    if world_size % product or (shard > 0 and product != world_size):
        terms = " × ".join(f"{name} {degree}" for name, degree in degrees.items() if degree > 1 or shard > 0)
        if shard > 0:
            need = f"exactly {product} ranks"
            fix = f"Start {product}, or leave data_parallel_shard_degree at -1."
        else:
            need, fix = f"a multiple of {product} ranks", nearest_multiples(world_size, product)
        yield f"The layout ({terms}) needs {need}, but the world size (NGPU) is {world_size}. {fix}"


def batch_problems(layout: Layout) -> Iterator[str]:
    local, data, whole = layout.local_batch_size, layout.data, layout.global_batch_size
    if whole % (local * data):
        other_fix = ""
        if whole % data == 0:
            smaller = max(rows for rows in range(1, local) if whole % (rows * data) == 0)
            other_fix = f" To keep it, set training.local_batch_size = {smaller}."
        yield (
            f"training.global_batch_size = {whole} is not a multiple of local_batch_size {local} × "
            f"{data} data-parallel ranks. {nearest_multiples(whole, local * data)}{other_fix}"
        )
    if local % layout.microbatch_size:
        yield (
            f"parallelism.pipeline_parallel_microbatch_size = {layout.microbatch_size} does not divide "
            f"training.local_batch_size = {local}. "
            + nearest_values(layout.microbatch_size, lambda size: local % size == 0)
        )


def sequence_problems(config: Config, layout: Layout, name: str, seq_len: int) -> Iterator[str]:
    balanced = layout.context > 1 and config.parallelism.context_parallel_load_balancer != "none"
    unit = layout.context * math.lcm(layout.tensor, 2 if balanced else 1)
    if seq_len % unit:
        yield (
            f"{name} = {seq_len} must be a multiple of {unit} to split evenly under {layout.describe()}. "
            + nearest_multiples(seq_len, unit)
        )


def head_problems(config: Config, layout: Layout, n_heads: int, n_kv_heads: int) -> Iterator[str]:
    if n_kv_heads % layout.tensor:
        yield (
            f"parallelism.tensor_parallel_degree = {layout.tensor} must divide the model's {n_heads} heads "
            f"and {n_kv_heads} KV heads. " + nearest_values(layout.tensor, lambda n: n_kv_heads % n == 0)
        )
    elif config.parallelism.context_parallel_rotate_method == "alltoall":
        heads = n_heads // layout.tensor
        if heads % layout.context:
            yield (
                f"With alltoall, parallelism.context_parallel_degree = {layout.context} must divide a rank's "
                f"{heads} heads. {nearest_values(layout.context, lambda n: heads % n == 0)} "
                'context_parallel_rotate_method = "allgather" takes any degree.'
            )


def expert_problems(layout: Layout, n_experts: int) -> Iterator[str]:
    degree, ranks = layout.expert, layout.weight_shards * layout.tensor
    key = f"parallelism.expert_parallel_degree = {degree}"
    if degree > 1 and not n_experts:
        yield f"{key}, but the model has no experts. Set it to 1."
    elif n_experts % degree or ranks % degree:
        yield (
            f"{key} must divide both the {n_experts} experts and the {ranks} ranks of FSDP × CP × TP, as it adds no "
            "ranks. " + nearest_values(degree, lambda other: n_experts % other == ranks % other == 0)
        )
