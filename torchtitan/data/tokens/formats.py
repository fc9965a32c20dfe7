"""Reads the headers of token files: NumPy's, Megatron's, llm.c's and datatrove's. Other files are bare tokens."""

import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.data.files.discovery import NUMPY_MAGIC, is_compressed
from torchtitan.data.tokens.corpus import FileStamp, TokenShard
from torchtitan.data.tokens.indexes import MEGATRON_HEADER, DatatroveIndex, DocumentIndex, MegatronIndex
from torchtitan.errors import UserError
from torchtitan.utils.files import refuse_lfs_pointer

_MEGATRON_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_HEADER_BYTES = 1024
# By magic number: the version, the type, and the token before each document in GPT-2's and Llama 3's vocabularies.
_LLM_C = {20240520: (1, "<u2", 50256), 20240801: (7, "<u4", 128000)}


@dataclass
class TokenFile(TokenShard):
    """A token file of the user's, with what its format says about documents."""

    index: DocumentIndex | None = None
    width: int = 0  # of the rows of a two-dimensional array
    usual_first_token: int | None = None  # of a document, where the format puts the marker first

    @property
    def identity(self) -> tuple[Any, ...]:
        return (*super().identity, *filter(None, [self.width, self.index and self.index.digest]))


def token_header(path: Path, token_dtype: str | None = None, section: str = "training") -> TokenFile:
    """The file with no digest yet. `token_dtype` is the key of that `section`."""
    if is_compressed(path):
        raise UserError(f"{path} is compressed, and token files are read in place. Unpack it.")
    key = f"{section}.token_dtype"
    try:
        refuse_lfs_pointer(path)
        stamp = FileStamp.of(path.stat())
        file = _described(path, stamp.size, token_dtype) or _bare(path, stamp.size, token_dtype, key)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    stored, file.stamp = np.dtype(file.dtype).name, stamp
    if token_dtype not in (None, stored):
        raise UserError(f"{key} is {token_dtype}, but {path} is marked as {stored}. Correct the key, or unset it.")
    if file.size_in_bytes != stamp.size:
        raise UserError(
            f"{path} has {stamp.size:,} bytes, but {file.index.path.name if file.index else 'its header'} describes "
            f"{file.length:,} {stored} tokens, which makes {file.size_in_bytes:,}. Copy it, or make it, again."
        )
    return file


def _described(path: Path, size: int, token_dtype: str | None) -> TokenFile | None:
    """The file as a header or a file beside it describes it."""
    suffix, head = path.suffix.lower(), _bytes_of(path, 0, 12)
    if head.startswith(NUMPY_MAGIC):
        return _numpy(path)
    if suffix == ".bin" and os.path.lexists(index := path.with_suffix(".idx")):
        return _megatron(path, index)
    magic, version, length = struct.unpack("<3I", head.ljust(12, b"\0"))
    if magic in _LLM_C:
        known, dtype, first_token = _LLM_C[magic]
        if version != known:
            raise UserError(f"{path} has an llm.c header of version {version}, and only version {known} is known.")
        return TokenFile(path, dtype, length, offset=_LLM_C_HEADER_BYTES, usual_first_token=first_token)
    return _datatrove(path, size, token_dtype) if suffix == ".ds" else None


