"""From samples to batches: collation, the validation batches, and the worker processes that read ahead."""

import itertools
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from torchtitan.batch import IGNORED_LABEL, PADDING, Batch
from torchtitan.config.schema import DataLoaderConfig
from torchtitan.data.read_ahead import BATCHES_AHEAD, ReadAhead
from torchtitan.data.sources import Row, RowDataset
from torchtitan.data.tokens.document_starts import document_ends
from torchtitan.distributed.signals import shield_worker_from_signals
from torchtitan.errors import JobError
from torchtitan.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Boundaries:
    """The special tokens that separate documents, for the document mask. Without them, a row is one document."""

    bos_id: int | None = None
    eos_id: int | None = None

    @staticmethod
    def of(tokenizer: Tokenizer | None) -> "Boundaries":
        return Boundaries(tokenizer.bos_id, tokenizer.eos_id) if tokenizer else Boundaries()

    def document_ids(self, inputs: torch.Tensor) -> torch.Tensor:
        """Numbers the documents in each row from 0. Both tensors are [rows, seq_len]."""
        if self.eos_id is None:
            return torch.zeros_like(inputs)
        is_end = torch.from_numpy(document_ends(inputs.numpy(), self.bos_id, self.eos_id))
        return is_end.cumsum(1) - is_end.long()


def boundaries_for(boundaries: Boundaries | None, *, has_conversations: bool) -> Boundaries | None:
    """Packed conversations must never attend to one another, so they need a mask even without `mask_documents`."""
    return boundaries or (Boundaries() if has_conversations else None)


def collate(rows: Sequence[Row], seq_len: int, boundaries: Boundaries | None) -> Batch:
    """Stacks samples into inputs and shifted labels, and pads the short ones.

    `boundaries` alone decides whether the batch has document ids, so that all batches of a run have the same fields.
    """
    inputs = np.zeros((len(rows), seq_len), np.int64)
    labels = np.full((len(rows), seq_len), IGNORED_LABEL, np.int64)
    for index, row in enumerate(rows):
        targets = row.tokens[1:]
        inputs[index, : len(row.tokens)] = row.tokens[:seq_len]
        labels[index, : len(targets)] = targets
        if row.trained is not None:
            labels[index, np.flatnonzero(~row.trained[1:])] = IGNORED_LABEL
    documents = _document_ids(rows, torch.from_numpy(inputs), boundaries) if boundaries else None
    return Batch(torch.from_numpy(inputs), torch.from_numpy(labels), documents, labels != IGNORED_LABEL)


def _document_ids(rows: Sequence[Row], inputs: torch.Tensor, boundaries: Boundaries) -> torch.Tensor:
    """A sample's own document numbers take precedence over those derived from its special tokens."""
    documents = boundaries.document_ids(inputs)  # [rows, seq_len]
    for ids, row in zip(documents.numpy(), rows, strict=True):
        if row.documents is not None:
            ids[: len(row.documents)] = row.documents[: len(ids)]
        ids[len(row.tokens) :] = PADDING
    return documents


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Copies through pinned memory, so that the host does not block while the copy is queued on the device."""
    if device.type != "cuda":
        return batch
    return batch.map(lambda tensor: tensor.pin_memory().to(device, non_blocking=True))


class ValidationBatches(Dataset):
    """This rank's validation batches, of `rows` samples each. Over all ranks, every target token appears once.

    The last sample and the last batches are padded, so that all ranks run the same number of batches.
    """

    def __init__(
        self,
        corpora: Sequence[RowDataset],
        seq_len: int,
        rows: int,
        max_sequences: int | None,
        data_rank: int,
        data_ranks: int,
        boundaries: Boundaries | None,
    ) -> None:
        self.corpora = corpora
        self.seq_len = seq_len
        self.rows = rows
        self.data_rank = data_rank
        self.data_ranks = data_ranks
        self._is_remote = any(corpus.is_remote for corpus in corpora)
        self._read_ahead: ReadAhead[Row] | None = None  # created at the first batch, by the worker if there is one
        has_conversations = any(corpus.has_conversations for corpus in corpora)
        self.boundaries = boundaries_for(boundaries, has_conversations=has_conversations)
        # The index of each corpus's first sample, and then the total.
        self.starts = [0, *itertools.accumulate(corpus.count_rows(seq_len, drop_last=False) for corpus in corpora)]
        total = self.starts[-1]
        if max_sequences is not None and total > max_sequences:
            # Shorten all corpora by the same factor, so that each keeps its share.
            self.starts = [start * max_sequences // total for start in self.starts]

    def __len__(self) -> int:
        return -(-self.starts[-1] // (self.rows * self.data_ranks))

    def __getitem__(self, index: int) -> Batch | JobError:
        try:
            rows = self._take_remote(index) if self._is_remote else list(map(self._sample, self._indices(index)))
        except JobError as error:
            return error  # Workers raises it in the main process
        return collate(rows, self.seq_len, self.boundaries)

    def _indices(self, batch: int) -> range:
        first_sample = (batch * self.data_ranks + self.data_rank) * self.rows
        return range(first_sample, first_sample + self.rows)

    def _take_remote(self, batch: int) -> list[Row]:
        self._read_ahead = self._read_ahead or ReadAhead(self._sample)
        worker = get_worker_info()
        stride = worker.num_workers if worker else 1  # workers take the batches in turn
        upcoming = range(batch + stride, len(self), stride)[:BATCHES_AHEAD]
        return self._read_ahead.take(self._indices(batch), itertools.chain(*map(self._indices, upcoming)))

    def _sample(self, index: int) -> Row:
        if index >= self.starts[-1]:
            return Row(np.empty(0, np.int64))  # only padding
        corpus_index = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.corpora[corpus_index].row(index - self.starts[corpus_index], self.seq_len)


class Workers:
    """Iterates over a dataset in config.num_workers worker processes, or in this process if that is 0.

    The dataset may return a JobError as an item, which is then raised here. If a worker raised it, the DataLoader would
    add the worker's traceback to a message that is meant for the user.
    """

    def __init__(self, dataset: Dataset, config: DataLoaderConfig, device: torch.device) -> None:
        self.dataset = dataset
        self.config = config
        self.device = device
        self._persistent_loader = self._make_loader() if config.persistent_workers else None

    def _make_loader(self) -> StatefulDataLoader:
        config = self.config
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*set_vital.*")  # torchdata calls it, and torch has deprecated it
            return StatefulDataLoader(
                self.dataset,
                batch_size=None,
                collate_fn=_identity,
                num_workers=config.num_workers,
                worker_init_fn=shield_worker_from_signals,
                persistent_workers=config.persistent_workers and config.num_workers > 0,
                prefetch_factor=config.prefetch_factor if config.num_workers else None,
                pin_memory=config.pin_memory and self.device.type == "cuda",
                snapshot_every_n_steps=None,  # its snapshots depend on the number of workers, so we save our own state
                generator=torch.Generator(),
            )

    def __iter__(self) -> Generator[Any, None, None]:
        # A temporary DataLoader is not assigned to a variable, so that its workers exit when the loop does, even on an
        # error.
        for item in self._make_loader() if self._persistent_loader is None else self._persistent_loader:
            if isinstance(item, JobError):
                raise item
            yield item


def _identity(item: Any) -> Any:
    return item
