"""Folders that are either on disk or on the Hugging Face hub."""

import json
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchtitan.errors import UserError
from torchtitan.utils.files import MEBIBYTE, user_path, write_atomically
from torchtitan.utils.once import is_sharing, once

_FILE_LIMIT, _SENT_BYTES = 256 * MEBIBYTE, 64 * MEBIBYTE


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
    try:
        return _shared_download(location, patterns) if is_sharing() else _download(location, patterns)
    except UserError as error:
        raise UserError(f"{key}: {location} is no folder here, and the hub did not give it: {error}") from None


def _download(name: str, patterns: list[str], commit: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, revision=commit))
    except Exception as error:  # the hub's errors have no one base
        raise UserError(next(iter(str(error).strip().splitlines()), type(error).__name__)) from None


def _shared_download(name: str, patterns: list[str]) -> Path:
    """One rank asks the hub, so all get the same commit. A machine with a cache of its own is sent the small files."""
    from huggingface_hub.constants import HF_HUB_CACHE
    from huggingface_hub.utils import filter_repo_objects

    def resolve() -> tuple[Path, list[str]]:
        folder = _download(name, patterns)
        held = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
        files = list(filter_repo_objects(held, allow_patterns=patterns))
        once(("hub files", name, patterns), lambda: _small_files(folder, files))
        return Path(*folder.parts[-3:]), files  # models--owner--name/snapshots/commit

    def complete() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        missing = {file for file in files if not (folder / file).exists()}
        sent: dict[str, bytes] = once(("hub files", name, patterns), dict) if missing else {}  # left by resolve
        for file in missing & sent.keys():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / file, sent[file])
        if missing - sent.keys():
            _download(name, patterns, commit=folder.name)

    snapshot, files = once(("hub", name, patterns), resolve)
    folder = user_path(HF_HUB_CACHE).resolve() / snapshot
    once(("hub copy", socket.gethostname(), folder, patterns), complete)
    # Machines of one name need not have one disk.
    return folder if all((folder / file).exists() for file in files) else _download(name, patterns, folder.name)


def _small_files(folder: Path, files: list[str]) -> dict[str, bytes]:
    """The smallest of the files, up to a total that the job's store can hold."""
    contents, room = {}, _SENT_BYTES
    for size, file in sorted(((folder / file).stat().st_size, file) for file in files):
        if (room := room - size) >= 0:
            contents[file] = (folder / file).read_bytes()
    return contents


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
