"""Streaming whose order does not depend on the layout.

The data is dealt into a fixed number of lanes. Each has its own files and position and feeds one part
of the global batch, so a rank follows only the lanes of its rows, and any rank can take a lane over.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from torchtitan.config.schema import TrainingConfig
from torchtitan.data.files.documents import DocumentReader
from torchtitan.data.files.fields import as_token_ids
from torchtitan.data.order import shuffled
from torchtitan.data.row import Row
from torchtitan.data.sequences import RowPattern, Source, SourceRows
from torchtitan.data.streaming.hub_dataset import BlockReader, StreamedDataset
from torchtitan.data.streaming.lanes import Lanes
from torchtitan.data.tokens.tokenization import encode_document
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import logger

_FILES_FOR_EVEN_LANES = 8  # with this many files for each lane, one file more or less hardly matters


@dataclass(frozen=True)
class _LanePosition:
    """The token at which a lane's next sequence starts."""

    passes: int = 0
    block: int = 0
    before_block: Any = None  # the library's state; the shuffled block is read again from there
    document: int = 0
    offset: int = 0
    skipped: int = 0  # bad rows before this block


class Stream(Source):
    """A source that tokenizes a streamed dataset as it goes."""

    # Only a reader has these.
    _dealer: Lanes
    _rounds: dict[str, int]
    _places: dict[int, _LanePosition]  # of the lanes that it follows
    _readers: dict[int, Iterator[tuple[Row, _LanePosition]]]

    def __init__(
        self, streamed: StreamedDataset, tokenizer: Tokenizer, config: TrainingConfig, key: str, ids_below: int = 0
    ) -> None:
        """Where the rows are token ids, `ids_below` is the size of the model's vocabulary."""
        self.streamed, self.tokenizer, self.config, self.key = streamed, tokenizer, config, key
        self.ids_below = ids_below
        self.name, self.identity, self.files = streamed.name, streamed.identity(), streamed.open().num_shards
        self.lanes = config.stream_lanes
        # Where the files do not go round evenly, lanes share them and take documents in turn.
        is_even = self.files >= _FILES_FOR_EVEN_LANES * self.lanes
        self.file_groups = self.lanes if is_even else math.gcd(self.files, self.lanes)

    @property
    def settings(self) -> dict[str, int]:
        return {
            "training.stream_lanes": self.lanes,
            "training.stream_shuffle_documents": self.config.stream_shuffle_documents,
        }

    def reader(self, key: str, pattern: RowPattern, rows: range) -> "Stream":
        reader = copy.copy(self)
        reader.key, reader._dealer, reader._rounds, reader._readers = key, Lanes(self.lanes, pattern), {}, {}
        reader._places = dict.fromkeys(reader._dealer.feeding(rows), _LanePosition())
        return reader

    def sequences(self, draw: SourceRows) -> Iterator[tuple[int, Row]]:
        for row, lane in zip(draw.rows.tolist(), self._dealer.deal(draw, self._rounds), strict=True):
            if lane in self._places:
                if lane not in self._readers:
                    self._readers[lane] = self._sequences_of(lane)
                sequence, self._places[lane] = next(self._readers[lane])
                if row in draw.wanted:
                    yield row, sequence

    def _sequences_of(self, lane: int) -> Iterator[tuple[Row, _LanePosition]]:
        size, start = self.config.seq_len + 1, self._places[lane]
        parts: list[np.ndarray] = []
        missing, offset = size, start.offset
        for document, place in self._documents_of(lane, start):
            tokens = document if self.ids_below else encode_document(document, self.tokenizer)
            while len(tokens) - offset >= missing:
                parts.append(tokens[offset : offset + missing])
                offset += missing - 1  # its last token is the next sequence's first
                yield self._row(parts), replace(place, offset=offset)
                parts, missing = [], size
            parts.append(tokens[offset:])
            missing, offset = missing - len(parts[-1]), 0

    def _row(self, parts: list[np.ndarray]) -> Row:
        """Rows of ids need no BOS or EOS to tell their documents apart."""
        if not (self.ids_below and self.config.mask_documents):
            return Row(np.concatenate(parts))
        return Row(np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts))))

    def _documents_of(self, lane: int, place: _LanePosition) -> Iterator[tuple[Any, _LanePosition]]:
        reader = DocumentReader(self.streamed.config.text_field, self.config.skip_bad_documents)
        if self.ids_below:
            reader.accept = partial(as_token_ids, self.ids_below)
        reader.skipped, stride, empty_passes = place.skipped, self.lanes // self.file_groups, 0
        while empty_passes <= self.lanes:
            # Each pass takes the next share, so that short shares are not repeated more than long ones.
            turn, group = divmod((lane + place.passes) % self.lanes, self.file_groups)
            size = self.config.stream_shuffle_documents * stride
            blocks = BlockReader(self.streamed, self.file_groups, group, size, place.before_block)
            empty_passes += 1
            while rows := blocks.read():
                numbered = list(enumerate(rows, place.block * size + 1))[turn::stride]
                where = f"{self.name}, files {group + 1} of every {self.file_groups}, row"
                documents = list(filter(len, reader.documents(numbered, where)))
                key = f"{self.key}/{lane}/{place.passes}/{place.block}"
                order = shuffled(np.arange(len(documents)), max(1, len(documents)), key)
                for index in range(place.document, len(documents)):
                    empty_passes = 0
                    yield documents[order[index]], replace(place, document=index)
                place = _LanePosition(place.passes, place.block + 1, blocks.state, skipped=reader.skipped)
            place = _LanePosition(place.passes + 1, skipped=reader.skipped)
        cause = f" The first: {reader.first_skipped}." if reader.first_skipped else ""
        raise UserError(f"{self.name} has no usable document.{cause}")

    def describe(self) -> str:
        return f"streamed from {self.files:,} files in {self.lanes} lanes"

    def passes(self, turns: int, state: Mapping[str, Any]) -> str:
        places = [_LanePosition(**state[f"lane.{lane}"]) for lane in range(self.lanes)]
        done = [place.passes for place in places]
        skipped = sum(place.skipped for place in places)
        return f"{min(done)} to {max(done)} whole passes in its lanes" + f", {skipped:,} rows skipped" * bool(skipped)

    def state(self) -> dict[str, Any]:
        return {"rounds": dict(self._rounds)} | {f"lane.{lane}": vars(place) for lane, place in self._places.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._places = {lane: _LanePosition(**state[f"lane.{lane}"]) for lane in self._places}
        self._rounds, self._readers = dict(state.get("rounds", {})), {}
        if "rounds" not in state and not self._dealer.span_the_batch:
            logger.warning(
                f"{self.name}: a checkpoint of format 1 ties lanes to rows, which can be uneven in this mix. Each lane "
                "goes on from its place, and they now take even turns."
            )
