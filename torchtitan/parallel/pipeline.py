"""Pipeline parallelism: runs a step through this rank's stages, on PyTorch's schedules."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan._compat import compiler, pipelining
from torchtitan._compat.process_groups import wait_for_p2p
from torchtitan.batch import Batch
from torchtitan.distributed.shards import local_shard
from torchtitan.distributed.world import World
from torchtitan.errors import UserError
from torchtitan.models.decoder import EMBEDDING_WEIGHT, Decoder
from torchtitan.models.objective import Objective
from torchtitan.parallel.context import SequenceSharding
from torchtitan.parallel.executor import Executor, OnFinal, reduce_partial_gradient
from torchtitan.parallel.stages import ScheduleFile, Stages


def split_into_parts(model: Decoder, stages: Stages, pipeline_rank: int) -> list[Decoder]:
    """One model part for each of this rank's stages: a copy of the meta model, without the other stages' modules."""
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("Every weight of the model is frozen, so there is nothing to train.")
    parts = []
    for index in stages.of_rank(pipeline_rank):
        part = copy.deepcopy(model)
        part.keep_only(stages.modules[index])
        parts.append(part)
    return parts


class PipelineExecutor(Executor):
    """Reports a stage's gradients after its last backward, and a tied weight's after the whole schedule."""

    def __init__(
        self, parts: Sequence[Decoder], world: World, sequence: SequenceSharding, objective: Objective, stages: Stages
    ) -> None:
        super().__init__(parts, world, sequence, objective)
        self.stages = stages
        self.group = world.mesh.get_group("pipeline")
        self.part_of_stage = dict(zip(stages.of_rank(world.pipeline_rank), parts, strict=True))
        # The schedule is built once, so its callbacks read the current local batch's values from here.
        self._on_final: OnFinal | None = None
        self._loss_scale = torch.ones(())

        # The first and the last stage each hold a copy of a tied weight, and sum its gradient.
        is_tied = parts[0].shape.tie_embeddings
        self.tied_copies = [
            weight
            for part in parts
            for name, weight in part.named_weights()
            if is_tied and name == EMBEDDING_WEIGHT and weight.requires_grad
        ]
        first_rank, last_rank = stages.ranks[0], stages.ranks[-1]
        self.embedding_group = world.pair_group(first_rank, last_rank) if is_tied and first_rank != last_rank else None

        pipelining.apply_timeout_to_gloo_p2p()
        if stages.splits_backward:
            pipelining.repair_weight_backward()
            compiler.allow_backward_twice()  # on a GPU, masked attention is compiled even without compile.enable
        self.schedule = self._make_schedule()

    def _make_schedule(self) -> Any:
        layout = self.world.layout
        n_stages = len(self.stages.modules)
        # Given example inputs and outputs, PyTorch needs no shape-inference pass.
        tokens = torch.empty(layout.microbatch_size, layout.seq_len // layout.context, dtype=torch.long, device="meta")
        hidden = self._empty_hidden(layout.microbatch_size, layout.seq_len, "meta").requires_grad_()
        loss = torch.empty((), device="meta", requires_grad=True)
        # Given a dw_builder, PyTorch computes the weights' gradients with the inputs', and only calls what that builds.
        dw_builder = (lambda: _do_nothing) if self.stages.why_backward_is_not_split else None

        stages = []
        for (index, part), parameters in zip(self.part_of_stage.items(), self.parameters, strict=True):
            stage = pipelining.ReportingStage(
                part,
                index,
                n_stages,
                self.world.device,
                input_args=(tokens if index == 0 else hidden,),
                output_args=(loss if index == n_stages - 1 else hidden,),
                group=self.group,
                dw_builder=dw_builder,
            )
            stage.on_backward_done = partial(self._report_gradients, parameters)
            stages.append(stage)

        # The last stage gets the labels as a keyword argument and returns the summed loss, so loss_fn only scales it.
        options = {"loss_fn": lambda summed_loss, _: summed_loss * self._loss_scale, "scale_grads": False}
        if isinstance(self.stages.schedule, ScheduleFile):
            rows = [[str(action) for action in row] for row in self.stages.schedule.rows]
            return pipelining.custom_schedule(rows, stages, layout.microbatches, **options)
        return pipelining.named_schedule(self.stages.schedule, stages, layout.microbatches, **options)

    def _empty_hidden(self, batch_size: int, seq_len: int, device: torch.device | str) -> Tensor:
        """What one stage sends to the next: [batch, seq_len / (cp × tp), dim + the carried tensors' widths]."""
        layout, part = self.world.layout, self.parts[0]
        local_length = seq_len // (layout.context * layout.tensor)
        return torch.empty(batch_size, local_length, part.stage_output_dim, dtype=part.compute_dtype, device=device)

    def _model_inputs(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Every rank has the batch, so the token ids need not travel from stage to stage."""
        tokens, kwargs = super()._model_inputs(batch)
        if any(part.reads_tokens for part in self.parts):
            kwargs["tokens"] = tokens
        return tokens, kwargs

    def _accumulate(self, batch: Batch, loss_scale: Tensor, on_final: OnFinal | None) -> Tensor:
        self._loss_scale = loss_scale
        self._on_final = on_final
        tokens, kwargs = self._model_inputs(batch)
        args = [tokens] if 0 in self.part_of_stage else []
        losses: list[Tensor] = []
        try:
            self.schedule.step(*args, **kwargs, target=tokens, losses=losses, return_outputs=False)  # target is unused
        except RuntimeError as error:
            if isinstance(error.__cause__, UserError):  # a stage wraps what the model raises
                raise error.__cause__ from None
            raise
        self._on_final = None
        if on_final and self.tied_copies:
            self._sum_tied_gradients()
            for weight in self.tied_copies:
                on_final(weight)
        return torch.stack(losses).detach().sum() if losses else torch.zeros_like(loss_scale)

    def _report_gradients(self, parameters: list[nn.Parameter]) -> None:
        if self._on_final is None:
            return
        for parameter in parameters:
            reduce_partial_gradient(parameter)
            is_tied = any(parameter is tied for tied in self.tied_copies)
            if parameter.grad is not None and not is_tied:
                self._on_final(parameter)

    @torch.no_grad()
    def _sum_tied_gradients(self) -> None:
        shards = [local_shard(weight.grad) for weight in self.tied_copies if weight.grad is not None]
        if self.embedding_group is None:  # both stages are on this rank, as in a V-shaped schedule
            first, last = shards
            last.copy_(first.add_(last))
        else:
            dist.all_reduce(shards[0], group=self.embedding_group)

    def _evaluate(self, batch: Batch, microbatch_size: int) -> Tensor:
        """Relays each microbatch by send and receive, since a schedule is tied to the training batch's shape."""
        ranks = self.stages.ranks
        last_stage = len(ranks) - 1
        seq_len = batch.inputs.shape[1]
        loss = torch.zeros((), device=self.world.device)
        for microbatch in batch.split(microbatch_size):
            x, kwargs = self._model_inputs(microbatch)
            for index, part in self.part_of_stage.items():
                if index > 0 and index - 1 not in self.part_of_stage:
                    x = self._empty_hidden(len(microbatch.inputs), seq_len, self.world.device)
                    wait_for_p2p([dist.irecv(x, group=self.group, group_src=ranks[index - 1])])
                x = part(x, **kwargs)
                if index == last_stage:
                    loss += x
                elif index + 1 not in self.part_of_stage:
                    x = x.contiguous()
                    wait_for_p2p([dist.isend(x, group=self.group, group_dst=ranks[index + 1])])
        return loss


def _do_nothing() -> None:
    pass
