"""Which files a dataset path means."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchtitan.errors import UserError
from torchtitan.files import read_json_object, user_path

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "json_lines"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".npy": "tokens",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|[0-9a-f]{32}\.tokens)(\..*)?", re.IGNORECASE)
_SPLITS = {"training": ("train",), "validation": ("validation", "valid", "dev", "test")}


@dataclass(frozen=True)
class DataFiles:
    taken: list[Path]
    left_out: list[Path]

    @property
    def are_tokens(self) -> bool:
        return all(format_of(path) == "tokens" for path in self.taken)

    def describe(self) -> str:
        left_out = f"; not data: {_listed(self.left_out)}" if self.left_out else ""
        return _listed(self.taken) + left_out


def _listed(paths: list[Path]) -> str:
    if len(paths) <= 8:
        return ", ".join(map(str, paths))
    return f"{', '.join(map(str, paths[:4]))} … {paths[-1]} ({len(paths):,} files)"


def format_of(path: Path) -> str | None:
    if path.suffix.lower() in _COMPRESSED:
        path = path.with_suffix("")
    return FORMATS.get(path.suffix.lower())


def find_files(location: str, section: str) -> DataFiles:
    """In the order of their paths. `section` is training or validation."""
    path = user_path(location)
    if path.is_file():
        found = DataFiles([path], []) if format_of(path) else DataFiles([], [path])
    else:
        roots = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        files = sorted({file for root in roots for file in _walk(root, section, ())}, key=_portable_order)
        found = DataFiles([file for file in files if _is_data(file)], [f for f in files if not _is_data(f)])
    if not found.taken and not found.left_out and not path.exists():
        raise UserError(f"{section}.dataset_path: {location} does not exist, and matches no file.")
    if not found.taken:
        others = f" Found only {_listed(found.left_out)}." if found.left_out else ""
        kinds = ", ".join(FORMATS)
        raise UserError(f"{section}.dataset_path: {location} has no data file ({kinds}; also .gz, .zst).{others}")
    return found


def _portable_order(path: Path) -> list[str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts]  # macOS stores accents decomposed


def _is_data(path: Path) -> bool:
    hidden = path.name.startswith((".", "~$"))
    return format_of(path) is not None and not hidden and not path.is_dir() and not _ABOUT_THE_DATA.fullmatch(path.name)


def _walk(path: Path, section: str, above: tuple[Path, ...]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (path / "dataset_dict.json").exists():
        split = next((name for name in _SPLITS[section] if (path / name).is_dir()), None)
        if split is None:
            raise UserError(f"{path} has no {_SPLITS[section][0]} split. Point at the folder of the one you want.")
        yield from _walk(path / split, section, above)
    elif (path / "state.json").exists() and (path / "dataset_info.json").exists():
        # The `datasets` library leaves cached transforms beside the files that it lists.
        yield from (path / entry["filename"] for entry in read_json_object(path / "state.json")["_data_files"])
    elif path.resolve() not in above:  # a link may lead back up
        for entry in os.scandir(path):
            child = Path(entry.path)
            if entry.is_dir() and entry.name.startswith((".", "__MACOSX", "lost+found")):
                continue
            if entry.is_dir() and (child / ".lock").exists():
                yield child  # a run's dump folder, which the log lists as not data
            else:
                yield from _walk(child, section, (*above, path.resolve()))
