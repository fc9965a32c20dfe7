"""Each layer's gradient, weight and update norm. A layer is a top-level module, such as layers.3 or output."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchtitan.optim.container import OptimizerContainer
from torchtitan.optim.norm import combine, tensor_norm
from torchtitan.optim.weight import Weight


class LayerNorms:
    """Making one is collective, and so is each of the three norms."""

    def __init__(self, optimizers: OptimizerContainer) -> None:
        self.world, self.norm = optimizers.world, optimizers.route.norm
        self.trained, self.frozen = list(optimizers.weights.values()), optimizers.frozen
        own = list(dict.fromkeys(weight.block for weight in (*self.trained, *self.frozen)))
        names = {name for rank in self.world.host.gather(own) for name in rank}
        in_order = [name for name in optimizers.parts[0].shape.module_names() if name in names]
        self.layers = in_order + sorted(names.difference(in_order))
        self._changes = torch.zeros_like(self.norm.pieces)

    def watch_updates(self, is_on: bool) -> None:
        """For the coming step."""
        self._changes.zero_()
        for weight in self.trained:
            weight.on_change = self._measure_change if is_on else None

    def _measure_change(self, weight: Weight, change: Tensor) -> None:
        self._changes[weight.index] = tensor_norm(change, 2)  # an update that is redone replaces the one undone

    def of_updates(self) -> dict[str, float]:
        return self._by_layer(self.trained, lambda weight: self._changes[weight.index], 2)

    def of_gradients(self) -> dict[str, float]:
        """From the norms that clipping has taken, so a step need not have been watched."""
        return self._by_layer(self.trained, lambda weight: self.norm.pieces[weight.index], self.norm.p)

    @torch.no_grad()
    def of_weights(self) -> dict[str, float]:
        return self._by_layer([*self.trained, *self.frozen], lambda weight: tensor_norm(weight.values, 2), 2)

    def _by_layer(self, weights: list[Weight], of_shard: Callable[[Weight], Tensor], p: float) -> dict[str, float]:
        shards = {layer: [self._changes.new_zeros(())] for layer in self.layers}
        for weight in weights:
            if weight.is_counted:
                shards[weight.block].append(of_shard(weight).to(self._changes.device))
        own = torch.stack([combine(torch.stack(norms), p) for norms in shards.values()])
        return dict(zip(self.layers, combine(self.world.gather(own.to(self.world.device)), p).tolist(), strict=True))
