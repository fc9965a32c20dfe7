"""The optimizers that `optimizer.name` can name, and how a user's own gets in: registered, adapted and checked."""

import inspect
from typing import Any

import torch
from torch import Tensor

from torchtitan.config.schema import OPTIMIZERS
from torchtitan.errors import UserError
from torchtitan.optim.rules.adam import Adam, AdamW
from torchtitan.optim.rules.base import Group, State, UpdateRule
from torchtitan.optim.rules.muon import Muon
from torchtitan.optim.weight import Weight, undo_state, undo_weights, update
from torchtitan.utils.plugins import Registry

RULES: Registry[UpdateRule] = Registry("optimizer", {"AdamW": AdamW(), "Adam": Adam(), "Muon": Muon()})

_TRIAL_STEPS = 3


def register_optimizer(name: str, kind: type[UpdateRule] | type[torch.optim.Optimizer], **arguments: object) -> None:
    """`kind` is an UpdateRule subclass or an elementwise torch.optim class. `arguments` go to its constructor."""
    if not (isinstance(kind, type) and issubclass(kind, UpdateRule | torch.optim.Optimizer)):
        raise UserError(f"register_optimizer takes a subclass of UpdateRule or of torch.optim.Optimizer, not {kind!r}.")
    RULES.register(name, kind(**arguments) if issubclass(kind, UpdateRule) else TorchOptimizer(kind, **arguments))
    OPTIMIZERS.append(name)  # for the config checks, which cannot import torch


class TorchOptimizer(UpdateRule):
    """Adapts an elementwise torch.optim class, by building an instance around one shard for each update.

    It reads the step count on the host, so each update syncs with a GPU.
    """

    def __init__(self, kind: type[torch.optim.Optimizer], **fixed: Any) -> None:
        """`fixed` are constructor arguments that do not come from the config."""
        self.kind = kind
        self.fixed = fixed
        self.mup_like = getattr(kind, "mup_like", None)
        accepted = inspect.signature(kind).parameters
        self.options = tuple(key for key in ("betas", "eps", "weight_decay") if key in accepted and key not in fixed)
        self._number_types: dict[str, type] = {}  # of the state that the class keeps as Python numbers

    def make_state(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        """torch.optim classes create their state lazily, so a step on a small tensor shows what to allocate."""
        trial = torch.ones(2, 3, device="cpu")
        try:
            trial_state = self._step(trial, torch.ones_like(trial), None, group)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{group['name']} failed in a trial step with {', '.join(('lr', *self.options))} from [optimizer]: "
                f"{error}. Give register_optimizer its own value for that argument, or write it as an UpdateRule."
            ) from error
        state = {}
        for key, value in trial_state.items():
            if isinstance(value, int | float):
                self._number_types[key] = type(value)
            elif not isinstance(value, Tensor) or value.shape not in ((), trial.shape):
                raise UserError(
                    f"{group['name']} is not elementwise: its {key} is neither a scalar nor of the weight's shape. "
                    "Write it as an UpdateRule with needs_whole_matrix."
                )
            is_scalar = not isinstance(value, Tensor) or value.ndim == 0
            state[key] = torch.zeros((), device="cpu") if is_scalar else torch.zeros_like(weight)
        return state

    def update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        old_state: dict[str, Any] = {**state, "step": state["step"] - 1}  # the class counts the step itself
        for key, number_type in self._number_types.items():
            old_state[key] = number_type(old_state[key])
        is_first_step = not old_state["step"]  # in which the class initializes its state, not always to zero
        new_state = self._step(weight, gradient, None if is_first_step else old_state, group)
        for key, value in new_state.items():
            if key != "step":
                state[key].copy_(torch.as_tensor(value))

    def train_unadapted(self, initial: Tensor, gradients: list[Tensor], group: Group) -> Tensor:
        """The weight after one instance of the class has taken all the steps, as it would in a plain loop."""
        weight = initial.clone()
        optimizer = self._build(weight, group)
        for gradient in gradients:
            weight.grad = gradient.clone()
            optimizer.step()
        return weight

    def _build(self, weight: Tensor, group: Group) -> torch.optim.Optimizer:
        return self.kind([weight], **{name: group[name] for name in ("lr", *self.options)}, **self.fixed)

    def _step(self, weight: Tensor, gradient: Tensor, state: dict[str, Any] | None, group: Group) -> dict[str, Any]:
        weight = weight.detach()
        weight.grad = gradient
        optimizer = self._build(weight, group)
        if state is not None:
            optimizer.state[weight] = state
        optimizer.step()
        return {key: value for key, value in optimizer.state[weight].items() if value is not None}


def check_rule(rule: UpdateRule, options: Group) -> None:
    """Tries a user's rule on a small matrix, and refuses it for bugs that would otherwise train on silently."""
    if isinstance(rule, Adam | Muon) and rule.has_batched_kernels:
        return  # a subclass that leaves the arithmetic unchanged
    name = options["name"]
    group = {**options, "lr": 0.01}  # the run's own learning rate may be too small to show a difference
    generator = torch.Generator().manual_seed(0)
    initial, *gradients = torch.randn(1 + _TRIAL_STEPS, 4, 6, generator=generator, device="cpu")

    def train(region: tuple[slice, slice] = (slice(None), slice(None)), steps: int = _TRIAL_STEPS) -> Weight:
        weight = Weight("trial", torch.nn.Parameter(initial[region].clone()), group, rule)
        for gradient in gradients[:steps]:
            update({weight: gradient[region].clone()})
        return weight

    whole = train()
    if not _is_close(whole.values, train().values):
        raise UserError(
            f"{name} gives two results for the same gradients, so ranks would drift apart. A rule must draw no random "
            "numbers, and keep nothing outside its state."
        )
    shard = (slice(2), slice(3))
    if not rule.needs_whole_matrix and not _is_close(whole.values[shard], train(shard).values):
        raise UserError(
            f"{name} updates a shard of a matrix differently from the whole matrix, so its result would depend on the "
            "layout. Write it as an UpdateRule with needs_whole_matrix = True."
        )
    if isinstance(rule, TorchOptimizer):
        unadapted = rule.train_unadapted(initial, gradients, group)
        if not _is_close(whole.values, unadapted):
            raise UserError(
                f"{name} keeps something outside its `state`, such as a step count in its group, which would be lost "
                "between steps and missing from checkpoints. Write it as an UpdateRule."
            )
    if rule.why_no_undo(group) is None:
        undo_weights({whole: _TRIAL_STEPS})
        undo_state(whole, gradients[-1], _TRIAL_STEPS)
        if wrong := _differing_tensors(whole, train(steps=_TRIAL_STEPS - 1)):
            raise UserError(
                f"{name}'s undo_weight and undo_state do not restore {' or '.join(wrong)}. Fix them; or list the state "
                "that every update overwrites in scratch_state; or remove both, and the rule steps after backward."
            )


def _differing_tensors(actual: Weight, expected: Weight) -> list[str]:
    names = [] if _is_close(actual.values, expected.values) else ["the weight"]
    for key, tensor in actual.local_state.items():
        if key not in actual.rule.scratch_state and not _is_close(tensor, expected.local_state[key]):
            names.append(key)
    return names


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = max(1e-6, 4 * torch.finfo(actual.dtype).eps) if actual.is_floating_point() else 0
    return (actual - expected).abs().max().item() <= tolerance * max(1, expected.abs().max().item())
