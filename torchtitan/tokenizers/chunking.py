"""Splits long documents into chunks that encode to the same tokens as the whole document.

Chunks of bounded size keep the tokenizer's memory constant and its time linear in the length of a document. Most
tokenizers split text into words first, so a chunk can end at any word boundary. The others get overlapping chunks.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

CHUNK_CHARACTERS = 1 << 15
OVERLAP = 128  # in characters: the assumed limit on how far one token can affect another

# Pre-tokenizers split before a single space that precedes a word, and after a single line break.
_UP_TO_LAST_SPACE = re.compile(r".*\S(?= [^\W\d_])", re.DOTALL)
_UP_TO_LAST_LINE_BREAK = re.compile(r".*\S\n(?=[^\W\d_])", re.DOTALL)
_WORD_END = re.compile(r"(?<=\S)\s")
_SPLITS_TRIED = 32  # this many at word ends, and then as many at any position
_FALLBACK_PREFIXES = ("\n", ".", "0", "a")

Encode = Callable[[str], list[int]]


def word_boundary_chunks(blocks: Iterable[str], adds_prefix_space: Callable[[], bool]) -> Iterator[str]:
    """Splits at word boundaries. If the tokenizer adds a space before each chunk, the space at a split is dropped.

    A stretch of CHUNK_CHARACTERS without a word boundary is split at its end, which can change a token or two there.
    """
    rest = ""
    for block in blocks:
        text = rest + block
        start = 0
        while len(text) - start > CHUNK_CHARACTERS:
            limit = start + CHUNK_CHARACTERS
            match = _UP_TO_LAST_SPACE.match(text, start, limit) or _UP_TO_LAST_LINE_BREAK.match(text, start, limit)
            end = match.end() if match else limit
            yield text[start:end]
            start = end + 1 if text[end] == " " and adds_prefix_space() else end
        rest = text[start:]
    yield rest


class OverlappingChunk(str):
    """A chunk that starts with a prefix, usually the end of the previous chunk. The prefix's tokens must be dropped."""

    prefix_tokens: int

    def __new__(cls, text: str, prefix_tokens: int = 0) -> "OverlappingChunk":
        chunk = super().__new__(cls, text)
        chunk.prefix_tokens = prefix_tokens
        return chunk


def overlapping_chunks(blocks: Iterable[str], encode: Encode) -> Iterator[str]:
    """Splits text for a tokenizer whose tokens can span words, or depend on where the text starts.

    Each split is first tested by encoding the text around it. The prefix of the next chunk absorbs anything that the
    tokenizer adds at the start of a text.
    """
    rest = prefix = ""
    prefix_tokens = 0
    for block in blocks:
        text = rest + block
        start = 0
        while len(prefix) + len(text) - start > CHUNK_CHARACTERS:
            # Leave room for the prefix and for testing past the split, so the split does not depend on the blocks.
            last = start + CHUNK_CHARACTERS - 2 * OVERLAP
            end, next_prefix = _find_split(text, start + OVERLAP, last, encode)
            yield OverlappingChunk(prefix + text[start:end], prefix_tokens)
            start = end
            prefix = next_prefix
            prefix_tokens = len(encode(prefix))
        rest = text[start:]
    yield OverlappingChunk(prefix + rest, prefix_tokens)


def _find_split(text: str, first: int, last: int, encode: Encode) -> tuple[int, str]:
    """Returns a position from `first` to `last`, and a prefix whose tokens do not merge with the text after it."""
    word_ends = [match.start() for match in _WORD_END.finditer(text, max(first, last - 4 * OVERLAP), last)]
    positions = [*word_ends[::-1][:_SPLITS_TRIED], *range(last, first, -1)[:_SPLITS_TRIED]]
    exact = ((end, text[end - OVERLAP : end]) for end in positions)
    # A fallback preserves the text, but can change a token or two at the split.
    fallbacks = ((last, prefix) for prefix in _FALLBACK_PREFIXES)
    for end, prefix in itertools.chain(exact, fallbacks):
        tokens = encode(prefix)
        if encode(prefix + text[end : end + OVERLAP])[: len(tokens)] == tokens:
            return end, prefix
    return last, ""
