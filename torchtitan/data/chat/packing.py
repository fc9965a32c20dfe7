"""Packs tokenized conversations into samples, without splitting any.

An *example* is one rendered conversation, or one answer if the chat template rewrites earlier turns. The packing
depends only on the data and seq_len, so it is the same in every layout.
"""

import bisect
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchtitan.data.order import shuffled
from torchtitan.data.sources import Row
from torchtitan.data.tokens.cache import FlaggedShard
from torchtitan.data.tokens.corpus import TokenShard
from torchtitan.errors import UserError

_PACKING_VERSION = 1  # in the digest, because a saved data position is only valid for the same packing
_EXAMPLE_DTYPE = np.dtype(
    [
        ("shard", np.int64),
        ("start", np.int64),  # the offset of its first token in the shard
        ("length", np.int64),
        ("target_tokens", np.int64),  # how many of its tokens are trained on
        ("is_first", np.int64),  # whether it is the first example of its conversation
    ]
)


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Best-fit-decreasing bin packing. Returns the bin of each item.

    Items are placed from the longest to the shortest, each in the bin where it leaves the least free space.
    """
    # Break ties at random, because neighbouring examples in a file are often similar.
    permutation = shuffled(np.arange(len(lengths)), max(1, len(lengths)), "ties")
    longest_first = permutation[np.argsort(-lengths[permutation], kind="stable")]
    bins_by_free_space: dict[int, list[int]] = defaultdict(list)
    free_spaces: list[int] = []  # the sorted keys of bins_by_free_space that have a bin
    chosen_bins = []
    num_bins = 0
    for length in lengths[longest_first].tolist():
        index = bisect.bisect_left(free_spaces, length)
        if index == len(free_spaces):
            chosen = num_bins
            free_space = capacity
            num_bins += 1
        else:
            free_space = free_spaces[index]
            chosen = bins_by_free_space[free_space].pop()
            if not bins_by_free_space[free_space]:
                del free_spaces[index]
        remaining = free_space - length
        if not bins_by_free_space[remaining]:
            bisect.insort(free_spaces, remaining)
        bins_by_free_space[remaining].append(chosen)
        chosen_bins.append(chosen)
    # Shuffle the bins, because validation.steps takes the first ones, and they must be a fair sample.
    bins = np.empty(len(lengths), np.int64)
    bins[longest_first] = shuffled(np.array(chosen_bins, np.int64), max(1, num_bins), "rows")
    return bins


class Examples:
    """The examples in some entries of the token cache, or a contiguous range of them, before packing."""

    def __init__(self, shards: Sequence[FlaggedShard], table: np.ndarray) -> None:
        self.shards = shards
        self.table = table  # [examples] of _EXAMPLE_DTYPE

    @staticmethod
    def of(shards: Sequence[TokenShard]) -> "Examples":
        flagged = [shard for shard in shards if isinstance(shard, FlaggedShard)]
        tables = [np.empty(0, _EXAMPLE_DTYPE)]
        for shard_index, shard in enumerate(flagged):
            lengths, target_tokens, is_first = shard.example_index().T
            starts = lengths.cumsum() - lengths
            columns = [np.full(len(lengths), shard_index), starts, lengths, target_tokens, is_first]
            tables.append(np.stack(columns, axis=1).view(_EXAMPLE_DTYPE)[:, 0])
        return Examples(flagged, np.concatenate(tables))

    def __len__(self) -> int:
        """The number of tokens."""
        return int(self.table["length"].sum())

    @property
    def digest(self) -> str:
        content = [_PACKING_VERSION, [shard.digest for shard in self.shards], len(self.table)]
        return hashlib.sha256(repr(content).encode()).hexdigest()[:32]

    def split(self, last_share: float) -> tuple["Examples", "Examples"]:
        """Splits off the last share of the conversations. A conversation's examples stay together."""
        starts = [*np.flatnonzero(self.table["is_first"]).tolist(), len(self.table)]
        num_conversations = len(starts) - 1
        cut = starts[num_conversations - round(num_conversations * last_share)]
        return Examples(self.shards, self.table[:cut]), Examples(self.shards, self.table[cut:])

    def packed(self, seq_len: int, name: str, section: str) -> "PackedExamples":
        """Drops the examples that are too long or have no target tokens, and packs the others.

        `name` is the dataset's name, and `section` is "training" or "validation".
        """
        lengths = self.table["length"]
        has_no_targets = self.table["target_tokens"] == 0
        is_too_long = (lengths > seq_len + 1) & ~has_no_targets
        reasons = []
        if is_too_long.any():
            longest = lengths[is_too_long].max()
            reasons.append(
                f"{is_too_long.sum():,} too long for {section}.seq_len = {seq_len:,} (up to {longest:,} tokens)"
            )
        if has_no_targets.any():
            reasons.append(
                f"{has_no_targets.sum():,} with nothing to train on (no assistant turn, a false 'label' or 'kto_tag', "
                "or a weight of 0 on every answer)"
            )
        kept = self.table[~(is_too_long | has_no_targets)]
        if reasons and not len(kept):
            raise UserError(f"{name} has no example for {section}: {' and '.join(reasons)}.")
        return PackedExamples(self.shards, kept, seq_len, self.digest, len(self.table), reasons)


