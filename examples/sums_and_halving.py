"""A custom dataset and a custom clipping route.

torchtitan train --experimental.custom_import examples/sums_and_halving.py --training.dataset sums \
    --optimizer.early_step_in_backward --optimizer.early_step_clipping halving
"""

from collections.abc import Iterator

from torch import Tensor

from torchtitan import register_dataset, register_route
from torchtitan.optim.clipping.one_pass import OnePass, scale_down
from torchtitan.optim.weight import Weight


def sums(dataset_path: str | None) -> Iterator[str]:
    return (f"{a} + {b} = {a + b}" for a in range(100) for b in range(100))


class Halving(OnePass):
    """Limits each tensor's norm to half of training.max_norm."""

    def clip(self, weight: Weight, gradient: Tensor, norm: Tensor) -> Tensor:
        return scale_down(gradient, self.setup.max_norm / 2 / norm)


register_dataset("sums", sums, version="1")
register_route("halving", Halving)
