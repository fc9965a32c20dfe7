"""The token file formats of NumPy, Megatron, llm.c and datatrove. Any other token file is headerless.

Megatron and datatrove store document boundaries in an index file, which is searched on disk and never loaded whole.
"""

import io
import itertools
import math
import re
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from torchtitan.data.files.bucket import entry_exists
from torchtitan.data.files.discovery import is_compressed
from torchtitan.data.files.producers import LLM_C_VARIANTS, MASK_ADVICE, NUMPY_MAGIC, loss_mask_of
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules
from torchtitan.data.tokens.corpus import ReadBytes, TokenShard, stamp_of
from torchtitan.errors import UserError
from torchtitan.utils.files import refuse_lfs_pointer

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_MEGATRON_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_HEADER_BYTES = 1024
_BYTE_VALUES = 256
# The entries that a search of an index reads at a time. A request to a bucket costs the same for few or for thousands.
_LOCAL_BLOCK_ENTRIES, _REMOTE_BLOCK_ENTRIES = 8, 4096
_MAX_INTERPOLATIONS = 8  # after that a search bisects, which is quick however the values are spread


@dataclass
class TokenFile(TokenShard):
    """A user's token file, with whatever its format says about document boundaries."""

    index: "DocumentIndex | None" = None
    row_length: int = 0  # of a two-dimensional array
    default_start_token: int | None = None  # for a format that puts a marker before each document
    loss_mask: TokenShard | None = None  # a byte for each token, which must be true

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        """The mask is checked like the vocabulary: at start-up as far as the file is hashed, and then at each read."""
        if self.loss_mask and not (is_trained := self.loss_mask.read(start, stop, _BYTE_VALUES)).all():
            raise UserError(
                f"{self.loss_mask.path} leaves token {start + int(is_trained.argmin()):,} of {self.path.name} out of "
                f"the loss, but every token of a token file is trained on. {MASK_ADVICE}"
            )
        return super().read(start, stop, vocab_size)

    @property
    def identity(self) -> tuple[Any, ...]:
        identity = super().identity
        if self.row_length:
            identity += (self.row_length,)
        if self.index:
            identity += (self.index.digest,)
        return identity


def read_token_file(
    path: Path, token_dtype: str | None = None, section: str = "training", rules: ReadingRules = LATEST_RULES
) -> TokenFile:
    """Reads and checks the header. The digest is left empty. `token_dtype` is the value of that key in `section`."""
    if is_compressed(path):
        raise UserError(f"{path} is compressed, but token files are read in place. Decompress it.")
    key = f"{section}.token_dtype"
    try:
        refuse_lfs_pointer(path)
        stamp = stamp_of(path)
        file = _read_header(path, stamp.size, token_dtype) or _headerless_file(path, stamp.size, token_dtype, key)
        if rules.recognizes_producers and (mask_path := loss_mask_of(path)):
            file.loss_mask = TokenShard(mask_path, "|u1", mask_path.stat().st_size)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    file.stamp = stamp
    dtype = np.dtype(file.dtype).name
    if token_dtype not in (None, dtype):
        raise UserError(f"{key} is {token_dtype}, but {path} is marked as {dtype}. Correct the key, or unset it.")
    if file.size_in_bytes != stamp.size:
        raise UserError(
            f"{path} has {stamp.size:,} bytes, but {file.index.path.name if file.index else 'its header'} describes "
            f"{file.length:,} {dtype} tokens, which need {file.size_in_bytes:,}. Copy or generate it again."
        )
    if file.loss_mask and file.loss_mask.length != file.length:
        raise UserError(
            f"The loss mask {file.loss_mask.path} has {file.loss_mask.length:,} bytes, and not one for each of the "
            f"{file.length:,} {dtype} tokens of {path.name}. Check {key}. {MASK_ADVICE}"
        )
    return file


def _read_header(path: Path, size: int, token_dtype: str | None) -> TokenFile | None:
    """The file as its header or its sidecar files describe it, or None if it has neither."""
    suffix = path.suffix.lower()
    head = _read_bytes(path, 0, 12)
    if head.startswith(NUMPY_MAGIC):
        return _numpy_file(path)
    if suffix == ".bin" and entry_exists(index_path := path.with_suffix(".idx")):
        return _megatron_file(path, index_path)
    magic, version, length = struct.unpack("<3I", head.ljust(12, b"\0"))
    if magic in LLM_C_VARIANTS:
        supported, dtype, start_token = LLM_C_VARIANTS[magic]
        if version != supported:
            raise UserError(f"{path} has an llm.c header of version {version}, but only {supported} is supported.")
        return TokenFile(path, dtype, length, offset=_LLM_C_HEADER_BYTES, default_start_token=start_token)
    return _datatrove_file(path, size, token_dtype) if suffix == ".ds" else None


