"""Gathers a block's gradients, so that one collective can serve them all."""

from collections import Counter
from collections.abc import Callable, Iterable

from torch import Tensor

from torchtitan.optim.route import OnGradient
from torchtitan.optim.weight import Weight


class Bundles:
    """Under FSDP a block's gradients arrive together and share one buffer, so the wait costs no memory."""

    def __init__(self, bundled: Iterable[Weight]) -> None:
        """Other weights than these come alone."""
        self._blocks = {weight: weight.block for weight in bundled}
        self._sizes = Counter(self._blocks.values())

    def collecting(self, on_bundle: Callable[[dict[Weight, Tensor]], None]) -> OnGradient:
        """For one backward pass. A bundle keeps the order in which its gradients arrived."""
        waiting: dict[str, dict[Weight, Tensor]] = {}

        def collect(weight: Weight, gradient: Tensor) -> None:
            block = self._blocks.get(weight)
            if block is None:
                on_bundle({weight: gradient})
                return
            waiting.setdefault(block, {})[weight] = gradient
            if len(waiting[block]) == self._sizes[block]:
                on_bundle(waiting.pop(block))

        return collect
