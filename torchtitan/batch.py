"""A batch: the tensors that the data loader gives to the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

IGNORED_LABEL = -100
PADDING = -1  # the document id of a position that holds no token


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # [rows, seq_len]
    labels: Tensor  # [rows, seq_len]; IGNORED_LABEL where a position is left out of the loss
    documents: Tensor | None = None  # [rows, seq_len]; document ids: a token attends only within its own
    # [rows, seq_len]; the loss mask. It stays on the CPU, so that the head can size its work without a host sync.
    is_trained: np.ndarray | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        documents = None if self.documents is None else change(self.documents)
        return Batch(change(self.inputs), change(self.labels), documents, self.is_trained)

    def rows(self, start: int, count: int) -> "Batch":
        is_trained = None if self.is_trained is None else self.is_trained[start : start + count]
        return replace(self.map(lambda tensor: tensor[start : start + count]), is_trained=is_trained)

    def split(self, rows: int) -> list["Batch"]:
        return [self.rows(start, rows) for start in range(0, len(self.inputs), rows)]

    def pin_memory(self) -> "Batch":
        """torch's DataLoader calls this when pin_memory is on."""
        return self.map(Tensor.pin_memory)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        documents = [batch.documents for batch in batches if batch.documents is not None]
        is_trained = [batch.is_trained for batch in batches if batch.is_trained is not None]
        return Batch(
            torch.cat([batch.inputs for batch in batches]),
            torch.cat([batch.labels for batch in batches]),
            torch.cat(documents) if documents else None,
            np.concatenate(is_trained) if len(is_trained) == len(batches) else None,
        )
