"""Estimates peak memory. It adds up what is allocated at each point where a step can peak, and takes the largest."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass

from torchtitan.models.attention import cpu_attends_in_blocks
from torchtitan.parallel.stages import V_SHAPED, ScheduleFile
from torchtitan.tools.estimate.job import Job, Layer
from torchtitan.tools.estimate.weights import total

_FLOAT32 = 4  # bytes; FSDP reduces gradients in float32, and the head accumulates its gradient in float32


@dataclass(frozen=True)
class Memory:
    """A rank's tensors at one point of a step, in bytes."""

    weights: float
    gradients: float
    optimizer: float
    ema: float
    activations: float
    buffers: float  # all-gathered and cast weights, the loss's chunks, and communication buffers

    @property
    def total(self) -> float:
        return sum(astuple(self))


def peak_memory(job: Job) -> Memory:
    """The peak of the rank that needs the most."""
    peaks = (peak for rank in range(job.layout.pipeline) for peak in _RankMemory(job, rank).possible_peaks())
    return max(peaks, key=lambda memory: memory.total)


class _RankMemory:
    """The memory of one rank at a given place in the pipeline."""

    def __init__(self, job: Job, pipeline_rank: int) -> None:
        config, layout = job.config, job.layout
        self.job = job
        self.rank = pipeline_rank
        self.stages = job.plan.stages.of_rank(pipeline_rank)
        self.last_stage = len(job.plan.stages.modules) - 1
        self.has_head = self.last_stage in self.stages
        self.layers = {layer for stage in self.stages for layer in job.stages[stage].layers}  # one of each kind

        self.uses_fsdp = layout.needs_fsdp(config.training, job.device_type)
        self.reshards = self.uses_fsdp and layout.reshards_after_forward(config.parallelism.fsdp_reshard_after_forward)
        self.reduces_in_backward = self.uses_fsdp and layout.pipeline == 1  # a pipeline reduces after all microbatches
        self.is_compiled = config.compile.compiles("model")
        self.is_tied = job.shape.tie_embeddings
        self.frees_gradients = job.plan.clipping.frees_gradients

        # Parameter counts. They are those of one tensor-parallel rank, before FSDP shards them.
        weights = total(job.stages[stage].weights for stage in self.stages)
        self.own = weights / layout.tensor
        self.unsharded = weights.unsharded(layout)
        self.embedding = job.model.weights.by_module["tok_embeddings"] / layout.tensor
        self.head = job.model.weights.by_module["output"] / layout.tensor
        blocks = [layer.weights.unsharded(layout) for layer in self.layers]
        self.largest_block = max((block.parameters for block in blocks), default=0.0)
        self.largest_trained_block = max((block.trained for block in blocks), default=0.0)

        # The fraction of those parameters that is stored on the device, and the resulting bytes per parameter.
        self.shard_fraction = 0 if job.offloads_from_gpu else 1 / layout.weight_shards
        self.shard_bytes = self.shard_fraction * job.master_bytes
        self.gradient_bytes = job.compute_bytes if self.uses_fsdp else job.master_bytes  # as backward produces them

        # Sizes in bytes.
        self.head_gradient = self.head.trained * self.gradient_bytes
        self.accumulated_gradients = self._accumulated_gradients()
        self.gathered_weights = self._gathered_weights()
        self.activations = self._saved_activations()
        # What stays allocated for each parameter once backward has produced its gradient.
        self.new_gradient_bytes = 0 if self.accumulated_gradients or self.frees_gradients else self.shard_bytes

    def possible_peaks(self) -> Iterator[Memory]:
        if self.has_head:
            yield from self._during_loss()
        yield from self._during_backward()
        yield from self._during_update()

    def _memory(self, gradients: float, activations: float, buffers: float) -> Memory:
        """Adds what is allocated throughout the step."""
        job, own = self.job, self.own
        state = (own.state_bytes - own.replicated_state_bytes) * self.shard_fraction
        if not job.offloads_from_gpu:
            state += own.replicated_state_bytes * job.layout.tensor
        return Memory(
            weights=own.parameters * self.shard_bytes,
            gradients=self.accumulated_gradients + gradients,
            optimizer=state,
            ema=own.ema_bytes * self.shard_fraction,
            activations=activations,
            buffers=self.gathered_weights + self._pipeline_buffers() + buffers,
        )

    def _during_loss(self) -> Iterator[Memory]:
        compute_bytes = self.job.compute_bytes
        all_gather_buffer = gathered_head = freed_block = 0.0
        if self.reduces_in_backward:
            head_bytes = compute_bytes * self.head.parameters
            if self.job.layout.weight_shards > 1:
                all_gather_buffer = head_bytes
            if self.gathered_weights < compute_bytes * self.unsharded.parameters and not self.is_tied:
                gathered_head = head_bytes  # gathered_weights does not include it
            if self.reshards:
                freed_block = compute_bytes * self.largest_block

        # Both blocks in gathered_weights are freed by now, until backward prefetches the first of them.
        buffers = self._loss_buffers() + all_gather_buffer + gathered_head - 2 * freed_block
        yield self._memory(0, self.activations, buffers)
        if self.reduces_in_backward:  # the reduce-scatter of the head's gradient
            buffers = _FLOAT32 * self.head.trained + gathered_head - freed_block
            yield self._memory(self.head_gradient, self.activations, buffers)

    def _during_backward(self) -> Iterator[Memory]:
        job, layout = self.job, self.job.layout
        recomputes = job.config.activation_checkpoint.mode != "none"
        block_activations = max(map(self._block_activations, self.layers), default=0)
        temporaries = max(map(self._backward_temporaries, self.layers), default=0)
        block_gradient = self.largest_trained_block * (job.compute_bytes if self.uses_fsdp else job.master_bytes / 2)
        reducing = self._reduce_scatter_buffers()

        # In the last block, all activations are still allocated, and only the head has a gradient.
        if self.is_tied and layout.pipeline == 1:
            head_gradient = self.head_gradient  # it waits, unsharded, for the embedding's
        else:
            head_gradient = self.new_gradient_bytes * self.head.trained if self.has_head else 0
        activations = self.activations + temporaries + (block_activations if recomputes else 0)
        yield self._memory(head_gradient, activations, block_gradient + reducing)
        if layout.pipeline > 1:
            return

        # In the first block, the other blocks' activations are freed, and their gradients exist.
        trained_in_blocks = self.own.trained - self.head.trained - (0 if self.is_tied else self.embedding.trained)
        gradients = head_gradient + self.new_gradient_bytes * trained_in_blocks
        buffers = reducing + (block_gradient if self.uses_fsdp else 0)
        yield self._memory(gradients, block_activations + temporaries, buffers)

        # After each of those two blocks, FSDP frees its gathered weights and copies its gradients for the reduction.
        if self.reduces_in_backward:
            freed_block = job.compute_bytes * self.largest_block if self.reshards else 0
            buffers = block_gradient + self.largest_trained_block * _FLOAT32 - freed_block
            yield self._memory(head_gradient, self.activations - (0 if recomputes else block_activations), buffers)
            yield self._memory(gradients, 0, buffers)

        # The embedding's gradient comes last. If it is tied, adding it to the head's allocates a third tensor.
        embedding_gradient = self.embedding.trained * self.gradient_bytes * (2 if self.is_tied else 1)
        buffers = (_FLOAT32 + self.shard_bytes) * self.embedding.trained + reducing if self.uses_fsdp else 0
        freed_weights = 0 if self.is_tied else self.gathered_weights
        yield self._memory(gradients + embedding_gradient, job.hidden_bytes, buffers - freed_weights)

    def _during_update(self) -> Iterator[Memory]:
        """The optimizer's update of the weight that needs the most temporary memory."""
        job = self.job
        updates = [update for stage in self.stages for update in job.stages[stage].updates]
        if not updates or job.offloads_from_gpu:
            return
        shards = job.layout.weight_shards * job.layout.tensor
        largest = max(update.per_rank(shards, job.plan.clipping.updates_in_backward) for update in updates)
        if self.frees_gradients:  # at the start of backward
            yield self._memory(self.head.trained * self.shard_bytes, self.activations, largest)
        else:
            yield self._memory(self.new_gradient_bytes * self.own.trained, 0, largest - self.gathered_weights)

    def _accumulated_gradients(self) -> float:
        """The gradients that earlier microbatches have left when a backward pass starts."""
        layout = self.job.layout
        sharded = self.own.trained * self.shard_bytes
        from_earlier_passes = sharded if layout.accumulation_steps > 1 else 0
        if layout.pipeline == 1:
            return from_earlier_passes
        if self.uses_fsdp:  # the gradients stay unsharded until the pipeline's last microbatch
            return from_earlier_passes + self.unsharded.trained * _FLOAT32
        return sharded

    def _gathered_weights(self) -> float:
        """The weights that FSDP has all-gathered: all of them, or with resharding this block's and the next one's."""
        if not self.uses_fsdp:
            return 0.0
        if not self.reshards:
            return self.job.compute_bytes * self.unsharded.parameters
        return self.job.compute_bytes * (2 * self.largest_block + (self.head.parameters if self.is_tied else 0))

    def _reduce_scatter_buffers(self) -> float:
        """FSDP holds a unit's float32 gradients until it reduces those of the next unit.

        A block with experts is two units. The experts' is first. On GPUs both are held, so that compute need not wait.
        """
        job = self.job
        if not self.reduces_in_backward:
            return 0
        if job.layout.has_experts and job.device_type == "cuda":
            return self.largest_trained_block * _FLOAT32
        outside_experts = (layer.weights.trained - layer.weights.trained_in_experts for layer in self.layers)
        return max(outside_experts, default=0) / job.layout.tensor * _FLOAT32

    def _pipeline_buffers(self) -> float:
        """For each microbatch, a stage has one buffer to receive its input, and one for its output's gradient."""
        senders = sum(stage > 0 for stage in self.stages) + sum(stage < self.last_stage for stage in self.stages)
        return senders * self.job.layout.microbatches * self.job.stage_output_bytes

    def _loss_buffers(self) -> float:
        """One chunk of logits, the head's gradient and cast weight, and the gathered hidden state with its gradient."""
        job, compute_bytes, tensor = self.job, self.job.compute_bytes, self.job.layout.tensor
        if job.config.compile.compiles("loss"):
            bytes_per_logit = 2 * compute_bytes
        else:
            bytes_per_logit = (4 if compute_bytes == _FLOAT32 else 8) + (4 if tensor > 1 else 0)
            if job.model.transforms_logits:  # its result, what it saves, and its derivative with a temporary
                bytes_per_logit += 4 * _FLOAT32
        chunk_tokens = min(job.config.training.chunk_tokens(job.device_type), job.microbatch_tokens)
        logits = chunk_tokens * job.shape.vocab_size / tensor * bytes_per_logit
        head = _FLOAT32 * self.head.trained
        if compute_bytes != _FLOAT32:
            head += compute_bytes * self.head.parameters
        if job.config.parallelism.disable_loss_parallel:  # every rank gathers the whole head
            head *= tensor
        return logits + head + 2 * job.hidden_bytes * tensor

    def _backward_temporaries(self, layer: Layer) -> float:
        """What a block's backward needs beyond its saved activations and the gradients of its weights."""
        job, cost, tensor = self.job, layer.cost, self.job.layout.tensor
        per_token = cost.backward_temporaries
        if self.is_compiled:
            per_token -= cost.recomputed_matmul_inputs
        per_token += round(cost.experts.all_to_all_bytes(job.layout))  # rows exist both as sent and as received
        gathered_gradients = 2 * job.hidden_bytes * (tensor - 1)
        return per_token * job.microbatch_tokens / tensor + gathered_gradients

    def _block_activations(self, layer: Layer) -> float:
        """What a block saves for backward for one microbatch, without activation checkpointing."""
        job, layout, cost = self.job, self.job.layout, layer.cost
        if not cost.backward_flops:
            return 0
        # The bytes per token that the trace does not see, as it runs one uncompiled rank with a GPU's kernels.
        extra = cost.recomputed_matmul_inputs if self.is_compiled else 0
        if job.config.parallelism.context_parallel_rotate_method == "allgather":
            extra += cost.keys_and_values * (layout.context - 1)
        if layout.tensor > 1 and not self.is_compiled and job.device_type == "cpu":
            extra += cost.norm_inputs  # DTensors use the unfused RMSNorm
        if job.device_type == "cpu" and cpu_attends_in_blocks(layout.seq_len) and layout.context == 1:
            extra += cost.queries  # the outputs of the query blocks are saved as well as their concatenation
        saved = (cost.saved.per_rank(layout.tensor) + extra / layout.tensor) * job.microbatch_tokens
        if job.compute_bytes != job.master_bytes and not self.uses_fsdp:  # each layer saves its cast weight
            saved += layer.weights.parameters / layout.tensor * job.compute_bytes
        return saved

    def _saved_by_block(self, layer: Layer) -> float:
        """What a block saves for backward for one microbatch, with the job's activation checkpointing."""
        job, checkpointing = self.job, self.job.config.activation_checkpoint
        everything = self._block_activations(layer)
        if not everything:
            return 0
        if checkpointing.mode == "memory_budget":
            return job.hidden_bytes + checkpointing.memory_budget * (everything - job.hidden_bytes)
        if checkpointing.by_operation:
            return layer.cost.saved_per_op.per_rank(job.layout.tensor) * job.microbatch_tokens
        return job.hidden_bytes if layer.is_checkpointed else everything

    def _saved_activations(self) -> float:
        """What all microbatches in flight have saved for backward."""
        job = self.job
        in_flight = self._microbatches_in_flight()
        saved = 0.0
        for stage, microbatches in in_flight.items():
            by_blocks = sum(count * self._saved_by_block(layer) for layer, count in job.stages[stage].layers.items())
            saved += microbatches * (by_blocks + job.stage_output_bytes)
        # The head computes its gradient in forward, so each earlier microbatch on the last stage holds one.
        saved += max(0, in_flight.get(self.last_stage, 0) - 1) * self.head_gradient
        if job.plan.stages.schedule in ("GPipe", "LoopedBFS") and job.layout.accumulation_steps == 1:
            # No gradient exists before the first backward, which frees one microbatch while it allocates them.
            saved -= min(self.accumulated_gradients, saved / job.layout.microbatches)
        return saved

    def _microbatches_in_flight(self) -> dict[int, float]:
        """For each of this rank's stages, the microbatches between forward and backward, when their total peaks."""
        layout, schedule, stages = self.job.layout, self.job.plan.stages.schedule, self.stages
        microbatches = layout.microbatches
        later_ranks = layout.pipeline - 1 - self.rank
        if isinstance(schedule, ScheduleFile):
            live = dict.fromkeys(stages, 0.0)
            peak = dict(live)
            for action in schedule.rows[self.rank]:
                live[action.stage] += {"F": 1, "I": 0}.get(action.kind, -1)  # B and W free the activations
                peak = max(peak, dict(live), key=lambda counts: sum(counts.values()))
            return peak
        if schedule in ("GPipe", "LoopedBFS"):
            return dict.fromkeys(stages, microbatches)
        if schedule in V_SHAPED:
            on_second = self.rank + 1
            on_rank_zero = 2 * layout.pipeline - on_second
            return {stages[0]: min(microbatches, on_rank_zero), stages[1]: min(microbatches, on_second)}
        if schedule == "1F1B":
            return {stages[0]: min(microbatches, later_ranks + 1)}
        # The interleaved schedules run the microbatches in rounds.
        per_round = microbatches // max(1, microbatches // layout.pipeline)
        on_last = 2 * later_ranks + 1 if schedule == "Interleaved1F1B" else layout.pipeline
        return {**dict.fromkeys(stages[:-1], min(microbatches, per_round)), stages[-1]: min(microbatches, on_last)}
