"""A schedule of one's own: warm-up, then the inverse square root of the step, which needs no fixed length.

torchtitan train --experimental.custom_import examples/inverse_sqrt.py --lr_scheduler.name inverse_sqrt
"""

from torchtitan import register_schedule


def inverse_sqrt(step: int, warmup_steps: int) -> float:
    """The share of the peak rate. Steps count from 1. Other arguments get the [lr_scheduler] keys of their names."""
    peak = max(1, warmup_steps)
    return min(step / peak, (peak / step) ** 0.5)


register_schedule("inverse_sqrt", inverse_sqrt)
