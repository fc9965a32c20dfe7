"""Runs a step through pipeline stages, on PyTorch's schedules."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan._compat import compiler, pipelining
from torchtitan._compat.process_groups import wait_for_transfers
from torchtitan.batch import Batch
from torchtitan.distributed.shards import local_shard
from torchtitan.distributed.world import World
from torchtitan.errors import UserError
from torchtitan.models.decoder import EMBEDDING_WEIGHT, Decoder
from torchtitan.models.objective import Objective
from torchtitan.parallel.context import SequenceSplit
from torchtitan.parallel.executor import Executor, OnFinal, settle_gradient
from torchtitan.parallel.schedule_file import ScheduleFile
from torchtitan.parallel.stages import Stages


def split_into_parts(model: Decoder, stages: Stages, pipeline_rank: int) -> list[Decoder]:
    """This rank's stages, cut from copies of the model on the meta device."""
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("Every weight of the model is frozen, so there is nothing to train.")
    parts = []
    for index in stages.of_rank(pipeline_rank):
        parts.append(copy.deepcopy(model))
        parts[-1].keep_only(stages.modules[index])
    return parts


class PipelineExecutor(Executor):
    def __init__(
        self, parts: Sequence[Decoder], world: World, split: SequenceSplit, objective: Objective, stages: Stages
    ) -> None:
        super().__init__(parts, world, split, objective)
        self.stages, self.group = stages, world.mesh.get_group("pipeline")
        self.part_of_stage = dict(zip(stages.of_rank(world.pipeline_rank), parts, strict=True))
        self.on_final: OnFinal | None = None
        self.scale = torch.ones(())

        # The first and the last stage each hold a copy of a tied weight, and sum its gradient.
        tied = parts[0].shape.tie_embeddings
        named = [(name, weight) for part in parts for name, weight in part.named_weights() if weight.requires_grad]
        self.tied_copies = [weight for name, weight in named if tied and name == EMBEDDING_WEIGHT]
        ends = stages.ranks[0], stages.ranks[-1]
        self.ends_group = world.pair_group(*ends) if tied and ends[0] != ends[1] else None

        pipelining.time_out_on_gloo()
        if stages.splits_backward:
            pipelining.repair_weight_backward()
            compiler.allow_backward_twice()  # a GPU's masked attention is compiled in any case
        self.schedule = self._make_schedule()

    def _make_schedule(self) -> Any:
        layout, device, count = self.world.layout, self.world.device, len(self.stages.modules)
        # With the shapes given, PyTorch needs no trial pass to find them.
        hidden = self._empty_hidden(layout.microbatch_size, layout.seq_len, "meta").requires_grad_()
        local_length = layout.seq_len // layout.context
        tokens = torch.empty(layout.microbatch_size, local_length, dtype=torch.long, device="meta")
        loss = torch.empty((), device="meta", requires_grad=True)
        stages = []
        for (index, part), parameters in zip(self.part_of_stage.items(), self.parameters, strict=True):
            stage = pipelining.ReportingStage(
                part,
                index,
                count,
                device,
                input_args=(tokens if index == 0 else hidden,),
                output_args=(loss if index == count - 1 else hidden,),
                group=self.group,
                # With a builder of its own, the inputs' half of backward does the weights' half too.
                dw_builder=(lambda: lambda: None) if self.stages.why_backward_stays_whole else None,
            )
            stage.on_backward_done = partial(self._report_stage, parameters)
            stages.append(stage)
        # The last stage is handed the labels and returns the loss, which leaves only its scale.
        options = {"loss_fn": lambda summed, _: summed * self.scale, "scale_grads": False}
        if isinstance(self.stages.schedule, ScheduleFile):
            rows = [[str(action) for action in row] for row in self.stages.schedule.rows]
            return pipelining.custom_schedule(rows, stages, layout.microbatches, **options)
        return pipelining.named_schedule(self.stages.schedule, stages, layout.microbatches, **options)

    def _empty_hidden(self, rows: int, seq_len: int, device: torch.device | str) -> Tensor:
        layout, part = self.world.layout, self.parts[0]
        length = seq_len // (layout.context * layout.tensor)
        return torch.empty(rows, length, part.shape.dim, dtype=part.compute_dtype, device=device)

    def _accumulate(self, batch: Batch, scale: Tensor, on_final: OnFinal | None) -> Tensor:
        self.scale, self.on_final = scale, on_final
        tokens, extras = self._model_inputs(batch)
        first_inputs = [tokens] if 0 in self.part_of_stage else []
        losses: list[Tensor] = []
        self.schedule.step(*first_inputs, **extras, target=tokens, losses=losses, return_outputs=False)
        self.on_final = None
        if on_final and self.tied_copies:
            self._sum_tied_gradients()
            for weight in self.tied_copies:
                on_final(weight)
        return torch.stack(losses).detach().sum() if losses else torch.zeros_like(scale)

    def _report_stage(self, parameters: list[torch.nn.Parameter]) -> None:
        if self.on_final:
            for parameter in parameters:
                settle_gradient(parameter)
                if parameter.grad is not None and not any(parameter is tied for tied in self.tied_copies):
                    self.on_final(parameter)

    @torch.no_grad()
    def _sum_tied_gradients(self) -> None:
        shards = [local_shard(weight.grad) for weight in self.tied_copies if weight.grad is not None]
        if self.ends_group is None:
            shards[1].copy_(shards[0].add_(shards[1]))
        else:
            dist.all_reduce(shards[0], group=self.ends_group)

    def _evaluate(self, batch: Batch) -> Tensor:
        """A plain relay, as a schedule is tied to the training batch's shape."""
        ranks, last = self.stages.ranks, len(self.stages.ranks) - 1
        loss = torch.zeros((), device=self.world.device)
        for microbatch in batch.split(self.world.layout.microbatch_size):
            x, extras = self._model_inputs(microbatch)
            for index, part in self.part_of_stage.items():
                if index > 0 and index - 1 not in self.part_of_stage:
                    x = self._empty_hidden(len(microbatch.inputs), batch.inputs.shape[1], self.world.device)
                    wait_for_transfers([dist.irecv(x, group=self.group, group_src=ranks[index - 1])])
                x = part(x, **extras)
                if index == last:
                    loss += x
                elif index + 1 not in self.part_of_stage:
                    x = x.contiguous()
                    wait_for_transfers([dist.isend(x, group=self.group, group_dst=ranks[index + 1])])
        return loss
