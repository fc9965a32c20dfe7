import math

import pytest
import torch

from torchtitan.optim.norm import clip_factor, tensor_norm


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, 50, math.inf])
def test_a_norm_keeps_its_precision(p):
    torch.manual_seed(0)
    gradient = torch.randn(2000, 1000)
    expected = torch.linalg.vector_norm(gradient.double(), p).item() * 1e-9
    assert tensor_norm(gradient * 1e-9, p).item() == pytest.approx(expected, rel=1e-6, abs=0)
    assert tensor_norm(torch.zeros(0, 4), p) == tensor_norm(torch.zeros(4), p) == 0
    for bad in (math.nan, math.inf):
        assert not tensor_norm(torch.tensor([[1.0, bad], [2.0, 3.0]]), p).isfinite()


def test_the_factor_is_exactly_one_within_the_limit():
    assert clip_factor(1.0, 1.0) == clip_factor(5.0, 0) == 1.0
    assert clip_factor(4.0, 1.0) == 1 / 4.000001
