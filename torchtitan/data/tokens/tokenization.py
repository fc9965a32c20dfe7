"""Documents to one sequence of tokens, on all cores and in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from torchtitan.data.files.documents import Document
from torchtitan.distributed.ranks import usable_cores
from torchtitan.tokenizers.base import Tokenizer

_BATCH_CHARACTERS = 1 << 19
_Batch = list[str | int]  # pieces of text, and the tokens that mark where documents start and end


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")


def encode_document(document: Document, tokenizer: Tokenizer) -> np.ndarray:
    batches = _batches([document], tokenizer)
    return np.concatenate([_encode(batch, tokenizer) for batch in batches if not isinstance(batch, Path)])


def encode_documents(documents: Iterable[Document | Path], tokenizer: Tokenizer) -> Iterator[np.ndarray | Path]:
    """Tokenize in threads, which are enough as both tokenizer libraries release the interpreter's lock.

    A path among the documents comes out at the same place among the tokens.
    """
    cores = usable_cores()
    pending: deque[Future[np.ndarray] | Path] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for batch in _batches(documents, tokenizer):
            pending.append(batch if isinstance(batch, Path) else pool.submit(_encode, batch, tokenizer))
            if len(pending) > 2 * cores:
                yield _result(pending.popleft())
        yield from map(_result, pending)


def _result(work: Future[np.ndarray] | Path) -> np.ndarray | Path:
    return work if isinstance(work, Path) else work.result()


def _batches(documents: Iterable[Document | Path], tokenizer: Tokenizer) -> Iterator[_Batch | Path]:
    batch: _Batch = []
    size = 0
    for document in documents:
        if isinstance(document, Path):
            yield from (batch, document) if batch else (document,)
            batch, size = [], 0
            continue
        if tokenizer.bos_id is not None:
            batch.append(tokenizer.bos_id)
        for piece in tokenizer.cut(document):
            batch.append(piece)
            size += len(piece) + 16  # so that empty documents fill a batch too
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        batch.append(tokenizer.eos_id)
    if batch:
        yield batch


def _encode(batch: _Batch, tokenizer: Tokenizer) -> np.ndarray:
    dtype = token_dtype(tokenizer)
    encoded = iter(tokenizer.encode_pieces([item for item in batch if isinstance(item, str)]))
    markers = {item: np.array([item], dtype) for item in (tokenizer.bos_id, tokenizer.eos_id) if item is not None}
    arrays = [next(encoded) if isinstance(item, str) else markers[item] for item in batch]
    return np.concatenate(arrays, dtype=dtype, casting="unsafe")
