"""An exponential moving average (EMA) of the weights, in float32 and sharded like them. callbacks/ema.py drives it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from torchtitan.checkpoint.state import ModelState
from torchtitan.distributed.shards import local_shard
from torchtitan.utils.log import logger


class Ema:
    """Averages the trainable weights and the persistent floating-point buffers. A frozen weight is its own average."""

    def __init__(self, model: ModelState, decay: float) -> None:
        self.decay = decay
        self._frozen = {name for name, weight in model.weights if not weight.requires_grad}
        self._model = model.without(self._frozen)
        self.averages = {
            name: torch.zeros_like(tensor.detach(), dtype=torch.float32)
            for name, tensor in self._model.tensors()
            if tensor.is_floating_point()
        }
        self.reset_state()

    def _shards(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each name, with this rank's shard of the average and of the model's tensor.

        Not cached, because FSDP moves a shard in the first forward, and a module may replace a buffer.
        """
        buffers = (pair for part in self._model.parts for pair in part.named_buffers())
        # A rank with both the first and the last pipeline stage has two copies of a tied weight, but one average.
        for name, tensor in dict((*self._model.weights, *buffers)).items():
            if name in self.averages:
                yield name, local_shard(self.averages[name]), local_shard(tensor)

    @torch.no_grad()
    def update(self) -> None:
        averages, tensors = [], []
        for _, average, tensor in self._shards():
            if tensor.dtype == torch.float32:
                averages.append(average)
                tensors.append(tensor)
            else:  # lerp needs equal dtypes, and casting one tensor at a time takes little memory
                average.lerp_(tensor.float(), 1 - self.decay)
        if averages:
            get_ema_multi_avg_fn(self.decay)(averages, tensors, None)  # one foreach lerp

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Puts the averages into the model. Its own values wait in host memory, so the GPU needs no further copy."""
        trained = {name: local_shard(tensor.detach()).to("cpu", copy=True) for name, tensor in self._model.tensors()}
        self._model.load_state_dict(trained | self.averages)
        try:
            yield
        finally:
            self._model.load_state_dict(trained)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.averages)

    def check_saved(self, saved: Collection[str]) -> None:
        if not saved:
            logger.info("The checkpoint has no EMA, so the EMA starts from its weights")
        elif frozen := sorted(self._frozen.intersection(saved)):
            logger.info(f"The EMA of {len(frozen)} weights that are now frozen, such as {frozen[0]}, is dropped")

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replaces all averages. One that `state` lacks starts from the model's current value."""
        for name, average, tensor in self._shards():
            average.copy_(local_shard(state.get(name, tensor)))

    def reset_state(self) -> None:
        self.load_state_dict({})
