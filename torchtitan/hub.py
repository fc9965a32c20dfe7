"""Folders that are either on disk or on the Hugging Face hub."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchtitan.errors import UserError
from torchtitan.files import MEBIBYTE, user_path

_FILE_LIMIT = 256 * MEBIBYTE


def local_folder(location: str, key: str, patterns: list[str]) -> Path:
    """The folder itself or, for a hub name such as owner/model, a copy of the files that match."""
    path = user_path(location)
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{key}: {location} is a file, but a folder is needed.")
    # Only owner/name goes to the hub, and not if it reads as a mistyped path.
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location) and not path.parent.is_dir()
    if not is_hub_name or path.suffix in (".model", ".json", ".tiktoken"):
        raise UserError(f"{key}: {location} does not exist.")

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(location, allow_patterns=patterns))
    except Exception as error:  # the hub's errors have no one base
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(f"{key}: {location} is no folder here, and the hub did not give it: {reason}") from None


def read_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    """The small files that match, by their paths within the folder."""
    files = {}
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()):
        try:
            if path.stat().st_size > _FILE_LIMIT:
                raise UserError(f"{path} is over the limit of {_FILE_LIMIT // MEBIBYTE} MiB. Is it the right file?")
            files[str(path.relative_to(folder))] = path.read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return files


def json_bytes(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
