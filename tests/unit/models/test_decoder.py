"""What a family can customize outside its blocks, on one device, and the mistakes that are refused."""

from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.whole_model import Everything, EverythingShape, everything_logits
from torchtitan import carry
from torchtitan.errors import UserError
from torchtitan.models.attention import attention
from torchtitan.models.generation import Sampling, generate
from torchtitan.models.head import OutputHead
from torchtitan.models.head_checks import check_head
from torchtitan.models.objective import Objective

SHAPE = EverythingShape(32, 3, 4, 2, 32, 50, v_dim=6, logit_cap=1.0, local_layers=(1,))
TOKENS = torch.randint(0, 50, (2, 9), generator=torch.Generator().manual_seed(0))


def built(model_type=Everything):
    with torch.device("meta"):
        model = model_type(SHAPE)
    model.materialize(torch.device("cpu"), seed=0)
    return model


def test_logits_and_generation_match_the_plain_function():
    model = built()
    weights = model.state_dict()
    torch.testing.assert_close(model(TOKENS), everything_logits(weights, TOKENS, SHAPE)[0])

    seen = []
    model.output.register_forward_hook(lambda module, inputs, logits: seen.append(logits))
    prompt = TOKENS[0, :3].tolist()
    generated = list(islice(generate(model, prompt, Sampling(temperature=1)), 8))
    expected, _ = everything_logits(weights, torch.tensor([prompt + generated[:-1]]), SHAPE)
    torch.testing.assert_close(torch.stack(seen), expected[0, 2:])


@pytest.mark.parametrize(("value_size", "scale", "length"), [(4, None, 9), (12, None, 9), (4, 0.1, 130)])
def test_a_value_head_may_have_its_own_size_and_still_gets_the_fused_kernel(value_size, scale, length):
    torch.manual_seed(0)
    q, k, v = torch.randn(1, length, 2, 8), torch.randn(1, length, 2, 8), torch.randn(1, length, 2, value_size)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or 8**-0.5) + torch.full((length, length), -1e9).triu(1)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        output = attention(q, k, v, None, scale=scale)
    torch.testing.assert_close(output, torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v))


@pytest.mark.parametrize("transform", [torch.tanh, torch.exp, lambda logits: logits, lambda logits: logits + 1])
def test_the_chunked_loss_has_autograds_gradients_through_a_transform(transform):
    torch.manual_seed(0)
    head, hidden = OutputHead(8, 50), torch.randn(2, 9, 8, requires_grad=True)
    head.transform, head.chunk_tokens = transform, 5
    expected = F.cross_entropy(transform(hidden @ head.weight.T).flatten(0, 1), TOKENS.flatten(), reduction="sum")
    loss = head(hidden, TOKENS)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, [hidden, head.weight]) for each in (loss, expected)))


@pytest.mark.parametrize(
    "transform",
    [
        lambda logits: logits - logits.mean(-1, keepdim=True),
        lambda logits: logits * nn.Parameter(torch.ones(())),
        lambda logits: logits * torch.ones(50),
        lambda logits: logits.tanh_(),
    ],
)
def test_a_logit_transform_that_chunks_would_get_wrong_is_refused(transform):
    head = OutputHead(8, 50)
    head.transform = transform
    with pytest.raises(UserError, match="from that logit alone"):
        check_head(head, 8, torch.float32, Objective())


@pytest.mark.parametrize("change", [lambda output: output / 4, lambda output: output.div_(4).sum() and None])
def test_a_hook_may_watch_the_loss_but_not_change_it(change):
    model = built()
    model.output.register_forward_hook(lambda module, inputs, output: None)
    model(TOKENS, labels=TOKENS)
    model.output.register_forward_hook(lambda module, inputs, output: change(output))
    with pytest.raises(UserError, match="override the model's transform_logits"):
        model(TOKENS, labels=TOKENS)


def test_a_head_of_ones_own_must_use_the_objective_if_there_is_one():
    class Delegating(OutputHead):
        def forward(self, input, labels=None):
            return super().forward(input / 2, labels)

    class Independent(OutputHead):
        def forward(self, input, labels=None):
            return F.cross_entropy(super().forward(input).flatten(0, 1), labels.flatten(), reduction="sum")

    with torch.device("meta"):
        delegating, independent, model = Delegating(8, 50), Independent(8, 50), Everything(SHAPE)
        model.output = Independent(8, 50)
    check_head(delegating, 8, torch.float32, Objective(z_loss=0.1))
    check_head(independent, 8, torch.float32, Objective())
    with pytest.raises(UserError, match=r"would ignore training\.z_loss"):
        check_head(independent, 8, torch.float32, Objective(z_loss=0.1))
    with pytest.raises(UserError, match="would ignore transform_logits"):
        check_head(model.output, 8, torch.float32, Objective())


@pytest.mark.parametrize(
    ("tensors", "message"),
    [({"x1": torch.ones(2, 9, 32)}, "does not list x1"), ({"x0": torch.ones(2, 1, 32)}, r"x0 must be \[2, 9, 32\]")],
)
def test_a_carried_tensor_must_be_as_declared(tensors, message):
    model = built()
    model.transform_embeddings = lambda x, tokens: carry(x, **tensors)
    with pytest.raises(UserError, match=message):
        model(TOKENS)


def test_an_added_module_needs_a_stage():
    model = built()
    model.module_stages = lambda: {"second_table": "first", "typo": "norm"}
    assert len(list(model.declaration_problems())) == 2
    with pytest.raises(UserError, match=r"last_mix\.weight belongs to no pipeline stage"):
        model.keep_only(["tok_embeddings"])
