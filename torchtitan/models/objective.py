"""The losses that training can minimize. Each is a function of one token's values, which the output head computes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torchtitan.config.schema import Config
from torchtitan.errors import UserError
from torchtitan.utils.plugins import Registry

# Maps the log-sum-exp of each token's logits, the logit of its label, and its label to its loss. All are [tokens].
TokenLoss = Callable[..., Tensor]
OBJECTIVE_TERMS = ("objective", "z_loss")  # the metrics that an Objective can log


def cross_entropy(log_sum_exp: Tensor, label_logit: Tensor, labels: Tensor) -> Tensor:
    return log_sum_exp - label_logit


# Each loss, with the config key for each of its further arguments.
LOSSES: Registry[tuple[TokenLoss, dict[str, str]]] = Registry("loss", {"cross_entropy": (cross_entropy, {})})


def register_loss(name: str, loss: TokenLoss, **keys: str) -> None:
    """Adds a choice for `training.loss`. `keys` binds further arguments to config keys, as in gamma="focal.gamma"."""
    LOSSES.register(name, (loss, keys))


@dataclass(frozen=True)
class Objective:
    """What training minimizes for each token: the chosen loss plus the z-loss."""

    loss: TokenLoss = cross_entropy
    z_loss: float = 0.0

    @staticmethod
    def of(config: Config) -> "Objective":
        name = config.training.loss
        loss, keys = LOSSES.lookup(name, "training.loss")
        if keys:
            loss = partial(loss, **{argument: config.value_of(key) for argument, key in keys.items()})
        if not LOSSES.is_built_in(name):
            _check_loss_is_per_token(name, loss)
        return Objective(loss, config.training.z_loss)

    @property
    def term_names(self) -> list[str]:
        """The names of the terms that are logged in addition to the cross-entropy."""
        names = [] if self.loss is cross_entropy else ["objective"]
        if self.z_loss:
            names.append("z_loss")
        return names

    def __call__(self, log_sum_exp: Tensor, label_logit: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Returns the total loss and the terms of `term_names`, each of them [tokens]."""
        total = self.loss(log_sum_exp, label_logit, labels)
        terms = [] if self.loss is cross_entropy else [total]
        if self.z_loss:
            z_term = log_sum_exp.square()
            terms.append(z_term)
            total = total + self.z_loss * z_term
        return total, terms


def _check_loss_is_per_token(name: str, loss: TokenLoss) -> None:
    """Which tokens share a chunk depends on the layout, so a token's loss must not depend on other tokens."""
    arguments = torch.tensor([3.0, 5.0, 9.0]), torch.tensor([2.0, -1.0, 4.0]), torch.tensor([0, 1, 2])
    of_three_tokens = loss(*arguments)
    of_first_token = loss(*(argument[:1] for argument in arguments))
    if of_three_tokens.shape != (3,) or not torch.allclose(of_three_tokens[:1], of_first_token):
        raise UserError(f"The loss {name} must return one value for each token, from that token's values alone.")
