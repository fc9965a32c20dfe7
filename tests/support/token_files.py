"""Writes documents of tokens as other frameworks do. Each function returns the path of the tokens."""

import struct
from pathlib import Path

import numpy as np


def _ends(documents):
    return np.cumsum([len(document) for document in documents], dtype="<i8")


def _joined(documents, dtype):
    return np.array([token for document in documents for token in document], dtype)


def headerless(path, documents, dtype="<u2"):
    _joined(documents, dtype).tofile(path)
    return Path(path)


def numpy(path, documents, dtype="<u2", shape=(-1,)):
    np.save(path, _joined(documents, dtype).reshape(shape))
    return Path(path)


def llm_c(path, documents, dtype="<u2"):
    tokens, header = _joined(documents, dtype), np.zeros(256, "<i4")
    header[:3] = *{"<u2": (20240520, 1), "<u4": (20240801, 7)}[dtype], len(tokens)
    Path(path).write_bytes(header.tobytes() + tokens.tobytes())
    return Path(path)


def megatron(path, documents, dtype="<u2", sentence=10**9):
    """A document is cut into sequences of at most `sentence` tokens."""
    cut = [[one[start : start + sentence] for start in range(0, len(one), sentence)] for one in documents]
    sequences = [sequence for document in cut for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (_ends(sequences) - lengths) * np.dtype(dtype).itemsize
    code = {"u1": 1, "<i2": 3, "<i4": 4, "<i8": 5, "<u2": 8}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(documents) + 1)
    columns = (lengths, offsets, np.append(0, _ends(cut)))
    Path(path).with_suffix(".idx").write_bytes(header + b"".join(column.tobytes() for column in columns))
    return headerless(path, documents, dtype)


def datatrove(path, documents, dtype="<u2", index=True, metadata=True):
    if index:
        _ends(documents).tofile(f"{path}.index")
    if metadata:
        Path(f"{path}.metadata").write_text(f"gpt2|{np.dtype(dtype).itemsize}\n{sum(map(len, documents))}\n1 kT")
    return headerless(path, documents, dtype)
