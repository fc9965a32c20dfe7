"""What the data hands to the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # [rows, seq_len]
    labels: Tensor  # [rows, seq_len]; IGNORED_LABEL where a token does not count
    documents: Tensor | None = None  # [rows, seq_len]; attention stays among equal numbers

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        documents = None if self.documents is None else change(self.documents)
        return Batch(change(self.inputs), change(self.labels), documents)

    def rows(self, start: int, count: int) -> "Batch":
        return self.map(lambda tensor: tensor[start : start + count])

    def split(self, rows: int) -> list["Batch"]:
        return [self.rows(start, rows) for start in range(0, len(self.inputs), rows)]

    def pin_memory(self) -> "Batch":
        """The data loader looks for a method of this name."""
        return self.map(Tensor.pin_memory)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        documents = [batch.documents for batch in batches if batch.documents is not None]
        return Batch(
            torch.cat([batch.inputs for batch in batches]),
            torch.cat([batch.labels for batch in batches]),
            torch.cat(documents) if documents else None,
        )
