"""Pipeline stages and schedules."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.pipelining import PipelineStage, schedules, stage
from torch.distributed.pipelining._backward import stage_backward_input

from torchtitan._compat.process_groups import wait_for_transfers
from torchtitan._compat.settings import override, require

# The vote came with torch 2.12. By 2.16 it has moved into the schedule, which leaves fake peers out.
_FAKE_PEERS_VOTE = torch.__version__ >= "2.12" and not hasattr(
    schedules._PipelineSchedule, "_initialize_pipeline_distributed_state"
)


class ReportingStage(PipelineStage):
    """A stage that says when its gradients are whole: after its last backward and FSDP's reduction.

    Gradient hooks cannot tell. They fire for each microbatch, and a split backward bypasses them.
    """

    on_backward_done: Callable[[], None]  # may be called twice for one backward

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require(PipelineStage, "perform_reduce_grad")
        if _FAKE_PEERS_VOTE and torch.distributed.get_backend(self.group) == "fake":
            require(PipelineStage, "_warmup_backward_result")

    def perform_reduce_grad(self, *args: Any, **kwargs: Any) -> None:
        super().perform_reduce_grad(*args, **kwargs)
        self.on_backward_done()

    def wait_for_gradient_reduction(self, *args: Any, **kwargs: Any) -> None:
        """By torch 2.16, schedules with several stages on a rank end FSDP's reduction here instead."""
        super().wait_for_gradient_reduction(*args, **kwargs)  # type: ignore[misc]
        self.on_backward_done()

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """At the tip of a V a stage's neighbour is on its own rank. torch 2.11 greets it, which gloo cannot."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]

    def _warmup_backward_result(self, received_result: Tensor | None = None) -> Tensor:
        """Stages vote on whether all know their shapes. Ours do, but fake peers cannot say so."""
        if torch.distributed.get_backend(self.group) == "fake":
            return torch.tensor(1)
        return super()._warmup_backward_result(received_result)


def named_schedule(name: str, stages: list[ReportingStage], microbatches: int, **options: Any) -> Any:
    schedule: Any = schedules.get_schedule_class(name)
    single = issubclass(schedule, schedules.PipelineScheduleSingle)
    return schedule(stages[0] if single else stages, microbatches, **options)


def custom_schedule(
    rows: Sequence[Sequence[str]], stages: list[ReportingStage], microbatches: int, **options: Any
) -> Any:
    schedule = schedules._PipelineScheduleRuntime(stages, microbatches, **options)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "schedule.csv")
        path.write_text("\n".join(",".join(row) for row in rows))
        schedule._load_csv(str(path))
    return schedule


def input_backward(outputs: list[Tensor], *rest: Any) -> tuple[Any, list[dict[str, Any]]]:
    """The first half of a split backward. It detaches the outputs, and a custom function's node would die then."""
    graph = [output.view_as(output).grad_fn for output in outputs]
    gradients, param_groups = stage_backward_input(outputs, *rest)
    return gradients, [{**group, "graph": graph} for group in param_groups]


def weight_backward(
    weights: Iterator[nn.Parameter], param_groups: list[dict[str, Any]], retain_graph: bool = False
) -> None:
    """The second half of a split backward, from the gradients that the first half kept at each node."""
    owners = {get_gradient_edge(weight).node: weight for weight in weights if weight.requires_grad}
    for group in param_groups:
        edges: Any = []
        seeds: list[Tensor] = []
        for node, gradients in zip(group.pop("intermediates"), group.pop("grads"), strict=True):
            for output, gradient in enumerate(gradients):
                if gradient is not None:
                    edges.append(GradientEdge(node, output))
                    seeds.append(gradient)
        targets = [owners[node] for node in group["params"]]
        results = torch.autograd.grad(edges, targets, seeds, retain_graph=retain_graph)
        for weight, result in zip(targets, results, strict=True):
            weight.grad = result if weight.grad is None else weight.grad.add_(result)


def time_out_on_gloo() -> None:
    """Make the schedules' waits follow the job's timeout, as they do on NCCL."""
    if torch.distributed.get_backend() == "gloo":
        override(schedules, "_wait_batch_p2p", wait_for_transfers)


def repair_weight_backward() -> None:
    """Before 2.13, torch adds up the gradients of all of a node's outputs and feeds them to the first."""
    if torch.__version__ < "2.13":
        override(stage, "stage_backward_input", input_backward)
        override(stage, "stage_backward_weight", weight_backward)
