import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.reference import llama_logits
from torchtitan.config.manager import load_config
from torchtitan.models.registry import resolve_shape
from torchtitan.models.shape import Shape
from torchtitan.models.transformer import Llama


def make(seed=0, **sizes):
    with torch.device("meta"):
        model = Llama(Shape(**{"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, **sizes}))
    model.materialize(torch.device("cpu"), seed)
    return model


@pytest.mark.parametrize(
    ("flavor", "count"),
    [
        ("debugmodel", 6_163_712),
        ("1B", 1_235_814_400),
        ("3B", 3_212_749_824),
        ("8B", 8_030_261_248),
        ("70B", 70_553_706_496),
        ("405B", 405_853_388_800),
    ],
)
def test_flavors_have_their_published_sizes(flavor, count):
    with torch.device("meta"):
        model = Llama(resolve_shape(load_config(["--model.flavor", flavor]).model, 2048))
    assert model.parameter_count() == count


@pytest.mark.parametrize("scaling", [1.0, 32.0])
def test_logits_match_the_reference(scaling):
    model = make(ffn_hidden_dim=67, vocab_size=259, rope_scaling=scaling)
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.detach().normal_(std=0.3)  # large, so that positions matter
    tokens = torch.randint(259, (2, 300))
    logits, expected = model(tokens), llama_logits(dict(model.named_parameters()), tokens, 4, scaling=scaling)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    gradients = (torch.autograd.grad(each.square().mean(), list(model.parameters())) for each in (logits, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-5)


def test_the_full_logits_are_never_allocated():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, tokens = make(ffn_hidden_dim=64, vocab_size=5000), torch.zeros(8, 128, dtype=torch.long)
    with Watch():
        model(tokens, labels=tokens).backward()
    assert max(sizes) == 256 * 5000
