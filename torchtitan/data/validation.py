"""This rank's batches of the validation data, in which every token that counts is a label once."""

import itertools
from collections.abc import Sequence

import numpy as np
from torch.utils.data import Dataset

from torchtitan.batch import Batch
from torchtitan.data.batches import Boundaries, make_batch
from torchtitan.data.chat.packing import PackedExamples
from torchtitan.data.row import Row
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.errors import JobError


class ValidationBatches(Dataset):
    """The batches by index. The last sequence and batches are padded, so that all ranks have equally many."""

    def __init__(
        self,
        corpora: Sequence[Corpus | PackedExamples],
        seq_len: int,
        rows: int,
        max_sequences: int | None,
        data_rank: int,
        data_ranks: int,
        boundaries: Boundaries | None,
    ) -> None:
        self.corpora, self.seq_len, self.rows = corpora, seq_len, rows
        self.data_rank, self.data_ranks = data_rank, data_ranks
        has_conversations = any(isinstance(corpus, PackedExamples) for corpus in corpora)
        self.boundaries = boundaries or (Boundaries() if has_conversations else None)
        counts = [
            each.count if isinstance(each, PackedExamples) else -(-(len(each) - 1) // seq_len) for each in corpora
        ]
        if max_sequences is not None and sum(counts) > max_sequences:
            # Each corpus keeps its share of the limit.
            ends = [0, *(end * max_sequences // sum(counts) for end in itertools.accumulate(counts))]
            counts = np.diff(ends).tolist()
        self.starts = [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return -(-self.starts[-1] // (self.rows * self.data_ranks))

    def __getitem__(self, index: int) -> Batch | JobError:
        first = (index * self.data_ranks + self.data_rank) * self.rows
        try:
            rows = [self._row(number) for number in range(first, first + self.rows)]
        except JobError as error:
            return error
        return make_batch(rows, self.seq_len, self.boundaries)

    def _row(self, number: int) -> Row:
        if number >= self.starts[-1]:
            return Row(np.empty(0, np.int64))
        which = int(np.searchsorted(self.starts, number, side="right")) - 1
        return self.corpora[which].row(number - self.starts[which], self.seq_len)
