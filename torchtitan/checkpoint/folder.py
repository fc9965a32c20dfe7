# TRANSITIONAL
from pathlib import Path

from torchtitan.checkpoint.storage import LocalStorage


class CheckpointFolder(LocalStorage):
    def of_step(self, step: int) -> Path:
        return self.checkpoint(step).path
