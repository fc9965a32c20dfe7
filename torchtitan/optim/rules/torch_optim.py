"""Any elementwise torch.optim class as an update rule."""

import inspect
from typing import Any

import torch
from torch import Tensor

from torchtitan.errors import UserError
from torchtitan.optim.rules.base import Group, State, UpdateRule


class TorchOptimizer(UpdateRule):
    """Builds the class around one shard for each update. It reads the step count on the host."""

    def __init__(self, kind: type[torch.optim.Optimizer], **fixed: Any) -> None:
        """`fixed` are arguments of the class that the configuration does not set."""
        self.kind, self.fixed = kind, fixed
        taken = inspect.signature(kind).parameters
        self.options = tuple(name for name in ("betas", "eps", "weight_decay") if name in taken and name not in fixed)
        self._number_types: dict[str, type] = {}  # of the entries that the class keeps as Python numbers

    def _build(self, weight: Tensor, group: Group) -> torch.optim.Optimizer:
        return self.kind([weight], **{name: group[name] for name in ("lr", *self.options)}, **self.fixed)

    def train_alone(self, start: Tensor, gradients: list[Tensor], group: Group) -> Tensor:
        """What one lasting instance of the class makes of a weight."""
        optimizer = self._build(weight := start.clone(), group)
        for gradient in gradients:
            weight.grad = gradient.clone()
            optimizer.step()
        return weight

    def _step(self, weight: Tensor, gradient: Tensor, state: dict[str, Any] | None, group: Group) -> dict[str, Any]:
        weight = weight.detach()
        weight.grad = gradient
        optimizer = self._build(weight, group)
        if state is not None:
            optimizer.state[weight] = state
        optimizer.step()
        return {key: value for key, value in optimizer.state[weight].items() if value is not None}

    def make_state(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        """Such classes make their state in the first step, so a trial shows what to make room for."""
        trial, state = torch.ones(2, 3, device="cpu"), {}
        try:
            trial_state = self._step(trial, torch.ones_like(trial), None, group)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{group['name']} failed in a trial step with {', '.join(('lr', *self.options))} from [optimizer]: "
                f"{error}. Give register_optimizer its own value for that argument, or write it as an UpdateRule."
            ) from error
        for key, value in trial_state.items():
            if isinstance(value, int | float):
                self._number_types[key] = type(value)
            elif not isinstance(value, Tensor) or value.shape not in ((), trial.shape):
                raise UserError(
                    f"{group['name']} is not elementwise: its {key} is neither a scalar nor of the weight's shape. "
                    "Write it as an UpdateRule with needs_whole_matrix."
                )
            state[key] = torch.zeros_like(weight) if getattr(value, "ndim", 0) else torch.zeros((), device="cpu")
        return state

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        earlier = {**state, "step": state["step"] - 1}
        numbers = {key: kind(earlier[key]) for key, kind in self._number_types.items()}
        for key, value in self._step(weight, gradient, earlier | numbers if earlier["step"] else None, group).items():
            if key != "step":
                state[key].copy_(torch.as_tensor(value))
