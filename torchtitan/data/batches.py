"""Turns sequences of tokens into a batch on the device."""

from dataclasses import dataclass

import numpy as np
import torch

from torchtitan.batch import IGNORED_LABEL, Batch
from torchtitan.data.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Boundaries:
    """The tokens that tell where a document starts."""

    bos_id: int | None
    eos_id: int

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Boundaries":
        return Boundaries(tokenizer.bos_id, tokenizer.eos_id)

    def number_documents(self, inputs: torch.Tensor) -> torch.Tensor:
        is_end = inputs == self.eos_id
        if self.bos_id == self.eos_id:
            # One token in both roles comes in pairs: it ends a document only if text stands before it.
            is_end &= ~torch.cat([is_end[:, 1:2].logical_not(), is_end[:, :-1]], dim=1)
        return is_end.cumsum(1) - is_end.long()


def make_batch(sequences: np.ndarray, boundaries: Boundaries | None) -> Batch:
    """Inputs and labels from [rows, seq_len + 1] tokens, in which IGNORED_LABEL pads a short sequence."""
    tokens = torch.from_numpy(sequences)
    inputs = tokens[:, :-1].masked_fill(tokens[:, :-1] == IGNORED_LABEL, 0)
    documents = boundaries.number_documents(inputs) if boundaries else None
    return Batch(inputs, tokens[:, 1:].contiguous(), documents)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Copy a batch through pinned memory, so that the host goes on while the copy waits its turn."""
    if device.type != "cuda":
        return batch
    return batch.map(lambda tensor: tensor.pin_memory().to(device, non_blocking=True))
