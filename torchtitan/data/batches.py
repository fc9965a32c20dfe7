"""Turns sequences of tokens into a batch on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from torchtitan.batch import IGNORED_LABEL, PADDING, Batch
from torchtitan.data.row import Row
from torchtitan.data.tokens.document_starts import document_ends
from torchtitan.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Boundaries:
    """The tokens that tell where a document starts. With none, a row that has no documents of its own is one."""

    bos_id: int | None = None
    eos_id: int | None = None

    @staticmethod
    def of(tokenizer: Tokenizer | None) -> "Boundaries":
        return Boundaries(tokenizer.bos_id, tokenizer.eos_id) if tokenizer else Boundaries()

    def number_documents(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.eos_id is None:
            return torch.zeros_like(inputs)
        is_end = torch.from_numpy(document_ends(inputs.numpy(), self.bos_id, self.eos_id))
        return is_end.cumsum(1) - is_end.long()


def make_batch(rows: Sequence[Row], seq_len: int, boundaries: Boundaries | None) -> Batch:
    """Pads short rows. The batch has documents only with `boundaries`, so that all of a run's batches are alike."""
    inputs, labels = np.zeros((len(rows), seq_len), np.int64), np.full((len(rows), seq_len), IGNORED_LABEL, np.int64)
    for index, (tokens, _, trained, _) in enumerate(rows):
        inputs[index, : len(tokens)] = tokens[:seq_len]
        labels[index, : len(tokens[1:])] = tokens[1:]
        if trained is not None:
            labels[index, np.flatnonzero(~trained[1:])] = IGNORED_LABEL
    documents = _documents(rows, torch.from_numpy(inputs), boundaries) if boundaries else None
    return Batch(torch.from_numpy(inputs), torch.from_numpy(labels), documents, labels != IGNORED_LABEL)


def _documents(rows: Sequence[Row], inputs: torch.Tensor, boundaries: Boundaries) -> torch.Tensor:
    documents = boundaries.number_documents(inputs)
    for numbers, row in zip(documents.numpy(), rows, strict=True):
        if row.documents is not None:
            numbers[: len(row.documents)] = row.documents[: len(numbers)]
        numbers[len(row.tokens) :] = PADDING
    return documents


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Copy a batch through pinned memory, so that the host goes on while the copy waits its turn."""
    if device.type != "cuda":
        return batch
    return batch.map(lambda tensor: tensor.pin_memory().to(device, non_blocking=True))
