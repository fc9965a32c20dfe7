import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.config.schema import Config, OptimizerConfig
from torchtitan.optim.groups import ParamGroups
from torchtitan.optim.rounding import RandomBits, bits_of_rows, store
from torchtitan.optim.weight import Weight, undo_state, undo_weights, update

CPU = torch.device("cpu")


def rounded(values, ranges=None, step=1, key="w"):
    ranges = ranges or [range(size) for size in values.shape]
    shard = values[tuple(slice(span.start, span.stop) for span in ranges)].contiguous()
    target = torch.empty_like(shard, dtype=torch.bfloat16)
    store(target, shard, bits_of_rows(RandomBits(key, torch.tensor(float(step)), values.shape, ranges, CPU)))
    return target


@given(st.lists(st.lists(st.integers(0, 6), min_size=2, max_size=2).map(sorted), min_size=1, max_size=3))
def test_a_shard_rounds_as_the_whole_does(ends):
    values = torch.randn([6] * len(ends), generator=torch.Generator().manual_seed(0))
    expected = rounded(values)[tuple(slice(*pair) for pair in ends)]
    assert torch.equal(rounded(values, [range(*pair) for pair in ends]), expected)


@pytest.mark.parametrize("value", [1 + 2**-10, -(1 + 3 * 2**-9)])
def test_rounding_is_unbiased_for_each_element_and_differs_by_name(value):
    values = torch.full((8, 8), value)
    draws = torch.stack([rounded(values, step=step).float() for step in range(1000)])
    assert len(draws.unique()) == 2 and (draws.mean(0) - value).abs().max() < 2**-7 * 0.06  # 4 standard deviations
    assert not torch.equal(rounded(values), rounded(values, key="other"))


def test_what_is_exact_or_not_finite_is_left_alone():
    values = torch.tensor([0.0, 1.0, -2.5, math.inf, -math.inf, math.nan, torch.finfo(torch.bfloat16).max])
    for step in range(20):
        torch.testing.assert_close(rounded(values, step=step).float(), values, rtol=0, atol=0, equal_nan=True)


def adam_weight(dtype=torch.float32, **options):
    group = ParamGroups(Config(optimizer=OptimizerConfig(**options))).all[0]
    start = torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
    return Weight("w", torch.nn.Parameter(start.to(dtype)), group.options, group.rule)


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "beta2"), [(torch.float32, 0.95), (torch.bfloat16, 0.999)])
def test_the_compiled_update_is_the_same(dtype, beta2):
    eager, compiled = (adam_weight(dtype, beta2=beta2, state_dtype="bfloat16") for _ in range(2))
    compiled.group["compile.optimizer_backend"] = "inductor"
    for step, gradient in enumerate(torch.randn(4, 40, 50, generator=torch.Generator().manual_seed(1)).to(dtype)):
        for weight in (eager, compiled):
            weight.group["lr"] = 0.01 * step
            update({weight: gradient * math.nan}, found_inf=torch.ones(()))
            update({weight: gradient.clone()}, 0.5)
    # A last bit of float32 can tip a rounding, in a few elements.
    assert ((eager.values - compiled.values).abs() <= 1e-6).float().mean() > 0.99


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["AdamW", pytest.param("Adam", marks=pytest.mark.full)])
def test_the_compiled_undo_restores_the_weight_and_leaves_the_same_moments(name, backend):
    eager, compiled = (adam_weight(name=name, state_dtype="bfloat16") for _ in range(2))
    compiled.group["compile.optimizer_backend"] = backend
    gradients = torch.randn(3, 40, 50, generator=torch.Generator().manual_seed(1))
    for weight in (eager, compiled):
        for gradient in gradients:
            before = weight.values.detach().clone()
            update({weight: gradient.clone()})
        undo_weights({weight: 3})
        undo_state(weight, gradients[-1], 3)
        torch.testing.assert_close(weight.values.detach(), before, rtol=3e-7, atol=1e-9)
    for key in ("exp_avg", "exp_avg_sq"):  # a last bit of float32 can tip a rounding, in a few elements
        assert (eager.local_state[key] == compiled.local_state[key]).float().mean() > 0.99


def test_a_slow_second_moment_still_decays():
    weight = adam_weight(beta2=0.999, state_dtype="bfloat16")
    weight.exp_avg_sq.fill_(1)
    for _ in range(200):
        update({weight: torch.zeros(40, 50)})
    assert weight.exp_avg_sq.float().mean().item() == pytest.approx(0.999**200, rel=0.01)


@pytest.mark.parametrize("name", ["AdamW", "Adam"])
def test_bfloat16_moments_follow_float32_honour_found_inf_and_restore_the_weight(name):
    exact, low = adam_weight(name=name), adam_weight(name=name, state_dtype="bfloat16")
    for gradient in torch.randn(5, 40, 50, generator=torch.Generator().manual_seed(1)):
        before = low.values.detach().clone()
        update({low: gradient * math.nan}, found_inf=torch.ones(()))
        assert torch.equal(low.values, before)
        for weight in (exact, low):
            update({weight: gradient.clone()}, 0.5)
    assert 0 < (low.values - exact.values).abs().max() < 5 * 8e-4 * 2**-7  # steps × lr × one rounding error
    undo_weights({low: 5})
    torch.testing.assert_close(low.values.detach(), before, rtol=3e-7, atol=1e-9)
