"""Private torch calls. Those that need several ranks are covered by the integration tests."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.pipelining import stage
from torch.utils._python_dispatch import TorchDispatchMode

from tests.integration.test_parallel_faults import NormInPieces
from torchtitan._compat import compiler
from torchtitan._compat.pipelining import input_backward, weight_backward, with_shared_weights


def test_weight_backward_follows_each_output_of_a_node():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, 32, requires_grad=True), torch.nn.Parameter(torch.randn(32))

    def loss():
        return torch.cat(NormInPieces.apply(x, weight)[1:], -1).sin().sum()

    (expected,) = torch.autograd.grad(loss(), weight)
    _, groups = input_backward([loss()], None, [x], iter([weight]))
    weight_backward(iter([weight]), groups)
    torch.testing.assert_close(weight.grad, expected)


@pytest.mark.parametrize("backward", [weight_backward, *[stage.stage_backward_weight] * (torch.__version__ >= "2.13")])
def test_a_split_backward_counts_each_use_of_a_weight_once(backward):
    torch.manual_seed(0)
    x = torch.randn(4, requires_grad=True)
    weights = first, second, between, shared = [torch.nn.Parameter(torch.randn(4)) for _ in range(4)]

    def loss():  # `shared` enters at the same operations as `first` and `second`, so torch puts it in both their groups
        return torch.addcmul((torch.addcmul(x, first, shared).sin() * between).sin(), second, shared).sin().sum()

    expected = torch.autograd.grad(loss(), weights)
    _, groups = input_backward([loss()], None, [x], iter(weights))
    with_shared_weights(backward)(iter(weights), groups)
    torch.testing.assert_close(tuple(weight.grad for weight in weights), expected)


def test_attention_and_matmuls_are_recognized():
    operations = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation)
            return operation(*args, **(kwargs or {}))

    x = torch.randn(1, 2, 8, 8)
    with Watch():
        F.linear(F.scaled_dot_product_attention(x, x, x), x[0, 0])
    assert sum(map(compiler.is_attention, operations)) == sum(map(compiler.is_matmul, operations)) == 1


def test_backends_are_known_by_name():
    assert compiler.is_backend("inductor") and compiler.is_backend("aot_eager") and not compiler.is_backend("x")
