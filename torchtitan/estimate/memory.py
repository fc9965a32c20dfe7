"""A rank's memory: what is alive at each of the moments where a step can peak."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass

from torchtitan.estimate.job import Job
from torchtitan.parallel.schedule_file import ScheduleFile
from torchtitan.parallel.stages import V_SHAPED


@dataclass(frozen=True)
class Memory:
    """In bytes. Buffers are gathered and cast weights, the loss's chunks, and communication."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float

    @property
    def total(self) -> float:
        return sum(astuple(self))


def fullest_rank(job: Job) -> Memory:
    moments = (moment for rank in range(job.layout.pipeline) for moment in _Rank(job, rank).moments())
    return max(moments, key=lambda memory: memory.total)


class _Rank:
    def __init__(self, job: Job, pipeline_rank: int) -> None:
        self.job, self.rank, self.stages = job, pipeline_rank, job.plan.stages.of_rank(pipeline_rank)
        config, layout = job.config, job.layout
        self.uses_fsdp = layout.needs_fsdp(config.training, job.device_type)
        self.casts = job.compute_bytes != job.master_bytes and not self.uses_fsdp
        self.is_compiled = config.compile.compiles("model")
        # Parameter counts are those of one tensor-parallel rank, before FSDP shards them.
        self.block, self.end = job.block_parameters / layout.tensor, job.end_parameters / layout.tensor
        self.own = sum(map(job.stage_parameters, self.stages)) / layout.tensor
        self.last_stage = len(job.plan.stages.modules) - 1
        self.hidden = job.hidden_bytes
        self.wide = self.hidden * job.shape.ffn_hidden_dim / job.shape.dim

    def moments(self) -> Iterator[Memory]:
        job, layout, compute = self.job, self.job.layout, self.job.compute_bytes
        stays_on_host = job.config.training.enable_cpu_offload and job.device_type == "cuda"
        shard_bytes = 0 if stays_on_host else job.master_bytes / layout.weight_shards
        weights = self.own * shard_bytes
        frees = job.plan.clipping.frees_gradients and job.plan.clipping.route != "deferred"

        # Gradients that are there before this microbatch's backward starts.
        resident = weights if layout.accumulation_steps > 1 else 0
        if layout.pipeline > 1:
            resident = resident + self.own * 4 if self.uses_fsdp else weights  # FSDP reduces only at the end
        growing = 0 if resident or frees else shard_bytes

        gathered = 0.0
        if self.uses_fsdp:
            reshards = layout.reshards_after_forward(job.config.parallelism.fsdp_reshard_after_forward)
            gathered = compute * (2 * self.block + self.end * job.shape.tie_embeddings if reshards else self.own)
        has_head = self.last_stage in self.stages
        fixed = gathered + self._transfer_buffers()
        kept = self._kept_activations()
        if job.plan.stages.schedule in ("GPipe", "LoopedBFS") and layout.accumulation_steps == 1:
            kept -= min(resident, kept / layout.microbatches)  # the first backward frees one as it makes the other

        def moment(gradients: float, activations: float, buffers: float) -> Memory:
            return Memory(weights, resident + gradients, 2 * weights, activations, fixed + buffers)

        head_gradient = self.end * (compute if self.uses_fsdp else job.master_bytes)
        if has_head:
            head_gathered = compute * self.end * (self.uses_fsdp and layout.pipeline == 1)
            staging = head_gathered * (layout.weight_shards > 1)
            own_copy = head_gathered * (gathered < compute * self.own and not job.shape.tie_embeddings)
            yield moment(0, kept, self._loss_bytes() + staging + own_copy)
            if self.uses_fsdp and layout.pipeline == 1:
                yield moment(head_gradient, kept, 4 * self.end + own_copy)  # its reduction

        # Backward through the last block, and through the first.
        waiting = head_gradient if job.shape.tie_embeddings and layout.pipeline == 1 else growing * self.end * has_head
        reducing = self.block * 4 * (self.uses_fsdp and layout.pipeline == 1)
        block_gradient = self.block * (compute if self.uses_fsdp else job.master_bytes / 2)
        working = (4 - self.is_compiled) * self.wide + 2 * self.hidden * layout.tensor
        recomputes = job.config.activation_checkpoint.mode != "none"
        yield moment(waiting, kept + working + self._whole_block() * recomputes, block_gradient + reducing)
        if layout.pipeline == 1:
            blocks = waiting + growing * self.block * job.shape.n_layers
            yield moment(blocks, self._whole_block() + working, reducing + block_gradient * self.uses_fsdp)
            # The embedding's gradient comes last. Tied, it is added to the head's into a third tensor.
            made = head_gradient * (2 if job.shape.tie_embeddings else 1)
            reduced = (4 * self.end + shard_bytes * self.end + reducing) * self.uses_fsdp
            yield moment(blocks + made, self.hidden, reduced - gathered * (not job.shape.tie_embeddings))

    def _whole_block(self) -> float:
        """What one block keeps for backward, for one microbatch, when nothing is recomputed."""
        job, layout = self.job, self.job.layout
        method = job.config.parallelism.context_parallel_rotate_method
        keys = self.hidden * job.kv_dim / job.shape.dim * (layout.context if method == "allgather" else 1)
        # Two norms' inputs, their gathered outputs, queries and attention's output; then the feed-forward.
        kept = self.hidden * (4 + 2 * layout.tensor) + 2 * keys + (2 + self.is_compiled) * self.wide
        if layout.tensor > 1 and not self.is_compiled and job.device_type == "cpu":
            kept += 2 * self.hidden  # DTensors take the plain norm
        if job.device_type == "cpu" and 128 < layout.seq_len <= 1024 and layout.context == 1:
            kept += self.hidden  # attention in blocks
        return kept + self.casts * self.block * job.compute_bytes

    def _kept_by(self, layer: int) -> float:
        recompute, job = self.job.config.activation_checkpoint, self.job
        if recompute.mode == "memory_budget":
            return self.hidden + recompute.memory_budget * (self._whole_block() - self.hidden)
        if recompute.by_operation:
            return self.hidden * (3 + 2 * job.kv_dim / job.shape.dim + 2 * job.layout.tensor)
        return self.hidden if recompute.covers(layer) else self._whole_block()

    def _kept_activations(self) -> float:
        job = self.job
        by_stage = {stage: sum(map(self._kept_by, job.layers_of(stage))) + self.hidden for stage in self.stages}
        in_flight = self._in_flight()
        kept = sum(by_stage[stage] * count for stage, count in in_flight.items())
        # Each earlier microbatch on the last stage holds the gradient that the loss made for the head.
        head_gradient = self.end * (job.compute_bytes if self.uses_fsdp else job.master_bytes)
        return kept + max(0, in_flight.get(self.last_stage, 0) - 1) * head_gradient

    def _in_flight(self) -> dict[int, float]:
        """For each stage, the microbatches between forward and backward when the most are."""
        layout, schedule, stages = self.job.layout, self.job.plan.stages.schedule, self.stages
        count, later_ranks = layout.microbatches, layout.pipeline - 1 - self.rank
        if isinstance(schedule, ScheduleFile):
            live, most = dict.fromkeys(stages, 0.0), dict.fromkeys(stages, 0.0)
            for action in schedule.rows[self.rank]:
                live[action.stage] += {"F": 1, "I": 0}.get(action.kind, -1)
                most = max(most, dict(live), key=lambda counts: sum(counts.values()))
            return most
        if schedule in ("GPipe", "LoopedBFS"):
            return dict.fromkeys(stages, count)
        if schedule in V_SHAPED:
            late = self.rank + 1
            return {stages[0]: min(count, 2 * layout.pipeline - late), stages[1]: min(count, late)}
        if schedule == "1F1B":
            return {stages[0]: min(count, later_ranks + 1)}
        a_round = count // max(1, count // layout.pipeline)
        last = 2 * later_ranks + 1 if schedule == "Interleaved1F1B" else layout.pipeline
        return {**dict.fromkeys(stages[:-1], min(count, a_round)), stages[-1]: min(count, last)}

    def _transfer_buffers(self) -> float:
        """A stage has a buffer for each microbatch's input, and one for its output's gradient."""
        neighbours = sum((stage > 0) + (stage < self.last_stage) for stage in self.stages)
        return neighbours * self.job.layout.microbatches * self.hidden

    def _loss_bytes(self) -> float:
        job, compute, tensor = self.job, self.job.compute_bytes, self.job.layout.tensor
        chunk = min(job.config.training.chunk_tokens(job.device_type), job.microbatch_tokens)
        if job.config.compile.compiles("loss"):
            per_logit = 2 * compute
        else:
            per_logit = (4 if compute == 4 else 8) + 4 * (tensor > 1)
        end = job.end_parameters if job.config.parallelism.disable_loss_parallel else self.end
        logits = chunk * job.shape.vocab_size / tensor * per_logit
        return logits + end * (4 + compute * (compute != 4)) + 2 * self.hidden * tensor
