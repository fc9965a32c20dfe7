"""A callback with a key, saved state and a metric: a moving average of the gradient's largest element.

torchtitan train --experimental.custom_import examples/largest_gradient.py --largest.decay 0.8
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtitan import Callback, Config, StepRecord, Trainer, Weight, register_callback, register_config


@dataclass
class LargestOptions:
    decay: float = 0.9


class LargestGradient(Callback):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.average = 0.0

    def before_step(self, trainer: Trainer, step: int) -> None:
        self.largest = torch.zeros((), device=trainer.world.device)

    def on_gradient(self, weight: Weight, gradient: Tensor) -> None:
        if gradient.numel():  # a rank's shard can be empty
            self.largest.copy_(self.largest.maximum(gradient.abs().max()))  # in place: this may be FSDP's stream

    def after_step(self, trainer: Trainer, record: StepRecord) -> dict[str, float]:
        largest = trainer.world.gather(self.largest).max().item()  # each rank has seen only its shards
        if not record.skipped:
            self.average += (1 - self.config.largest.decay) * (largest - self.average)
        return {"largest_gradient": self.average}

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average = state["average"]


register_config("largest", LargestOptions)
register_callback("largest", LargestGradient)
