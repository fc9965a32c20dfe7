"""Users' update rules, and torch.optim's classes through the adapter."""

from types import SimpleNamespace

import pytest
import torch

from torchtitan import UpdateRule
from torchtitan.errors import UserError
from torchtitan.optim.rules.muon import Muon
from torchtitan.optim.rules.torch_optim import TorchOptimizer
from torchtitan.optim.rules.trial import try_rule
from torchtitan.optim.weight import Weight, update

OPTIONS = {"name": "Mine", "lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}
ELEMENTWISE = ("SGD", "Adagrad", "Adadelta", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_adapted_class_steps_as_it_does_alone_and_can_decline(name):
    kind, fixed = getattr(torch.optim, name), {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {}
    rule = TorchOptimizer(kind, **fixed)
    try_rule(rule, OPTIONS)
    start, *gradients = torch.randn(7, 5, 3, generator=torch.Generator().manual_seed(1))
    weight, alone = Weight("w", torch.nn.Parameter(start.clone()), OPTIONS, rule), start.clone()
    optimizer = kind([alone], **{key: OPTIONS[key] for key in ("lr", *rule.options)}, **fixed)
    for gradient in gradients:
        update({weight: gradient * torch.nan}, found_inf=torch.ones(()))
        update({weight: gradient}, 0.5, found_inf=torch.zeros(()))
        alone.grad = gradient * 0.5
        optimizer.step()
    assert torch.equal(weight.values, alone) and weight.step == 6


class Normalized(UpdateRule):
    def update(self, weight, gradient, state, group):
        weight.sub_(gradient / gradient.norm(), alpha=group["lr"])


class RowSums(UpdateRule):
    def make_state(self, weight, group):
        return {"rows": torch.zeros(len(weight))}


class WrongUndo(UpdateRule):
    def make_state(self, weight, group):
        return {"last": torch.zeros_like(weight)}

    def update(self, weight, gradient, state, group):
        weight.sub_(state["last"].copy_(gradient), alpha=group["lr"])

    def undo_weight(self, weight, state, group, step):
        weight.add_(state["last"], alpha=group["lr"])

    def undo_state(self, weight, gradient, state, group, step):
        state["last"].zero_()


class Noisy(UpdateRule):
    needs_whole_matrix = True

    def update(self, weight, gradient, state, group):
        weight.add_(torch.randn_like(weight), alpha=group["lr"])


class CountsInItsGroup(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr, "count": 0})

    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        group["params"][0].sub_(group["params"][0].grad, alpha=group["lr"] / group["count"])


def test_state_that_every_update_overwrites_need_not_be_undone():
    try_rule(type("Scratch", (WrongUndo,), {"scratch_state": ("last",)})(), OPTIONS)
    assert "rounded" in WrongUndo().why_no_undo(OPTIONS | {"state_dtype": torch.bfloat16})


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Noisy(), "two results for the same gradients"),
        (TorchOptimizer(CountsInItsGroup), "keeps something outside its `state`"),
        (Normalized(), "would depend on the layout"),
        (RowSums(), "rows must be a scalar or be made with torch.zeros_like"),
        (type("OwnMuon", (Muon,), {"update": Noisy.update})(), "update would never be called"),
        (WrongUndo(), "do not restore last"),
        (TorchOptimizer(torch.optim.Adafactor, eps=(None, 1e-3)), "is not elementwise"),
    ],
)
def test_a_rule_that_would_be_wrong_in_silence_is_refused(rule, message):
    with pytest.raises(UserError, match=message):
        try_rule(rule, OPTIONS)


def test_a_subclass_of_muon_is_the_rule_that_steps():
    class Mine(Muon):
        pass

    rule = Mine()
    try_rule(rule, OPTIONS)
    weight = Weight("w", torch.nn.Parameter(torch.ones(2, 3)), {"state_dtype": torch.float32}, rule)
    bound = rule.for_run([weight], SimpleNamespace(device=torch.device("cpu")), torch.float32)
    assert type(bound) is Mine and bound is not rule
