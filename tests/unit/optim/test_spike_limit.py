import math
import random

import numpy as np
import pytest

from torchtitan.config.manager import load_config
from torchtitan.errors import UserError
from torchtitan.optim.spikes import MIN_SAFE_SIGMA, SpikeLimit


def calm(steps, mean=1.0):
    chance = random.Random(steps)
    return [chance.uniform(0.9, 1.1) * mean for _ in range(steps)]


def skips(limit, norms):
    is_skipped = []
    for norm in norms:
        is_skipped.append(norm > limit.current())
        limit.record(norm)
    return is_skipped


def test_the_limit_needs_64_finite_norms_and_uses_the_last_128():
    limit, norms = SpikeLimit(6, 2), calm(200)
    skips(limit, [*norms[:63], math.nan, math.inf])
    assert limit.current() == math.inf
    skips(limit, norms[63:64])
    assert limit.current() == pytest.approx(np.mean(norms[:64]) + 6 * np.std(norms[:64], ddof=1))
    skips(limit, norms[64:])
    assert limit.current() == pytest.approx(np.mean(norms[-128:]) + 6 * np.std(norms[-128:], ddof=1))


def test_spikes_do_not_inflate_the_limit():
    assert skips(SpikeLimit(6, 2), calm(128) + [1000] * 10 + [10]) == [False] * 128 + [True] * 11


@pytest.mark.parametrize(("sigma", "rise", "most"), [(6, 10, 30), (MIN_SAFE_SIGMA, 1.5, 400)])
def test_a_lasting_rise_is_accepted_in_the_end(sigma, rise, most):
    is_skipped = skips(SpikeLimit(sigma, 2), calm(128) + calm(most, rise))[128:]
    assert is_skipped[0] and not all(is_skipped)


def test_equal_norms_set_no_limit():
    assert not any(skips(SpikeLimit(6, 2), [0.0] * 128 + [1.0]))


def test_norms_are_kept_while_it_is_off_and_dropped_for_another_norm_type():
    off, on, other = SpikeLimit(0, 2), SpikeLimit(6, 2), SpikeLimit(6, 1)
    assert not any(skips(off, [*calm(100), 2]))
    for limit in (on, other):
        limit.load_state_dict(off.state_dict())
    assert on.current() < 2 and other.current() == math.inf


@pytest.mark.parametrize("route", ["value", "running", "median", "adaptive", "off"])
def test_the_one_pass_routes_refuse_it(route):
    flags = ["--training.spike_sigma=6", f"--optimizer.early_step_clipping={route}"]
    assert load_config(flags).training.spike_sigma == 6  # the route is not in use
    with pytest.raises(UserError, match=rf"training\.spike_sigma .* route {route} "):
        load_config([*flags, "--optimizer.early_step_in_backward"])
