"""Finds document boundaries for training.mask_documents: from an index, from flags, or from BOS and EOS."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from torchtitan.data.files.discovery import format_paths
from torchtitan.data.sources import Row
from torchtitan.data.tokens.cache import FlaggedShard
from torchtitan.data.tokens.corpus import Corpus, FindDocumentStarts, TokenShard
from torchtitan.data.tokens.formats import TokenFile
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import logger


def enable_document_starts(corpus: Corpus, paths: Sequence[Path], tokenizer: Tokenizer | None) -> None:
    """Sets each shard's `find_document_starts`, so that the corpus's rows carry document ids.

    If no shard's format has boundaries of its own, none is set, and the batch finds them later from BOS and EOS.
    """
    bos_id, eos_id = _bos_and_eos(tokenizer)
    finders = [_finder_from_format(shard, tokenizer, corpus.vocab_size) for shard in corpus.shards]
    any_has_boundaries = any(finders)
    for shard, finder in zip(corpus.shards, finders, strict=True):
        if finder is None and tokenizer is None:
            raise UserError(
                f"training.mask_documents needs to know the token that marks documents in {shard.path}. Set "
                "model.tokenizer_path to the tokenizer that made it, which must fit in model.vocab_size."
            )
        if any_has_boundaries:
            shard.find_document_starts = finder or partial(_starts_after_eos, bos_id, eos_id, shard.length)

    if not any(_has_boundary(row, eos_id) for row in corpus.sample_rows()):
        marker = f"token {eos_id}, the EOS of the tokenizer ({tokenizer.name})" if tokenizer else "an EOS"
        logger.warning(
            f"training.mask_documents may have no effect on {format_paths(paths)}: no document ends within the "
            f"sampled tokens. A token file without an index must mark each document with {marker}, and a text file "
            "is a single document."
        )


def document_ends(tokens: np.ndarray, bos_id: int | None, eos_id: int | None) -> np.ndarray:
    """Whether each token ends a document. `tokens` is [..., seq_len]."""
    is_end = tokens == eos_id
    if bos_id == eos_id:
        # One token serves as both, so it comes in pairs. It is an EOS only if it follows text. At position 0 the
        # previous token is unknown, so it counts as an EOS only if a second one follows.
        first_is_bos = ~is_end[..., 1:2].any(axis=-1, keepdims=True)
        is_end &= ~np.concatenate([first_is_bos, is_end[..., :-1]], axis=-1)
    return is_end


def _bos_and_eos(tokenizer: Tokenizer | None) -> tuple[int | None, int | None]:
    return (tokenizer.bos_id, tokenizer.eos_id) if tokenizer else (None, None)


def _has_boundary(row: Row, eos_id: int | None) -> bool:
    if row.documents is None:
        return eos_id in row.tokens[:-1]
    return bool(row.documents[-1] > 0)


def _finder_from_format(shard: TokenShard, tokenizer: Tokenizer | None, vocab_size: int) -> FindDocumentStarts | None:
    """How the shard's format marks documents, or None if it has only the usual EOS after each."""
    if isinstance(shard, FlaggedShard):
        return shard.flags_of
    if not isinstance(shard, TokenFile):
        return None
    bos_id, eos_id = _bos_and_eos(tokenizer)
    if shard.index:
        return shard.index.document_start_mask
    if shard.row_length:
        return partial(_starts_after_eos, bos_id, eos_id, shard.row_length)
    if shard.default_start_token is None:
        return None
    has_no_tokenizer = tokenizer is None or tokenizer.name == "bytes"
    if has_no_tokenizer and shard.default_start_token < vocab_size:
        return partial(_starts_at_marker, None, shard.default_start_token)
    return partial(_starts_at_marker, bos_id, eos_id) if tokenizer else None


def _starts_at_marker(bos_id: int | None, eos_id: int | None, start: int, tokens: np.ndarray) -> np.ndarray:
    """llm.c starts a document with GPT-2's EOS or Llama's BOS. An EOS that precedes a BOS ends the previous one."""
    is_bos = tokens == bos_id
    precedes_bos = np.append(is_bos[1:], False)
    return is_bos | ((tokens == eos_id) & ~precedes_bos)


def _starts_after_eos(
    bos_id: int | None, eos_id: int | None, row_length: int, start: int, tokens: np.ndarray
) -> np.ndarray:
    """A document starts after each EOS, and at each multiple of `row_length` in the file."""
    is_start = np.append(False, document_ends(tokens, bos_id, eos_id)[:-1])
    is_start[-start % row_length :: row_length] = True
    return is_start
