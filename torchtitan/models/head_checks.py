"""Refuses a plug-in's output head or logit transform that would train on another loss than the configured one."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from torchtitan.errors import UserError
from torchtitan.models.head import LogitTransform, OutputHead
from torchtitan.models.objective import Objective, cross_entropy


def check_head(head: nn.Module, dim: int, dtype: torch.dtype, objective: Objective, *, has_tasks: bool = False) -> None:
    """Refuses a head on the meta device that would ignore its logit transform, the objective or the tasks."""
    transform = getattr(head, "transform", None)
    if transform is not None:
        _check_transform_is_elementwise(transform)
    needs = {
        "training.loss": objective.loss is not cross_entropy,
        "training.z_loss": objective.z_loss != 0,
        "transform_logits": transform is not None,
        "validation.tasks": has_tasks,
    }
    needed = [name for name, is_used in needs.items() if is_used]
    is_built_in = type(head) is OutputHead and not vars(head).keys() & {"forward", "chunked_loss"}
    if needed and not is_built_in and not _minimizes_its_objective(head, dim, dtype):
        raise UserError(
            f"The output head {type(head).__name__} computes a loss of its own, so it would ignore "
            f"{' and '.join(needed)}. Subclass OutputHead and return the loss of super().forward, or keep the "
            "built-in head and override the model's transform_hidden or transform_logits."
        )


def _minimizes_its_objective(head: nn.Module, dim: int, dtype: torch.dtype) -> bool:
    if not isinstance(head, OutputHead):
        return False
    calls = []

    def recording_loss(log_sum_exp: Tensor, label_logit: Tensor, labels: Tensor) -> Tensor:
        calls.append(True)
        return cross_entropy(log_sum_exp, label_logit, labels)

    original, head.objective = head.objective, Objective(recording_loss)
    with suppress(RuntimeError), torch.enable_grad():  # what the head does with the loss may need real values
        hidden = torch.empty(1, 2, dim, dtype=dtype, device="meta")
        head.forward(hidden, torch.empty(1, 2, dtype=torch.long, device="meta"))
    head.objective = original
    return bool(calls)


def _check_transform_is_elementwise(transform: LogitTransform) -> None:
    """A chunk holds only some tokens, and under TP only some of the vocabulary. Only the logits get a gradient."""
    logits = torch.tensor([[3.0, -1.0, 40.0], [0.5, 7.0, -20.0]])
    cause = ""
    try:
        together = transform(logits.clone())
        one_by_one = torch.cat([transform(logit.view(1, 1).clone()) for logit in logits.flatten()]).view_as(logits)
        if together.shape == logits.shape and not together.requires_grad and torch.allclose(together, one_by_one):
            torch.func.vjp(transform, logits.clone())  # fails if it works in place
            return
    except (RuntimeError, IndexError) as error:
        cause = f" On a small test input: {error}"
    raise UserError(
        "transform_logits must compute each logit from that logit alone, out of place, and without parameters or "
        f"buffers. For a learned scale, use transform_hidden.{cause}"
    )
