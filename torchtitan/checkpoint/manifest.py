"""A checkpoint's manifest: what run it belongs to, and the size and checksum of each of its files."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torchtitan.checkpoint.identity import RunIdentity
from torchtitan.errors import UserError
from torchtitan.files import write_atomically

FORMAT_VERSION = 1
MANIFEST_FILE, DCP_METADATA_FILE = "manifest.json", ".metadata"
CONFIG_FILE, TOKENIZER_FOLDER = "config.toml", "tokenizer"


class Damaged(UserError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Manifest:
    step: int
    weights_only: bool
    run: RunIdentity
    config: dict[str, Any]
    files: dict[str, list[int]]  # size and CRC-32, by relative path

    def write(self, folder: Path) -> None:
        body = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_atomically(folder / MANIFEST_FILE, json.dumps({**body, "crc32": _crc_of(body)}, indent=1).encode())

    @staticmethod
    def read(folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        try:
            body = json.loads(path.read_bytes())
            is_whole = body.pop("crc32") == _crc_of(body)
        except FileNotFoundError:
            raise Damaged(f"{path} is missing.") from None
        except (OSError, ValueError, KeyError, AttributeError, TypeError, RecursionError):
            is_whole = False
        if not is_whole:
            raise Damaged(f"{path} is damaged.")
        if (version := body.pop("format_version")) > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {version}; this release reads up to {FORMAT_VERSION}.")
        return Manifest(**{**body, "run": RunIdentity(**body["run"])})

    def verify(self, folder: Path, share: int = 0, shares: int = 1) -> None:
        """Check every file, or one rank's share of them."""
        for name in sorted(self.files)[share::shares]:
            try:
                size, crc = size_and_crc(folder / name)
            except OSError as error:
                raise Damaged(f"{folder / name} cannot be read: {error.strerror}.") from None
            if size != self.files[name][0]:
                raise Damaged(f"{folder / name} has {size:,} bytes, not {self.files[name][0]:,}.")
            if crc != self.files[name][1]:
                raise Damaged(f"{folder / name} does not match its checksum.")


def _crc_of(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def size_and_crc(path: Path) -> list[int]:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]
