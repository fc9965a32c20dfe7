"""A custom learning-rate schedule: warm-up, then the inverse square root of the step.

torchtitan train --experimental.custom_import examples/inverse_sqrt.py --lr_scheduler.name inverse_sqrt
"""

from torchtitan import register_schedule


def inverse_sqrt(step: int, warmup_steps: int) -> float:
    """Returns the factor on the peak learning rate, and needs no fixed run length.

    Steps count from 1. Each other argument gets the [lr_scheduler] key of the same name.
    """
    peak_step = max(1, warmup_steps)
    return min(step / peak_step, (peak_step / step) ** 0.5)


register_schedule("inverse_sqrt", inverse_sqrt)
