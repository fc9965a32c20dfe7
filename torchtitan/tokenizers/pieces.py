"""Cuts long text for a tokenizer.json whose tokens can span words, or depend on where the text starts."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

import tokenizers

OVERLAP = 128  # characters: how far one token is taken to affect another
_WORD_END = re.compile(r"(?<=\S)\s")
_PLACES_TRIED = 32  # at the ends of words, and then anywhere
_NEUTRAL_LEADS = ("\n", ".", "0", "a")

Encode = Callable[[str], list[int]]


class OverlappingPiece(str):
    """Starts with a lead, usually the end of the piece before it. That gives the first `repeated` tokens."""

    repeated: int

    def __new__(cls, text: str, repeated: int = 0) -> "OverlappingPiece":
        piece = super().__new__(cls, text)
        piece.repeated = repeated
        return piece


def splits_at_words(backend: tokenizers.Tokenizer) -> bool:
    """Whether the text before and after a lone space or line break is sure to be encoded separately."""
    for token in backend.get_added_tokens_decoder().values():
        spans_words = re.search(r"\s\S|\S\s", token.content)
        if not token.special and (token.lstrip or token.rstrip or spans_words):
            return False

    def words(text: str) -> list[str]:
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    cuts = [
        cut
        for before, after in itertools.product(("one", "A", "1", ".", "日"), ("two", "B", "本"))
        for cut in ((before, f" {after}"), (f"{before}\n", after))
    ]
    return bool(backend.pre_tokenizer) and all(
        words(left + right) == words(left) + words(right) for left, right in cuts
    )


def overlapping_pieces(blocks: Iterable[str], encode: Encode, size: int) -> Iterator[str]:
    """Each cut is tried on the text around it first. The lead takes what a tokenizer puts before any text."""
    rest, lead, repeated = "", "", 0
    for block in blocks:
        text, start = rest + block, 0
        while len(lead) + len(text) - start > size:
            # Room for the lead and for a look past the cut, so that where blocks end changes nothing.
            end, next_lead = _find_cut(text, start + OVERLAP, start + size - 2 * OVERLAP, encode)
            yield OverlappingPiece(lead + text[start:end], repeated)
            start, lead, repeated = end, next_lead, len(encode(next_lead))
        rest = text[start:]
    yield OverlappingPiece(lead + rest, repeated)


def _find_cut(text: str, first: int, last: int, encode: Encode) -> tuple[int, str]:
    """The place, and a lead whose tokens the text after it leaves alone."""
    word_ends = [match.start() for match in _WORD_END.finditer(text, max(first, last - 4 * OVERLAP), last)]
    places = [*word_ends[::-1][:_PLACES_TRIED], *range(last, first, -1)[:_PLACES_TRIED]]
    exact = ((end, text[end - OVERLAP : end]) for end in places)
    # These keep the text, but can change a token or two.
    blind = ((last, lead) for lead in _NEUTRAL_LEADS)
    for end, lead in itertools.chain(exact, blind):
        tokens = encode(lead)
        if encode(lead + text[end : end + OVERLAP])[: len(tokens)] == tokens:
            return end, lead
    return last, ""
