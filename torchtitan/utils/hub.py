"""Resolves a local folder or a Hugging Face hub name to a folder on disk, and reads its small files."""

import json
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchtitan.errors import UserError
from torchtitan.utils.files import MEBIBYTE, user_path, write_atomically
from torchtitan.utils.store import is_sharing, once

_MAX_FILE_BYTES = 256 * MEBIBYTE
_MAX_BYTES_THROUGH_STORE = 64 * MEBIBYTE


def local_folder(location: str, key: str, patterns: list[str]) -> Path:
    """Returns a local folder as it is. For a hub name such as owner/model, downloads the files that match `patterns`.

    `key` names the source of `location` in error messages.
    """
    path = user_path(location)
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{key}: {location} is a file, but a folder is needed.")
    # Do not ask the hub about what looks like a mistyped path: its parent folder exists, or it has a file's suffix.
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location) and not path.parent.is_dir()
    if not is_hub_name or path.suffix in (".model", ".json", ".tiktoken"):
        raise UserError(f"{key}: {location} does not exist.")
    try:
        return _download_once_per_job(location, patterns) if is_sharing() else _download(location, patterns)
    except UserError as error:
        raise UserError(f"{key}: {location} is not a local folder, and the hub download failed: {error}") from None


def _download(name: str, patterns: list[str], commit: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, revision=commit))
    except Exception as error:  # huggingface_hub's errors have no common base class
        lines = str(error).strip().splitlines()
        raise UserError(lines[0] if lines else type(error).__name__) from None


def _download_once_per_job(name: str, patterns: list[str]) -> Path:
    """One rank asks the hub, so that all ranks get the same commit.

    A host with a separate cache receives the small files through the job's store, and downloads only the rest.
    """
    from huggingface_hub.constants import HF_HUB_CACHE
    from huggingface_hub.utils import filter_repo_objects

    small_files_key = ("hub files", name, patterns)

    def download_for_job() -> tuple[Path, list[str]]:
        folder = _download(name, patterns)
        cached = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
        files = list(filter_repo_objects(cached, allow_patterns=patterns))
        once(small_files_key, lambda: _smallest_files(folder, files))
        return Path(*folder.parts[-3:]), files  # models--owner--name/snapshots/commit

    def fill_host_cache() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        missing = {file for file in files if not (folder / file).exists()}
        if not missing:
            return
        received: dict[str, bytes] = once(small_files_key, dict)  # download_for_job has stored this result
        for file in missing & received.keys():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / file, received[file])
        if missing - received.keys():
            _download(name, patterns, commit=folder.name)

    snapshot, files = once(("hub", name, patterns), download_for_job)
    folder = user_path(HF_HUB_CACHE).resolve() / snapshot
    once(("hub copy", socket.gethostname(), folder, patterns), fill_host_cache)
    if all((folder / file).exists() for file in files):
        return folder
    return _download(name, patterns, commit=folder.name)  # hosts with the same name may have different disks


def _smallest_files(folder: Path, files: list[str]) -> dict[str, bytes]:
    """Reads the files from the smallest up, while their total size fits in the job's store."""
    contents = {}
    total_bytes = 0
    for size, file in sorted(((folder / file).stat().st_size, file) for file in files):
        total_bytes += size
        if total_bytes <= _MAX_BYTES_THROUGH_STORE:
            contents[file] = (folder / file).read_bytes()
    return contents


def read_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    """Reads the files that match any of the globs, keyed by relative path. Refuses a file that is too large."""
    files = {}
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()):
        try:
            if path.stat().st_size > _MAX_FILE_BYTES:
                raise UserError(f"{path} is over the limit of {_MAX_FILE_BYTES // MEBIBYTE} MiB. Is it the right file?")
            files[str(path.relative_to(folder))] = path.read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return files


def json_bytes(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
