"""The inverse of an update, over the hyperparameters with which the route exact is allowed."""

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from torchtitan.config.schema import Config, OptimizerConfig
from torchtitan.optim.clipping.routes import why_no_undo
from torchtitan.optim.groups import ParamGroups
from torchtitan.optim.rules.adam import moment_bound
from torchtitan.optim.weight import Weight, undo_state, undo_weights, update

ULP = torch.finfo(torch.float32).eps


def can_undo(config):
    return why_no_undo(ParamGroups(Config(optimizer=config)), "float32") is None


def powers(low, high):
    return st.floats(low, high).map(lambda exponent: 10**exponent)


CONFIGS = st.builds(
    OptimizerConfig,
    name=st.sampled_from(["Adam", "AdamW"]),
    lr=powers(-6, 0),
    beta1=st.floats(0, 0.999),
    beta2=st.floats(0, 0.9999),
    eps=powers(-15, -4),
    weight_decay=st.just(0.0) | powers(-3, 1),
).filter(can_undo)


def trained_weight(config, steps, scale, seed):
    """Half of its elements have never had a gradient, as with rare tokens."""
    torch.manual_seed(seed)
    parameter = torch.nn.Parameter(torch.randn(2000) * 0.02)
    group = ParamGroups(Config(optimizer=config)).all[0]
    weight = Weight("w", parameter, group.options, group.rule)
    for _ in range(steps):
        update({weight: torch.randn(2000) * scale * (torch.arange(2000) % 2)})
    return weight


def snapshot(weight):
    return [tensor.detach().clone() for tensor in (weight.values, weight.exp_avg, weight.exp_avg_sq)]


@settings(max_examples=300)
@given(CONFIGS, st.integers(0, 12), powers(-8, 1), st.integers(0, 99))
def test_the_inverse_restores_weights_and_moments(config, steps, scale, seed):
    weight = trained_weight(config, steps, scale, seed)
    (w, m, v), gradient = snapshot(weight), torch.randn(2000) * scale
    update({weight: gradient})
    new_w, new_m, new_v = snapshot(weight)
    undo_weights({weight: steps + 1})
    undo_state(weight, gradient, steps + 1)

    # The errors are roundings of what the update left, enlarged by the divisions that undo it.
    assert weight.step == steps
    assert ((weight.values - w).abs() <= 16 * ULP * (w.abs() + new_w.abs() + config.lr)).all()
    v_error = 16 * ULP * new_v.max() / config.beta2
    assert ((weight.exp_avg_sq - v).abs() <= v_error).all()
    m_error = 16 * ULP * new_m.abs().max() / config.beta1
    lost_with_v = moment_bound(config.beta1, config.beta2) * v_error.sqrt() * (v < 1e3 * v_error)
    assert ((weight.exp_avg - m).abs() <= m_error + lost_with_v).all()


@settings(max_examples=300)
@given(
    st.sampled_from([(0.9, 0.95), (0.9, 0.99), (0.95, 0.95), (0.8, 0.9)]),
    st.sampled_from(["Adam", "AdamW"]),
    st.sampled_from([1e-8, 1e-15]),
    st.integers(0, 12),
    powers(-7, -1.5),
    powers(-6, 0),
    st.integers(0, 99),
)
def test_a_replay_that_differs_moves_no_weight_far(betas, name, eps, steps, difference, factor, seed):
    config = OptimizerConfig(name=name, lr=1e-3, beta1=betas[0], beta2=betas[1], eps=eps, weight_decay=0.0)
    assume(can_undo(config))
    weight = trained_weight(config, steps, 1e-3, seed)
    before, gradient = weight.values.detach().clone(), torch.randn(2000) * 1e-2
    update({weight: gradient})
    replayed = gradient * (1 + difference * torch.randn(2000))
    undo_weights({weight: steps + 1})
    undo_state(weight, replayed, steps + 1)
    update({weight: replayed}, factor)
    assert (weight.values - before).abs().max() < 3 * config.lr


@given(st.sampled_from(["float32", "bfloat16"]), st.floats(0.1, 0.99), powers(-8, 1), st.integers(0, 99))
def test_muons_inverse_leaves_nothing_in_momentum_that_was_zero(state_dtype, momentum, scale, seed):
    config = OptimizerConfig(name="Muon", momentum=momentum, state_dtype=state_dtype)
    group = ParamGroups(Config(optimizer=config)).all[0]
    weight = Weight("w", torch.nn.Parameter(torch.zeros(8, 20)), group.options, group.rule)
    torch.manual_seed(seed)
    earlier, gradient = torch.randn(8, 20) * scale * (torch.arange(20) % 2), torch.randn(8, 20) * scale
    weight.momentum_buffer.copy_(earlier.lerp(gradient, 1 - momentum))
    undo_state(weight, gradient, 2)
    assert not weight.momentum_buffer[:, ::2].any() and weight.momentum_buffer[:, 1::2].any()
