"""What is minimized: a function of each token's log-sum-exp, its label's logit and its label."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torchtitan.config.schema import Config
from torchtitan.errors import UserError, did_you_mean

# From three vectors over tokens (log-sum-exp of the logits, the label's logit, the label) to each token's loss.
TokenLoss = Callable[..., Tensor]
OBJECTIVE_TERMS = ("objective", "z_loss")  # the metrics that an Objective can log


def cross_entropy(log_sum_exp: Tensor, label_logit: Tensor, labels: Tensor) -> Tensor:
    return log_sum_exp - label_logit


_LOSSES: dict[str, tuple[TokenLoss, dict[str, str]]] = {"cross_entropy": (cross_entropy, {})}


def register_loss(name: str, loss: TokenLoss, **keys: str) -> None:
    """`training.loss` can then name it. `keys` gives further arguments by their keys, as in gamma="focal.gamma"."""
    if name in _LOSSES:
        raise UserError(f"There is a loss named {name} already.")
    _LOSSES[name] = loss, keys


@dataclass(frozen=True)
class Objective:
    loss: TokenLoss = cross_entropy
    z_loss: float = 0.0

    @staticmethod
    def of(config: Config) -> "Objective":
        name = config.training.loss
        if name not in _LOSSES:
            raise UserError(f"training.loss takes {', '.join(_LOSSES)}, not {name!r}.{did_you_mean(name, _LOSSES)}")
        loss, keys = _LOSSES[name]
        if keys:
            loss = partial(loss, **{argument: config.value_of(key) for argument, key in keys.items()})
        if name != "cross_entropy":
            _refuse_mixing_tokens(name, loss)
        return Objective(loss, config.training.z_loss)

    @property
    def term_names(self) -> list[str]:
        """What is logged beside the cross-entropy."""
        return ["objective"] * (self.loss is not cross_entropy) + ["z_loss"] * (self.z_loss > 0)

    def __call__(self, log_sum_exp: Tensor, label_logit: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Each token's loss, and its logged terms."""
        total = self.loss(log_sum_exp, label_logit, labels)
        terms = [] if self.loss is cross_entropy else [total]
        if self.z_loss:
            terms.append(log_sum_exp.square())
            total = total + self.z_loss * terms[-1]
        return total, terms


def _refuse_mixing_tokens(name: str, loss: TokenLoss) -> None:
    """Which tokens come together depends on the layout, so a token's loss must not look at the others."""
    vectors = torch.tensor([3.0, 5.0, 9.0]), torch.tensor([2.0, -1.0, 4.0]), torch.tensor([0, 1, 2])
    together, alone = loss(*vectors), loss(*(vector[:1] for vector in vectors))
    if together.shape != (3,) or not torch.allclose(together[:1], alone):
        raise UserError(f"The loss {name} must return one value for each token, from that token's values alone.")
