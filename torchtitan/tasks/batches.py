"""Arranges the sequences of log-likelihood requests into batches, of the same shapes on all data-parallel ranks.

Sequences are sorted by length and padded on the right, so a causal model needs no attention mask. Requests with the
same input, such as the one-token choices of a question, share a row.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchtitan.batch import IGNORED_LABEL


class Request(NamedTuple):
    """Asks for the log-likelihood of the last `n_targets` tokens, given those before them."""

    tokens: np.ndarray
    n_targets: int


@dataclass(frozen=True)
class BatchShapes:
    """The shapes that a batch may have."""

    rows: int  # at the full length; a batch of shorter rows has more of them
    max_length: int
    length_multiple: int = 1
    max_shapes: int | None = None  # for compiled code, which each new shape recompiles

    def rows_at(self, length: int) -> int:
        return self.rows * (self.max_length // length)


class ScoringBatch(NamedTuple):
    inputs: np.ndarray  # [rows, length]
    slots: np.ndarray  # [rows, length]; a scored position's index in the next two arrays, or IGNORED_LABEL
    targets: np.ndarray  # [slots, choices]; the tokens to score at that position, padded with IGNORED_LABEL
    requests: np.ndarray  # [slots, choices]; the index of the request that each target belongs to


def make_batches(requests: Sequence[Request], shapes: BatchShapes, data_ranks: int) -> list[list[ScoringBatch]]:
    """Returns each data-parallel rank's batches. A rank that runs out of requests gets rows of padding."""
    by_input: dict[bytes, list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        by_input[request.tokens[:-1].tobytes()].append(index)
    rows = sorted(by_input.values(), key=lambda row: -len(requests[row[0]].tokens))
    lengths = _padded_lengths(np.array([len(requests[row[0]].tokens) - 1 for row in rows]), shapes)

    batches: list[list[ScoringBatch]] = [[] for _ in range(data_ranks)]
    for start, n_rows in _batch_starts_and_sizes(lengths, shapes, data_ranks):
        for rank in range(data_ranks):
            own_rows = rows[start + rank : start + n_rows * data_ranks : data_ranks]
            batches[rank].append(_fill_batch(requests, own_rows, (n_rows, int(lengths[start]))))
    return batches


def _padded_lengths(lengths: np.ndarray, shapes: BatchShapes) -> np.ndarray:
    lengths = np.minimum(lengths + -lengths % shapes.length_multiple, shapes.max_length)
    if shapes.max_shapes is None:
        return lengths
    # Start with the longest for all rows, and repeatedly add the length that saves the most padding.
    candidates, counts = np.unique(lengths, return_counts=True)
    padded = np.full_like(candidates, candidates[-1])
    for _ in range(shapes.max_shapes - 1):
        options = (np.where(candidates <= length, np.minimum(padded, length), padded) for length in candidates)
        padded = min(options, key=counts.dot)
    return padded[np.searchsorted(candidates, lengths)]


def _batch_starts_and_sizes(lengths: np.ndarray, shapes: BatchShapes, data_ranks: int) -> Iterator[tuple[int, int]]:
    """For each batch, the index of its first and longest row, and its number of rows on each rank."""
    start = 0
    while start < len(lengths):
        n_rows = shapes.rows_at(int(lengths[start]))
        if shapes.max_shapes is None:  # leave out the rows that would be over 20% padding
            similar = np.count_nonzero(lengths[start : start + n_rows * data_ranks] >= 0.8 * lengths[start])
            n_rows = -(-int(similar) // data_ranks)
        yield start, n_rows
        start += n_rows * data_ranks


def _fill_batch(requests: Sequence[Request], rows: Sequence[list[int]], shape: tuple[int, int]) -> ScoringBatch:
    """Each of `rows` lists the indices of the requests that share it."""
    slot_counts = [max(requests[index].n_targets for index in row) for row in rows]
    inputs = np.zeros(shape, np.int32)
    slots = np.full(shape, IGNORED_LABEL, np.int32)
    targets = np.full((sum(slot_counts), max(map(len, rows), default=1)), IGNORED_LABEL, np.int32)
    owners = np.zeros_like(targets)
    end = 0
    for row_index, (row, n_slots) in enumerate(zip(rows, slot_counts, strict=True)):
        shared_input = requests[row[0]].tokens[:-1]
        end += n_slots
        inputs[row_index, : len(shared_input)] = shared_input
        slots[row_index, len(shared_input) - n_slots : len(shared_input)] = range(end - n_slots, end)
        for choice, index in enumerate(row):
            tokens, n_targets = requests[index]
            targets[end - n_targets : end, choice] = tokens[-n_targets:]
            owners[end - n_targets : end, choice] = index
    return ScoringBatch(inputs, slots, targets, owners)