class PackedExamples:
    """A `RowDataset` of samples with at most seq_len + 1 tokens, in which each example is a separate document."""

    has_conversations = True
    is_remote = False

    def __init__(
        self,
        shards: Sequence[FlaggedShard],
        table: np.ndarray,
        seq_len: int,
        digest: str,
        num_examples_before_dropping: int,
        dropped: list[str],
    ) -> None:
        self.num_examples_before_dropping = num_examples_before_dropping
        self.dropped = dropped  # a count and a reason for each kind of example that was dropped
        self.target_tokens = int(table["target_tokens"].sum())
        self.shards = shards
        self.seq_len = seq_len
        self.digest = digest
        sample_of_example = best_fit(table["length"], seq_len + 1)
        self.table = table[np.argsort(sample_of_example, kind="stable")]  # [examples], grouped by sample
        self._starts = np.concatenate([[0], np.bincount(sample_of_example).cumsum()])  # [samples + 1], into the table
        self.count = len(self._starts) - 1

    def __len__(self) -> int:
        """The number of tokens."""
        return int(self.table["length"].sum())

    def count_rows(self, seq_len: int, *, drop_last: bool) -> int:
        """Packed samples are padded, so there is none to drop."""
        return self.count

    def describe(self, seq_len: int) -> str:
        input_tokens = np.add.reduceat(self.table["length"], self._starts[:-1]).clip(max=seq_len)  # [samples]
        padding = 1 - input_tokens.mean() / seq_len
        return (
            f"{len(self.table):,} examples of {len(self):,} tokens, {self.target_tokens:,} "
            f"({self.target_tokens / len(self):.0%}) of them trained on, "
            f"in {self.count:,} sequences with {padding:.1%} padding"
        )

    def row(self, index: int, seq_len: int) -> Row:
        examples = [shard.read_flagged(start, stop) for shard, start, stop in self._spans(index, seq_len)]
        token_arrays, loss_masks = zip(*examples, strict=True)
        documents = np.repeat(np.arange(len(examples)), [len(tokens) for tokens in token_arrays])
        return Row(np.concatenate(token_arrays), documents, np.concatenate(loss_masks), self.files(index, seq_len))

    def files(self, index: int, seq_len: int) -> list[Path]:
        """The user's files that this sample came from."""
        paths = (path for shard, start, stop in self._spans(index, seq_len) for path in shard.files(start, stop))
        return list(dict.fromkeys(paths))

    def _spans(self, index: int, seq_len: int) -> list[tuple[FlaggedShard, int, int]]:
        """The shard, start and stop of each example in a sample."""
        assert seq_len == self.seq_len, "the examples were packed for another seq_len"
        examples = self.table[self._starts[index] : self._starts[index + 1]].tolist()
        return [(self.shards[shard], start, start + length) for shard, start, length, *_ in examples]
