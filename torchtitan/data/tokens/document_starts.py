"""Tells each shard of a corpus how to find its documents, for training.mask_documents."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from torchtitan.data.files.discovery import listed
from torchtitan.data.tokens.corpus import Corpus, FindStarts, TokenShard
from torchtitan.data.tokens.flagged import FlaggedShard
from torchtitan.data.tokens.formats import TokenFile
from torchtitan.errors import UserError
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import logger


def mark_documents(corpus: Corpus, paths: Sequence[Path], tokenizer: Tokenizer | None) -> None:
    """Where no file has boundaries of its own, documents are left to the batch, which goes by BOS and EOS."""
    bos_id, eos_id = (tokenizer.bos_id, tokenizer.eos_id) if tokenizer else (None, None)
    own = [_own_starts(shard, tokenizer, corpus.vocab_size) for shard in corpus.shards]
    for shard, find_starts in zip(corpus.shards, own, strict=True):
        if find_starts is None and tokenizer is None:
            raise UserError(
                f"training.mask_documents needs to know the token that marks documents in {shard.path}. Set "
                "model.tokenizer_path to the tokenizer that made it, which must fit in model.vocab_size."
            )
        if any(own):
            shard.find_starts = find_starts or partial(_after_ends, bos_id, eos_id, shard.length)
    rows = corpus.samples()
    if not any(eos_id in row.tokens[:-1] if row.documents is None else row.documents[-1] for row in rows):
        marker = f"token {eos_id}, the EOS of the tokenizer ({tokenizer.name})" if tokenizer else "an EOS"
        logger.warning(
            f"training.mask_documents may have no effect on {listed(paths)}: no document ends within the tokens "
            f"sampled. Token files with no index must mark each with {marker}, and a text file is one document."
        )


def _own_starts(shard: TokenShard, tokenizer: Tokenizer | None, vocab_size: int) -> FindStarts | None:
    if isinstance(shard, FlaggedShard):
        return shard.flags_of
    if not isinstance(shard, TokenFile):
        return None
    bos_id, eos_id = (tokenizer.bos_id, tokenizer.eos_id) if tokenizer else (None, None)
    if shard.index:
        return shard.index.starts_among
    if shard.width:
        return partial(_after_ends, bos_id, eos_id, shard.width)
    if shard.usual_first_token is None:
        return None
    if (tokenizer is None or tokenizer.name == "bytes") and shard.usual_first_token < vocab_size:
        return partial(_at_markers, None, shard.usual_first_token)
    return partial(_at_markers, bos_id, eos_id) if tokenizer else None


def _at_markers(bos_id: int | None, eos_id: int | None, start: int, tokens: np.ndarray) -> np.ndarray:
    """llm.c's documents start with GPT-2's EOS or Llama's BOS. An EOS before a BOS still ends the one before."""
    is_bos = tokens == bos_id
    return is_bos | ((tokens == eos_id) & ~np.append(is_bos[1:], False))


def _after_ends(bos_id: int | None, eos_id: int | None, width: int, start: int, tokens: np.ndarray) -> np.ndarray:
    """A document starts after each EOS, and with each row of this width."""
    begins = np.append(False, document_ends(tokens, bos_id, eos_id)[:-1])
    begins[-start % width :: width] = True
    return begins


def document_ends(tokens: np.ndarray, bos_id: int | None, eos_id: int | None) -> np.ndarray:
    """Which tokens end a document, along the last axis."""
    is_end = tokens == eos_id
    if bos_id == eos_id:
        # One token in both roles comes in pairs: it ends a document only if text stands before it.
        first_is_bos = ~is_end[..., 1:2].any(axis=-1, keepdims=True)
        is_end &= ~np.concatenate([first_is_bos, is_end[..., :-1]], axis=-1)
    return is_end
