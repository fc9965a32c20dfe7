"""The chunked head against plain autograd on whole logits."""

import pytest
import torch
import torch.nn.functional as F

from torchtitan import load_config, register_loss
from torchtitan.errors import UserError
from torchtitan.models import head as head_module
from torchtitan.models.head import OutputHead
from torchtitan.models.objective import Objective
from torchtitan.utils.plugins import Registry


def margin(log_sum_exp, label_logit, labels):
    """Its gradient is zero with respect to the log-sum-exp, and infinite where the label is ignored."""
    return (1 + labels % 3) * label_logit.abs().sqrt()


@pytest.mark.parametrize(("chunk", "vocabulary"), [(1, 50), (7, 1100), (1000, 50)])
@pytest.mark.parametrize("own", [Objective(), Objective(z_loss=0.3), Objective(margin, 0.1)])
def test_the_value_is_cross_entropy_and_the_gradient_the_objectives(chunk, vocabulary, own):
    torch.manual_seed(0)
    head, hidden = OutputHead(16, vocabulary), torch.randn(3, 11, 16, requires_grad=True)
    head.chunk_tokens, head.objective = chunk, own
    labels = torch.randint(vocabulary, (3, 11)).masked_fill(torch.rand(3, 11) < 0.2, -100)
    value = head(hidden, labels)
    logits, valid = head(hidden)[labels >= 0], labels[labels >= 0]
    log_sum_exp = logits.logsumexp(-1)
    expected = own.loss(log_sum_exp, logits[range(len(valid)), valid], valid) + own.z_loss * log_sum_exp**2
    torch.testing.assert_close(value, F.cross_entropy(logits, valid, reduction="sum"))
    gradients = (torch.autograd.grad(0.3 * total, (hidden, head.weight)) for total in (value, expected.sum()))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_a_label_whose_probability_underflows_still_has_its_loss():
    head = OutputHead(1, 2)
    head.weight.data = torch.tensor([[300.0], [-200.0]])
    (value := head(torch.ones(1, 1, 1), torch.tensor([[1]]))).backward()
    assert value == 500 and head.weight.grad.flatten().tolist() == [1, -1]


def test_the_old_ways_to_change_the_loss_name_the_supported_one():
    for change in (lambda: setattr(OutputHead(1, 2), "softmax", print), lambda: head_module.softmax_loss):
        with pytest.raises(UserError, match="register_loss"):
            change()


@pytest.mark.parametrize("mixing", [lambda a, b, _: (a - b).mean(), lambda a, b, _: (a - b) / a.sum()])
def test_a_loss_that_mixes_tokens_is_refused(monkeypatch, mixing):
    monkeypatch.setattr("torchtitan.models.objective.LOSSES", Registry("loss"))
    register_loss("mixing", mixing)
    with pytest.raises(UserError, match="one value for each token"):
        Objective.of(load_config(["--training.loss", "mixing"]))


@pytest.mark.parametrize(("trained", "most", "scored"), [(9, 9, [7, 2]), (9, 12, [7, 5]), (0, 0, []), (9, 8, None)])
def test_the_head_skips_ignored_tokens(monkeypatch, trained, most, scored):
    torch.manual_seed(0)
    head, hidden = OutputHead(16, 50), torch.randn(3, 11, 16, requires_grad=True)
    head.chunk_tokens, head.max_target_tokens = 7, most
    labels = torch.randint(50, (3, 11)).where(torch.randperm(33).view(3, 11) < trained, -100)
    compute_logits, seen = head_module._compute_logits, []
    monkeypatch.setattr(
        head_module,
        "_compute_logits",
        lambda rows, weight, out: seen.append(len(rows)) or compute_logits(rows, weight, out),
    )
    value, expected = (
        head(hidden, labels),
        F.cross_entropy(head(hidden).flatten(0, 1), labels.flatten(), reduction="sum"),
    )
    if scored is None:
        assert value.isnan()
        return
    results = ([total, *torch.autograd.grad(total, (hidden, head.weight))] for total in (value, expected))
    torch.testing.assert_close(*results)
    assert seen == scored
