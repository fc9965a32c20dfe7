"""A checkpoint's manifest: what run it belongs to, and the size and checksum of each of its files."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torchtitan.checkpoint.identity import RunIdentity
from torchtitan.errors import JobError, UserError
from torchtitan.utils.files import write_atomically

FORMAT_VERSION = 2
MANIFEST_FILE, DCP_METADATA_FILE = "manifest.json", ".metadata"
CONFIG_FILE, METRICS_FILE, TOKENIZER_FOLDER = "config.toml", "metrics.jsonl", "tokenizer"
BASE_FOLDER = "base"  # the files of the Hugging Face model that the run started from


class Damaged(UserError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Manifest:
    step: int
    weights_only: bool
    run: RunIdentity
    config: dict[str, Any]
    files: dict[str, list[int]]  # size and CRC-32, by relative path
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        body = {"format_version": self.format_version, **asdict(self)}
        write_atomically(folder / MANIFEST_FILE, json.dumps({**body, "crc32": _crc_of(body)}, indent=1).encode())

    @staticmethod
    def read(folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        with reading(path):
            content = path.read_bytes()
        try:
            body = json.loads(content)
            is_whole = body.pop("crc32") == _crc_of(body)
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
            is_whole = False
        if not is_whole:
            raise Damaged(f"{path} is damaged.")
        if (version := body["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {version}; this release reads up to {FORMAT_VERSION}.")
        return Manifest(**{**body, "run": RunIdentity(**body["run"])})

    @staticmethod
    def find(folder: Path) -> "Manifest | None":
        """None where the folder has no intact manifest."""
        try:
            return Manifest.read(folder)
        except Damaged:
            return None

    @property
    def tokenizer_fingerprint(self) -> str | None:
        return (self.run.tokenizer or {}).get("fingerprint")

    def verify(self, folder: Path, rank: int = 0, ranks: int = 1) -> None:
        """Check every file, or one rank's share of them.

        That has the file which the rank wrote. In the same layout it loads the same one, then from the page cache.
        """
        in_order = dict.fromkeys([*map(data_file, range(len(self.files))), *sorted(self.files)])
        for name in [name for name in in_order if name in self.files][rank::ranks]:
            self._verify_file(folder, name, reads_content=True)

    def verify_without_tensors(self, folder: Path) -> None:
        """Check every file's size, and the content of the tokenizer and of the base model's files."""
        for name in self.files:
            self._verify_file(folder, name, reads_content=name.startswith((f"{BASE_FOLDER}/", f"{TOKENIZER_FOLDER}/")))

    def _verify_file(self, folder: Path, name: str, *, reads_content: bool) -> None:
        path, (expected_size, expected_crc) = folder / name, self.files[name]
        with reading(path):
            size, crc = size_and_crc(path) if reads_content else (path.stat().st_size, expected_crc)
        if size != expected_size:
            raise Damaged(f"{path} has {size:,} bytes, not {expected_size:,}.")
        if crc != expected_crc:
            raise Damaged(f"{path} does not match its checksum.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Explains a failed read. A file that is gone is damage. Any other may be whole, so the job stops."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise Damaged(f"{path} is missing.") from None
    except OSError as error:
        raise JobError(
            f"Cannot read {path}: {error.strerror}. The checkpoint may be whole, so it is not passed over. Try again, "
            "or move its step folder away to go on from an earlier one."
        ) from None


def _crc_of(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def write_with_checksum(path: Path, blocks: Iterable[bytes | memoryview]) -> list[int]:
    """Write a file through to the disk, and return its size and CRC-32."""
    size = crc = 0
    with path.open("wb") as file:
        for block in blocks:
            size, crc = size + file.write(block), zlib.crc32(block, crc)
        file.flush()
        os.fsync(file.fileno())
    return [size, crc]


def size_and_crc(path: Path) -> list[int]:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]
