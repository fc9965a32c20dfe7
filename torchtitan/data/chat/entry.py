"""Conversations in the token cache.

An entry holds the examples' tokens end to end, flagged where they are trained on; then three words for each example:
its tokens, those trained on, and 1 if it is its conversation's first; and last the number of examples.
"""

import itertools
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.data.chat.template import ChatTemplate, Example
from torchtitan.data.files.conversations import BadConversation, Conversation
from torchtitan.data.files.documents import DocumentReader
from torchtitan.data.files.fields import Content, misplaced
from torchtitan.data.files.json_rows import BrokenRow
from torchtitan.data.tokens.cache import CacheEntry, ReadSource
from torchtitan.data.tokens.flagged import WORD, FlaggedShard, with_flags

_VERSION = 1
_BATCH_CONVERSATIONS = 128


class ConversationsEntry(CacheEntry):
    dtype, shard_type = WORD, FlaggedShard

    def __init__(
        self, folder: Path, template: ChatTemplate, reader: DocumentReader, source: Any, read: ReadSource
    ) -> None:
        super().__init__(folder, ["conversations", _VERSION, template.fingerprint], reader, source, read, None)
        self.template, self.accept = template, self._examples

    def _examples(self, content: Content) -> list[Example] | BrokenRow:
        if not isinstance(content, Conversation):
            return misplaced(content, "conversations")
        try:
            return self.template.examples(content)
        except BadConversation as error:
            return BrokenRow(str(error))
        except RecursionError:
            return BrokenRow("the row is nested too deeply")

    def _encode(self, documents: Iterable[Any]) -> Iterator[np.ndarray | Path]:
        index = array("I")
        for are_paths, group in itertools.groupby(documents, lambda item: isinstance(item, Path)):
            if are_paths:
                yield from group
                continue
            while batch := list(itertools.islice(group, _BATCH_CONVERSATIONS)):
                encoded = self.template.encode([example for examples in batch for example in examples])
                places = (place for examples in batch for place in range(len(examples)))
                for place, (tokens, is_trained) in zip(places, encoded, strict=True):
                    index.extend((len(tokens), int(is_trained.sum()), place == 0))
                    yield with_flags(tokens, is_trained)
        if index:
            yield np.array([*index, len(index) // 3], WORD)


def read_index(shard: FlaggedShard) -> np.ndarray:
    """The three words of each example, [examples, 3]."""
    end = shard.length - 1
    count = int(shard.words(end, end + 1)[0])
    return shard.words(end - 3 * count, end).reshape(-1, 3).astype(np.int64)
