"""A custom loss with its own config key: focal loss, which gives less weight to easy tokens.

torchtitan train --experimental.custom_import examples/focal_loss.py --training.loss focal --focal.gamma 1.5
"""

from dataclasses import dataclass

from torch import Tensor

from torchtitan import register_config, register_loss


@dataclass
class FocalOptions:
    gamma: float = 2.0


def focal(log_sum_exp: Tensor, label_logit: Tensor, labels: Tensor, gamma: float) -> Tensor:
    """The tensor arguments and the result are all [tokens]. Autograd computes the gradient."""
    log_probability = label_logit - log_sum_exp
    error_probability = (1 - log_probability.exp()).clamp(min=1e-6)  # for gamma < 1, the gradient at 0 is infinite
    return -(error_probability**gamma) * log_probability


register_config("focal", FocalOptions)
register_loss("focal", focal, gamma="focal.gamma")