def _bytes_of(path: Path, start: int, count: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        return file.read(count)


def _integer_of(path: Path, start: int, count: int) -> int:
    return int.from_bytes(_bytes_of(path, start, count), "little")


def _bare(path: Path, size: int, token_dtype: str | None, key: str) -> TokenFile:
    if size == 0:
        raise UserError(f"{path} is empty.")
    if token_dtype is None:
        megatron = f" If Megatron made it, put {path.stem}.idx beside it." * (path.suffix == ".bin")
        raise UserError(
            f"{path} has no header to say what type its tokens are. Set {key} to uint16 or uint32 (in a mix, in the "
            f"source's table). nanoGPT writes uint16, and a vocabulary over 65,536 needs uint32.{megatron}"
        )
    file = _whole(path, size, np.dtype(token_dtype).itemsize)
    file.is_bare = True
    return file


def _whole(path: Path, size: int, token_bytes: int) -> TokenFile:
    if size % token_bytes:
        raise UserError(f"{path} has {size:,} bytes, which is no whole number of {token_bytes}-byte tokens.")
    return TokenFile(path, f"<u{token_bytes}", size // token_bytes)


def _numpy(path: Path) -> TokenFile:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} cannot be mapped as a plain, whole .npy file: {error}") from None
    if array.ndim not in (1, 2) or array.dtype.kind not in "iu":
        raise UserError(f"{path} must hold integers in one or two dimensions, not {array.dtype} of {array.shape}.")
    if not array.flags.c_contiguous:
        raise UserError(f"{path} is stored by columns. Save it again as numpy.ascontiguousarray(tokens).")
    width = array.shape[1] if array.ndim == 2 and min(array.shape) > 1 else 0
    return TokenFile(path, array.dtype.str, array.size, offset=array.offset, width=width)


def _megatron(path: Path, index: Path) -> TokenFile:
    refuse_lfs_pointer(index)
    stamp, head = FileStamp.of(index.stat()), _bytes_of(index, 0, MEGATRON_HEADER.size)
    magic, version, code, sequences, documents = MEGATRON_HEADER.unpack(head.ljust(MEGATRON_HEADER.size, b"\0"))
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise UserError(f"{index} is not a Megatron index of the mmap kind (MMIDIDX), version 1.")
    if code not in _MEGATRON_TYPES:
        raise UserError(f"{index} gives its tokens the type {code}, which is not one of Megatron's integer types.")
    offsets = len(head) + 4 * sequences
    if (expected := MEGATRON_HEADER.size + 12 * sequences + 8 * documents) != stamp.size:
        raise UserError(f"{index} has {stamp.size:,} bytes, but its header describes {expected:,}. Copy it again.")
    dtype, length = np.dtype(_MEGATRON_TYPES[code]), 0
    if sequences:  # the last one's offset and length
        length = _integer_of(index, offsets + 8 * (sequences - 1), 8) // dtype.itemsize
        length += _integer_of(index, offsets - 4, 4)
    found = MegatronIndex(
        index, "|u1", stamp.size, stamp=stamp, sequences=sequences, documents=documents, token_bytes=dtype.itemsize
    )
    return TokenFile(path, dtype.str, length, index=found)


def _datatrove(path: Path, size: int, token_dtype: str | None) -> TokenFile | None:
    index, token_bytes = Path(f"{path}.index"), _datatrove_token_bytes(Path(f"{path}.metadata"))
    if not os.path.lexists(index):
        return _whole(path, size, token_bytes) if token_bytes else None
    refuse_lfs_pointer(index)
    stamp = FileStamp.of(index.stat())
    if stamp.size % 8:
        raise UserError(f"{index} has {stamp.size:,} bytes, which is no whole number of 8-byte entries.")
    length = _integer_of(index, max(0, stamp.size - 8), 8)
    # The count of tokens and the file's size give the type. If neither type fits, the size is refused.
    token_bytes = token_bytes or (np.dtype(token_dtype).itemsize if token_dtype else 4 if size > 2 * length else 2)
    return TokenFile(path, f"<u{token_bytes}", length, index=DatatroveIndex(index, "|u1", stamp.size, stamp=stamp))


def _datatrove_token_bytes(metadata: Path) -> int | None:
    found = (
        re.match(rb"[^\r\n]*\|(\d{1,9})[ \t]*(\r|\n|$)", _bytes_of(metadata, 0, 8192)) if metadata.exists() else None
    )
    if found and int(found[1]) not in (2, 4):
        raise UserError(f"{metadata} says that a token has {int(found[1])} bytes, where datatrove writes 2 or 4.")
    return int(found[1]) if found else None
