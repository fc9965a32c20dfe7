"""Users' update rules, and torch.optim's classes through the adapter."""

from types import SimpleNamespace

import pytest
import torch

from torchtitan import UpdateRule
from torchtitan.errors import UserError
from torchtitan.optim.rules.adam import Adam, AdamW
from torchtitan.optim.rules.muon import Muon
from torchtitan.optim.rules.registry import TorchOptimizer, check_rule
from torchtitan.optim.weight import Weight, undo_state, undo_weights, update

OPTIONS = {"name": "Mine", "lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}
OPTIONS |= {"momentum": 0.9, "implementation": "fused", "compile.optimizer_backend": None}
OPTIONS |= {"state_dtype": torch.float32}
ELEMENTWISE = ("SGD", "Adagrad", "Adadelta", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_adapted_class_steps_as_it_does_alone_and_honours_found_inf(name):
    kind, fixed = getattr(torch.optim, name), {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {}
    rule = TorchOptimizer(kind, **fixed)
    check_rule(rule, OPTIONS)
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
    check_rule(type("Scratch", (WrongUndo,), {"scratch_state": ("last",)})(), OPTIONS)
    assert "rounded" in WrongUndo().why_no_undo(OPTIONS | {"state_dtype": torch.bfloat16})


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Noisy(), "two results for the same gradients"),
        (TorchOptimizer(CountsInItsGroup), "keeps something outside its `state`"),
        (Normalized(), "would depend on the layout"),
        (RowSums(), "rows must be a scalar or be made with torch.zeros_like"),
        (type("NoisyMuon", (Muon,), {"update": Noisy.update})(), "two results for the same gradients"),
        (WrongUndo(), "do not restore last"),
        (TorchOptimizer(torch.optim.Adafactor, eps=(None, 1e-3)), "is not elementwise"),
    ],
)
def test_a_rule_that_would_be_silently_wrong_is_refused(rule, message):
    with pytest.raises(UserError, match=message):
        check_rule(rule, OPTIONS)


def bound_weight(rule, initial):
    weight = Weight("w", torch.nn.Parameter(initial.clone()), OPTIONS, rule)
    weight.rule = rule.bind([weight], SimpleNamespace(device=torch.device("cpu")), torch.float32)
    return weight


def test_a_subclass_of_muon_that_keeps_the_arithmetic_keeps_the_batched_kernels():
    class Mine(Muon):
        rule_for_the_rest = "Adam"

    rule = Mine()
    check_rule(rule, OPTIONS)
    bound = bound_weight(rule, torch.ones(2, 3)).rule
    assert type(bound) is Mine and bound is not rule and bound.has_batched_kernels


@pytest.mark.parametrize("built_in", [Adam, AdamW, Muon])
def test_a_built_in_rules_documented_methods_equal_its_batched_kernels(built_in):
    calls = []

    class Recording:  # a mixin, so the overrides are not in the subclass's own body
        def update(self, *arguments):
            calls.append("update")
            super().update(*arguments)

        def undo_weight(self, *arguments):
            calls.append("undo_weight")
            super().undo_weight(*arguments)

    rule = type("Mine", (Recording, built_in), {})()
    check_rule(rule, OPTIONS)
    assert rule.why_no_undo(OPTIONS) is None
    assert "rounded" in rule.why_no_undo(OPTIONS | {"state_dtype": torch.bfloat16})
    calls.clear()
    initial, *gradients = torch.randn(4, 6, 5, generator=torch.Generator().manual_seed(1))
    batched, documented = bound_weight(built_in(), initial), bound_weight(rule, initial)
    for weight in (batched, documented):
        for gradient in gradients:
            update({weight: gradient.clone()}, found_inf=torch.zeros(()))
        undo_weights({weight: 3})
        undo_state(weight, gradients[-1], 3)
        update({weight: gradients[-1].clone()}, 0.5)
    assert calls == ["update"] * 3 + ["undo_weight", "update"]
    torch.testing.assert_close(dict(documented.state), dict(batched.state), rtol=0, atol=0)
    assert torch.equal(documented.values, batched.values) and not torch.equal(batched.values, initial)


def test_a_subclass_with_its_own_update_does_not_inherit_the_inverse():
    class Halved(AdamW):
        def update(self, weight, gradient, state, group):
            super().update(weight, gradient, state, {**group, "lr": group["lr"] / 2})

    check_rule(Halved(), OPTIONS)
    assert Halved().why_no_undo(OPTIONS) == "Mine has no undo_weight and undo_state"