def _headerless_file(path: Path, size: int, token_dtype: str | None, key: str) -> TokenFile:
    if size == 0:
        raise UserError(f"{path} is empty.")
    if token_dtype is None:
        hint = f" If Megatron made it, put {path.stem}.idx beside it." if path.suffix == ".bin" else ""
        raise UserError(
            f"{path} has no header that gives the dtype of its tokens. Set {key} to uint16 or uint32 (in a mix, in the "
            f"source's table). nanoGPT writes uint16, and a vocabulary over 65,536 needs uint32.{hint}"
        )
    file = _file_of_unsigned_tokens(path, size, np.dtype(token_dtype).itemsize)
    file.is_headerless = True
    return file


def _file_of_unsigned_tokens(path: Path, size: int, token_bytes: int) -> TokenFile:
    if size % token_bytes:
        raise UserError(f"{path} has {size:,} bytes, which is not a whole number of {token_bytes}-byte tokens.")
    return TokenFile(path, f"<u{token_bytes}", size // token_bytes)


def _numpy_file(path: Path) -> TokenFile:
    """Reads only the header. Mapping the array would need as much address space as the file is large."""
    with path.open("rb") as file:
        try:
            major, _ = np.lib.format.read_magic(file)
            read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            # Through a copy, because NumPy allocates whatever length the header claims before it checks that length.
            header = io.BytesIO(file.read(1 << 16))
            shape, is_column_major, dtype = read_header(header)
        except (ValueError, SyntaxError, TokenError, TypeError, RecursionError, MemoryError):
            raise UserError(f"{path} has a corrupt or incomplete .npy header. Copy or generate it again.") from None
    if len(shape) not in (1, 2) or min(shape) < 0 or dtype.kind not in "iu":
        raise UserError(f"{path} must hold integers in one or two dimensions, not {dtype} of {shape}.")
    is_matrix = len(shape) == 2 and min(shape) > 1
    if is_column_major and is_matrix:
        raise UserError(f"{path} is stored in column-major order. Save it again as numpy.ascontiguousarray(tokens).")
    offset = np.lib.format.MAGIC_LEN + header.tell()
    return TokenFile(path, dtype.str, math.prod(shape), offset=offset, row_length=shape[1] if is_matrix else 0)


def _megatron_file(path: Path, index_path: Path) -> TokenFile:
    refuse_lfs_pointer(index_path)
    stamp = stamp_of(index_path)
    header = _read_bytes(index_path, 0, _MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, dtype_code, sequences, documents = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise UserError(f"{index_path} is not a Megatron index in the mmap format (MMIDIDX), version 1.")
    if dtype_code not in _MEGATRON_DTYPES:
        raise UserError(f"{index_path} has the dtype code {dtype_code}, which is not one of Megatron's integer types.")
    expected_size = _MEGATRON_HEADER.size + 12 * sequences + 8 * documents
    if sequences and stamp.size == expected_size + sequences:  # one more byte for each sequence gives its modality
        raise UserError(f"{index_path} is a multimodal Megatron index. Only datasets of text tokens are supported.")
    if expected_size != stamp.size:
        raise UserError(
            f"{index_path} has {stamp.size:,} bytes, but its header describes {expected_size:,}. Copy it again."
        )

    dtype = np.dtype(_MEGATRON_DTYPES[dtype_code])
    length = 0
    if sequences:
        offsets_start = _MEGATRON_HEADER.size + 4 * sequences
        last_offset = _read_integer(index_path, offsets_start + 8 * (sequences - 1), 8)
        last_length = _read_integer(index_path, offsets_start - 4, 4)
        length = last_offset // dtype.itemsize + last_length
    index = MegatronIndex(
        index_path,
        "|u1",
        stamp.size,
        stamp=stamp,
        num_tokens=length,
        sequences=sequences,
        documents=documents,
        token_bytes=dtype.itemsize,
    )
    return TokenFile(path, dtype.str, length, index=index)


def _datatrove_file(path: Path, size: int, token_dtype: str | None) -> TokenFile | None:
    index_path = path.with_name(f"{path.name}.index")
    token_bytes = _datatrove_token_bytes(path.with_name(f"{path.name}.metadata"))
    if not entry_exists(index_path):
        return _file_of_unsigned_tokens(path, size, token_bytes) if token_bytes else None
    refuse_lfs_pointer(index_path)
    stamp = stamp_of(index_path)
    if stamp.size % 8:
        raise UserError(f"{index_path} has {stamp.size:,} bytes, which is not a whole number of 8-byte entries.")
    length = _read_integer(index_path, max(0, stamp.size - 8), 8)
    if token_bytes is None and token_dtype:
        token_bytes = np.dtype(token_dtype).itemsize
    elif token_bytes is None:
        token_bytes = 4 if size > 2 * length else 2  # if neither fits exactly, the caller's size check fails
    index = DatatroveIndex(index_path, "|u1", stamp.size, stamp=stamp, num_tokens=length)
    return TokenFile(path, f"<u{token_bytes}", length, index=index)


def _datatrove_token_bytes(metadata_path: Path) -> int | None:
    """The metadata's first line is TOKENIZER|BYTES."""
    if not metadata_path.exists():
        return None
    match = re.match(rb"[^\r\n]*\|(\d{1,9})[ \t]*(\r|\n|$)", _read_bytes(metadata_path, 0, 8192))
    if match is None:
        return None
    token_bytes = int(match[1])
    if token_bytes not in (2, 4):
        raise UserError(f"{metadata_path} says that a token has {token_bytes} bytes, but datatrove writes 2 or 4.")
    return token_bytes


def _read_bytes(path: Path, start: int, count: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        return file.read(count)


def _read_integer(path: Path, start: int, num_bytes: int) -> int:
    return int.from_bytes(_read_bytes(path, start, num_bytes), "little")


def _is_sorted(values: np.ndarray) -> bool:
    return bool((values[:-1] <= values[1:]).all())


class _SortedArray(NamedTuple):
    """The location of an ascending int64 array in an index file."""

    byte_offset: int
    size: int
    limit: int  # its last value, or a little more


@dataclass(kw_only=True)
class DocumentIndex(TokenShard, ABC):
    """An index file. It is treated as a shard of bytes so that it is hashed and watched for changes as tokens are."""

    num_tokens: int  # in the token file

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        return super().read(start, stop, _BYTE_VALUES)

    def document_start_mask(self, start: int, tokens: np.ndarray) -> np.ndarray:
        """Whether each of these tokens, read from position `start` of the token file, starts a document."""
        with self._open_unchanged(_BYTE_VALUES) as read:
            positions = self._document_starts(read, start, start + len(tokens))
        is_start = np.zeros(len(tokens), bool)
        is_start[positions - start] = True
        return is_start

    @abstractmethod
    def _document_starts(self, read: ReadBytes, start: int, stop: int) -> np.ndarray:
        """The token positions in [start, stop) at which a document starts."""

    def _search(self, read: ReadBytes, array: _SortedArray, low: int, high: int) -> tuple[int, np.ndarray]:
        """Finds the values in [low, high). Returns the index of the first, and the values.

        This is an interpolation search over blocks. Documents are spread evenly enough that it reads two or three.
        """
        block_size = _REMOTE_BLOCK_ENTRIES if self.is_remote else _LOCAL_BLOCK_ENTRIES
        blocks: dict[int, np.ndarray] = {}

        def read_values(first: int, end: int) -> np.ndarray:
            return np.frombuffer(read(array.byte_offset + 8 * first, array.byte_offset + 8 * end), "<i8")

        def count_below(target: int) -> int:
            left, right = 0, -(-array.size // block_size)  # the blocks that remain
            left_value, right_value = 0, array.limit
            for probe in itertools.count():
                if left == right:
                    break
                share = (target - left_value) / max(1, right_value - left_value) if probe < _MAX_INTERPOLATIONS else 0.5
                number = min(max(left, left + int(share * (right - left))), right - 1)
                if number not in blocks:
                    blocks[number] = read_values(number * block_size, min((number + 1) * block_size, array.size))
                block = blocks[number]
                if block[-1] < target:
                    left, left_value = number + 1, int(block[-1])
                elif block[0] >= target:
                    right, right_value = number, int(block[0])
                else:
                    return number * block_size + int(block.searchsorted(target))
            return min(left * block_size, array.size)

        first, end = count_below(low), count_below(high)
        number, skipped = divmod(first, block_size)
        values = blocks.get(number, np.empty(0, np.int64))[skipped : skipped + end - first]
        if len(values) < end - first:
            values = read_values(first, end)
        probed = np.concatenate([[0], *(blocks[number] for number in sorted(blocks))])
        if not (_is_sorted(probed) and _is_sorted(np.concatenate([[low], values, [high]]))):
            raise UserError(f"{self.path} is corrupt: its entries are not sorted. Copy or generate it again.")
        return first, values


@dataclass(kw_only=True)
class MegatronIndex(DocumentIndex):
    """Three arrays: each sequence's length (int32), each sequence's byte offset, and each document's first sequence."""

    sequences: int
    documents: int
    token_bytes: int

    def _document_starts(self, read: ReadBytes, start: int, stop: int) -> np.ndarray:
        sequence_offsets = _SortedArray(
            _MEGATRON_HEADER.size + 4 * self.sequences, self.sequences, self.num_tokens * self.token_bytes
        )
        first_sequences = _SortedArray(_MEGATRON_HEADER.size + 12 * self.sequences, self.documents, self.sequences)
        first, offsets = self._search(read, sequence_offsets, start * self.token_bytes, stop * self.token_bytes)
        _, sequences = self._search(read, first_sequences, first, first + len(offsets))
        return offsets[sequences - first] // self.token_bytes


class DatatroveIndex(DocumentIndex):
    """One array: the token position at which each document ends."""

    def _document_starts(self, read: ReadBytes, start: int, stop: int) -> np.ndarray:
        _, ends = self._search(read, _SortedArray(0, self.length // 8, self.num_tokens), start, stop)
        return np.append(ends, 0) if start == 0 else ends
