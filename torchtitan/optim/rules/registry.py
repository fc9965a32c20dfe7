"""The rules that `optimizer.name` can name."""

import torch

from torchtitan.config.schema import OPTIMIZERS
from torchtitan.errors import UserError
from torchtitan.optim.rules.adam import Adam, AdamW
from torchtitan.optim.rules.base import UpdateRule
from torchtitan.optim.rules.muon import Muon
from torchtitan.optim.rules.torch_optim import TorchOptimizer

BUILT_IN: dict[str, UpdateRule] = {"AdamW": AdamW(), "Adam": Adam(), "Muon": Muon()}
RULES = dict(BUILT_IN)


def register_optimizer(name: str, kind: type[UpdateRule] | type[torch.optim.Optimizer], **arguments: object) -> None:
    """`kind` is an UpdateRule subclass or an elementwise torch.optim class, and gets the arguments."""
    if name in RULES:
        raise UserError(f"There is an optimizer named {name} already.")
    if not (isinstance(kind, type) and issubclass(kind, UpdateRule | torch.optim.Optimizer)):
        raise UserError(f"register_optimizer takes a subclass of UpdateRule or of torch.optim.Optimizer, not {kind!r}.")
    RULES[name] = kind(**arguments) if issubclass(kind, UpdateRule) else TorchOptimizer(kind, **arguments)
    OPTIMIZERS.append(name)
