"""A loss of one's own, with a key of its own: focal loss, which gives less weight to easy tokens.

torchtitan train --experimental.custom_import examples/focal_loss.py --training.loss focal --focal.gamma 1.5
"""

from dataclasses import dataclass

from torch import Tensor

from torchtitan import register_config, register_loss


@dataclass
class FocalOptions:
    gamma: float = 2.0


def focal(log_sum_exp: Tensor, label_logit: Tensor, labels: Tensor, gamma: float) -> Tensor:
    """Each argument has one value for each token, and so has the result. Autograd finds the gradient."""
    log_probability = label_logit - log_sum_exp
    error_probability = (1 - log_probability.exp()).clamp(min=1e-6)  # a power has no finite slope at zero
    return -(error_probability**gamma) * log_probability


register_config("focal", FocalOptions)
register_loss("focal", focal, gamma="focal.gamma")
