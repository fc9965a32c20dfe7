"""What `trainer.optimizers.optimizers` holds: each model part's groups and state, in torch.optim's form."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, NoReturn

import torch

from torchtitan.errors import UserError
from torchtitan.optim.weight import Weight


def refuse_change(*arguments: Any, **options: Any) -> NoReturn:
    raise UserError(
        "The trainer steps its weights by update rules, so this would have no effect. For another optimizer, use "
        "torchtitan.register_optimizer and optimizer.name; for groups, optimizer.param_groups; to act on a step, "
        "torchtitan.register_callback. A group's lr and options can be set between steps."
    )


class PartOptimizer(torch.optim.Optimizer):
    """A group's options can be set, and its state's tensors changed in place. All else raises."""

    def __init__(self, groups: Sequence[dict[str, Any]], weights: Sequence[Weight]) -> None:
        super().__init__(list(groups), {})
        state = {weight.parameter: weight.state for weight in weights}
        vars(self).update(param_groups=tuple(self.param_groups), state=MappingProxyType(state))
        for name in ("add_param_group", "load_state_dict", "register_step_pre_hook", "register_step_post_hook"):
            vars(self)[name] = refuse_change

    def step(self, closure: Any = None) -> NoReturn:
        refuse_change()


class PartOptimizers(tuple[PartOptimizer, ...]):
    __setitem__ = __delitem__ = append = extend = insert = pop = remove = clear = refuse_change
