"""A rank's memory: what is alive at each of the moments where a step can peak."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass

from torchtitan.models.attention import cpu_attends_in_blocks
from torchtitan.parallel.schedule_file import ScheduleFile
from torchtitan.parallel.stages import V_SHAPED
from torchtitan.tools.estimate.job import Job, Layer
from torchtitan.tools.estimate.weights import total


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
        self.hidden = job.hidden_bytes
        # Parameter counts are those of one tensor-parallel rank, before FSDP shards them.
        weights = total(job.stages[stage].weights for stage in self.stages)
        self.own, self.unsharded = weights / layout.tensor, weights.unsharded(layout)
        of_module = job.model.weights.of_module
        self.embedding, self.head = of_module["tok_embeddings"] / layout.tensor, of_module["output"] / layout.tensor
        self.layers = {layer for stage in self.stages for layer in job.stages[stage].layers}  # one of each kind
        self.last_stage = len(job.plan.stages.modules) - 1
        self.gradient_bytes = job.compute_bytes if self.uses_fsdp else job.master_bytes  # as backward makes them

    def moments(self) -> Iterator[Memory]:
        job, layout, compute = self.job, self.job.layout, self.job.compute_bytes
        stays_on_host = job.config.training.enable_cpu_offload and job.device_type == "cuda"
        share = 0 if stays_on_host else 1 / layout.weight_shards
        shard_bytes, own, head, tied = share * job.master_bytes, self.own, self.head, job.shape.tie_embeddings
        frees = job.plan.clipping.frees_gradients and job.plan.clipping.route != "deferred"
        block = max((layer.weights.unsharded(layout).parameters for layer in self.layers), default=0)
        trained_block = max((layer.weights.unsharded(layout).trained for layer in self.layers), default=0.0)

        # Gradients that are there before this microbatch's backward starts.
        resident = own.trained * shard_bytes if layout.accumulation_steps > 1 else 0
        if layout.pipeline > 1:  # FSDP reduces only at the end
            resident = resident + self.unsharded.trained * 4 if self.uses_fsdp else own.trained * shard_bytes
        growing = 0 if resident or frees else shard_bytes

        gathered = 0.0
        reshards = self.uses_fsdp and layout.reshards_after_forward(job.config.parallelism.fsdp_reshard_after_forward)
        if self.uses_fsdp:
            gathered = compute * (2 * block + head.parameters * tied if reshards else self.unsharded.parameters)
        has_head = self.last_stage in self.stages
        fixed = gathered + self._transfer_buffers()
        kept = self._kept_activations()
        if job.plan.stages.schedule in ("GPipe", "LoopedBFS") and layout.accumulation_steps == 1:
            kept -= min(resident, kept / layout.microbatches)  # the first backward frees one as it makes the other

        def moment(gradients: float, activations: float, buffers: float) -> Memory:
            weights, state = own.parameters * shard_bytes, (own.state_bytes - own.replicated_state_bytes) * share
            state += 0 if stays_on_host else own.replicated_state_bytes * layout.tensor
            return Memory(weights, resident + gradients, state, activations, fixed + buffers)

        head_gradient = head.trained * self.gradient_bytes
        if has_head:
            head_gathered = compute * head.parameters * (self.uses_fsdp and layout.pipeline == 1)
            staging = head_gathered * (layout.weight_shards > 1)
            own_copy = head_gathered * (gathered < compute * self.unsharded.parameters and not tied)
            freed_block = compute * block * (reshards and layout.pipeline == 1)  # both are, until backward's prefetch
            yield moment(0, kept, self._loss_bytes() + staging + own_copy - 2 * freed_block)
            if self.uses_fsdp and layout.pipeline == 1:
                yield moment(head_gradient, kept, 4 * head.trained + own_copy - freed_block)  # its reduction

        # Backward through the last block, and through the first.
        waiting = head_gradient if tied and layout.pipeline == 1 else growing * head.trained * has_head
        reduces = self.uses_fsdp and layout.pipeline == 1
        # FSDP holds a unit's float32 gradients until it reduces the next. A block's own unit follows its experts'.
        outside_experts = (layer.weights.trained - layer.weights.trained_in_experts for layer in self.layers)
        holds_both = layout.has_experts and job.device_type == "cuda"  # on GPUs, so that compute need not wait
        reducing = (trained_block if holds_both else max(outside_experts, default=0) / layout.tensor) * 4 * reduces
        block_gradient = trained_block * (compute if self.uses_fsdp else job.master_bytes / 2)
        working = max(map(self._working, self.layers), default=0)
        whole_block = max(map(self._whole_block, self.layers), default=0)
        recomputes = job.config.activation_checkpoint.mode != "none"
        yield moment(waiting, kept + working + whole_block * recomputes, block_gradient + reducing)
        if layout.pipeline == 1:
            blocks = waiting + growing * (own.trained - head.trained - self.embedding.trained * (not tied))
            yield moment(blocks, whole_block + working, reducing + block_gradient * self.uses_fsdp)
            if reduces:  # the copy for a block's reduction, which is made once its gathered weights are freed
                copying = block_gradient + trained_block * 4 - compute * block * reshards
                yield moment(waiting, kept - whole_block * (not recomputes), copying)
                yield moment(blocks, 0, copying)
            # The embedding's gradient comes last. Tied, it is added to the head's into a third tensor.
            made = self.embedding.trained * self.gradient_bytes * (2 if tied else 1)
            reduced = ((4 + shard_bytes) * self.embedding.trained + reducing) * self.uses_fsdp
            yield moment(blocks + made, self.hidden, reduced - gathered * (not tied))

        # The update of the largest weight.
        in_backward = job.plan.clipping.route != "deferred"
        updates = [update for stage in self.stages for update in job.stages[stage].updates]
        if updates and not stays_on_host:
            update = max(each.on_one_of(layout.weight_shards * layout.tensor, in_backward) for each in updates)
            if frees:
                yield moment(head.trained * shard_bytes, kept, update)
            else:
                yield moment(growing * own.trained, 0, update - gathered)

    def _working(self, layer: Layer) -> float:
        """What a block's backward needs beyond what the block kept, its weights' gradients aside."""
        cost, tensor = layer.cost, self.job.layout.tensor
        sharded = cost.working - self.is_compiled * cost.product_inputs
        sharded += round(self.job.sent_to_experts(layer))  # as they are sent, and as they arrive
        return sharded * self.job.microbatch_tokens / tensor + 2 * self.hidden * (tensor - 1)  # gathered gradients

    def _whole_block(self, layer: Layer) -> float:
        """What a block keeps for backward, for one microbatch, when nothing is recomputed."""
        job, layout, cost = self.job, self.job.layout, layer.cost
        if not cost.backward_flops:
            return 0
        sharded = self.is_compiled * cost.product_inputs
        if job.config.parallelism.context_parallel_rotate_method == "allgather":
            sharded += cost.keys_and_values * (layout.context - 1)
        if layout.tensor > 1 and not self.is_compiled and job.device_type == "cpu":
            sharded += cost.norm_inputs  # DTensors take the plain norm
        if job.device_type == "cpu" and cpu_attends_in_blocks(layout.seq_len) and layout.context == 1:
            sharded += cost.queries  # the blocks' outputs, beside their concatenation
        kept = (cost.kept.on_one_of(layout.tensor) + sharded / layout.tensor) * job.microbatch_tokens
        return kept + self.casts * layer.weights.parameters / layout.tensor * job.compute_bytes

    def _kept_by(self, layer: Layer) -> float:
        recompute, job, cost = self.job.config.activation_checkpoint, self.job, layer.cost
        if not (whole_block := self._whole_block(layer)):
            return 0
        if recompute.mode == "memory_budget":
            return self.hidden + recompute.memory_budget * (whole_block - self.hidden)
        if recompute.by_operation:
            return cost.kept_by_operation.on_one_of(job.layout.tensor) * job.microbatch_tokens
        return self.hidden if layer.is_checkpointed else whole_block

    def _kept_activations(self) -> float:
        in_flight, kept = self._in_flight(), 0.0
        for stage, microbatches in in_flight.items():
            layers = self.job.stages[stage].layers
            kept += microbatches * (sum(count * self._kept_by(layer) for layer, count in layers.items()) + self.hidden)
        # Each earlier microbatch on the last stage holds the gradient that the loss made for the head.
        head_gradient = self.head.trained * self.gradient_bytes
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
        head = 4 * self.head.trained + compute * self.head.parameters * (compute != 4)
        copies = tensor if job.config.parallelism.disable_loss_parallel else 1
        logits = chunk * job.shape.vocab_size / tensor * per_logit
        return logits + head * copies + 2 * self.hidden * tensor
