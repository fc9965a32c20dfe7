"""The internals of torch.distributed.pipelining, and fixes for bugs in some of its releases."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.pipelining import PipelineStage, schedules, stage
from torch.distributed.pipelining._backward import stage_backward_input

from torchtitan._compat.process_groups import wait_for_p2p
from torchtitan._compat.settings import override, require

# Since torch 2.12, stages tell each other at warm-up whether they know their shapes. By 2.16 the schedule does that
# instead, and leaves fake peers out.
_WARMUP_ASKS_FAKE_PEERS = torch.__version__ >= "2.12" and not hasattr(
    schedules._PipelineSchedule, "_initialize_pipeline_distributed_state"
)


class ReportingStage(PipelineStage):
    """Calls `on_backward_done` when the stage's gradients are final: after its last backward and FSDP's reduction.

    Gradient hooks cannot detect that. They fire for every microbatch, and zero-bubble schedules bypass them.
    """

    on_backward_done: Callable[[], None]  # may be called twice for one backward

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require(PipelineStage, "perform_reduce_grad")
        if _WARMUP_ASKS_FAKE_PEERS and torch.distributed.get_backend(self.group) == "fake":
            require(PipelineStage, "_warmup_backward_result")

    def perform_reduce_grad(self, *args: Any, **kwargs: Any) -> None:
        super().perform_reduce_grad(*args, **kwargs)
        self.on_backward_done()

    def wait_for_gradient_reduction(self, *args: Any, **kwargs: Any) -> None:
        """By torch 2.16, schedules with several stages on a rank finish FSDP's reduction here instead."""
        super().wait_for_gradient_reduction(*args, **kwargs)  # type: ignore[misc]
        self.on_backward_done()

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """In a V schedule, two adjacent stages share a rank. torch 2.11 then sends to itself, which gloo cannot do."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]

    def _warmup_backward_result(self, received_result: Tensor | None = None) -> Tensor:
        """Whether all stages know their shapes. Ours always do, but a dry run's fake peers cannot report that."""
        if torch.distributed.get_backend(self.group) == "fake":
            return torch.tensor(1)
        return super()._warmup_backward_result(received_result)


def named_schedule(name: str, stages: list[ReportingStage], microbatches: int, **options: Any) -> Any:
    schedule: Any = schedules.get_schedule_class(name)
    is_single_stage = issubclass(schedule, schedules.PipelineScheduleSingle)
    return schedule(stages[0] if is_single_stage else stages, microbatches, **options)


def custom_schedule(
    rows: Sequence[Sequence[str]], stages: list[ReportingStage], microbatches: int, **options: Any
) -> Any:
    """Builds a schedule from one row of actions for each rank. torch can load those only from a CSV file."""
    schedule = schedules._PipelineScheduleRuntime(stages, microbatches, **options)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "schedule.csv")
        path.write_text("\n".join(",".join(row) for row in rows))
        schedule._load_csv(str(path))
    return schedule


def input_backward(outputs: list[Tensor], *rest: Any) -> tuple[Any, list[dict[str, Any]]]:
    """The first half of a split backward, which computes the gradients of the stage's inputs."""
    # torch detaches the outputs, which would free a custom autograd function's node before the second half needs it.
    graph = [output.view_as(output).grad_fn for output in outputs]
    gradients, param_groups = stage_backward_input(outputs, *rest)
    return gradients, [{**group, "graph": graph} for group in param_groups]


def weight_backward(
    weights: Iterator[nn.Parameter], param_groups: list[dict[str, Any]], retain_graph: bool = False
) -> None:
    """The second half, which computes the weights' gradients from those that the first half saved at each node."""
    weight_of_node = {get_gradient_edge(weight).node: weight for weight in weights if weight.requires_grad}
    for group in param_groups:
        edges: Any = []
        grad_outputs: list[Tensor] = []
        saved = list(zip(group.pop("intermediates"), group.pop("grads"), strict=True))
        for node, gradients in saved:
            for output, gradient in enumerate(gradients):
                if gradient is not None:
                    edges.append(GradientEdge(node, output))
                    grad_outputs.append(gradient)
        targets = [weight_of_node[node] for node in group["params"]]
        with ExitStack() as hooks:
            # If a weight is used twice, the earlier node's saved gradient already includes what the later one sends it.
            for node, gradients in saved if len(saved) > 1 else ():
                hooks.callback(node.register_prehook(lambda _, gradients=gradients: gradients).remove)
            results = torch.autograd.grad(edges, targets, grad_outputs, retain_graph=retain_graph)
        for weight, result in zip(targets, results, strict=True):
            weight.grad = result if weight.grad is None else weight.grad.add_(result)


def with_shared_weights(backward: Callable[..., Any]) -> Callable[..., None]:
    """Makes the second half right for a weight that several operations use, such as a vector of mixing coefficients.

    torch may put such a weight in two groups, which would double its gradient. Its backward also runs the nodes between
    the uses, so it must come first and keep the graph for the weights in between.
    """

    def run(weights: Iterator[nn.Parameter], param_groups: list[dict[str, Any]], retain_graph: bool = False) -> None:
        all_weights = list(weights)
        shared = [group for group in param_groups if len(group["intermediates"]) > 1]
        others = [group for group in param_groups if len(group["intermediates"]) <= 1]
        if shared:
            merged = _merge_overlapping(shared)
            for group in shared:
                del group["intermediates"], group["grads"]  # torch's hooks make a reference cycle with them
            backward(iter(all_weights), merged, retain_graph=True)
        backward(iter(all_weights), others, retain_graph=retain_graph)

    return run


def _merge_overlapping(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """New groups, of which no two have a weight in common."""
    merged: list[dict[str, Any]] = []
    for group in groups:
        members = [group, *(other for other in merged if other["params"] & group["params"])]
        merged = [other for other in merged if not other["params"] & group["params"]]
        pairs = (zip(member["intermediates"], member["grads"], strict=True) for member in members)
        gradients = dict(chain.from_iterable(pairs))
        params = set().union(*(member["params"] for member in members))
        merged.append(group | {"params": params, "intermediates": list(gradients), "grads": list(gradients.values())})
    return merged


def apply_timeout_to_gloo_p2p() -> None:
    """Makes a schedule's sends and receives use the job's current timeout, as they already do on NCCL."""
    if torch.distributed.get_backend() == "gloo":
        override(schedules, "_wait_batch_p2p", wait_for_p2p)


def repair_weight_backward() -> None:
    """Before torch 2.13, a split backward wrongly sums the gradients of all of a node's outputs into the first."""
    if torch.__version__ < "2.13":
        override(stage, "stage_backward_input", input_backward)
        override(stage, "stage_backward_weight", weight_backward)
    override(stage, "stage_backward_weight", with_shared_weights(stage.stage_backward_weight))
