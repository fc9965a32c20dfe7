"""Which files a dataset path means."""

import glob
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchtitan.errors import UserError
from torchtitan.utils.files import read_json_object, user_path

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
# Taken from a folder or glob only if it has no other data: new formats never change what a path already yields.
_ALSO_COMPRESSED = (".xz", ".lzma", ".bz2")
_NOT_PLAIN_TEXT = (".bin", ".idx", ".npz", ".pt", ".pdf", ".docx", ".xlsx", ".png", ".jpg", ".tar", ".zip", ".lz4")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|[0-9a-f]{32}\.tokens)(\..*)?", re.IGNORECASE)
_SPLITS = {"training": ("train",), "validation": ("validation", "valid", "dev", "test")}

FileId = tuple[int, int]  # device and inode, which all links to a file share


@dataclass(frozen=True)
class DataFiles:
    taken: list[Path]
    left_out: list[Path]

    @property
    def are_tokens(self) -> bool:
        return all(format_of(path) == "tokens" for path in self.taken)

    def describe(self) -> str:
        left_out = f"; not data: {listed(self.left_out)}" if self.left_out else ""
        return listed(self.taken) + left_out

    def warning(self) -> str | None:
        """What share of the bytes is left out although it may have been meant as data, and how to take it."""
        sizes = {path: size for path in self.left_out if _may_be_data(path) and (size := _size(path))}
        if not sizes:
            return None
        share = sum(sizes.values()) / (sum(sizes.values()) + sum(map(_size, self.taken)))
        return f"{share:.1%} of the bytes are left out: {listed(list(sizes))}.{_how_to_take(sizes)}"


def listed(paths: Sequence[Path]) -> str:
    if len(paths) <= 8:
        return ", ".join(map(str, paths))
    return f"{', '.join(map(str, paths[:4]))} … {paths[-1]} ({len(paths):,} files)"


def file_id(path: Path) -> FileId | None:
    try:
        status = path.stat()
    except OSError:
        return None
    # Some network file systems give no inodes.
    return status.st_dev, status.st_ino or hash(path.resolve())


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _how_to_take(sizes: dict[Path, int]) -> str:
    """A sentence with the glob for the commonest kind of these files, by bytes."""
    by_ending: Counter[str] = Counter()
    for path, size in sizes.items():
        if ending := _ending(path):
            by_ending[ending] += size
    if not by_ending:
        return ""
    ending = by_ending.most_common(1)[0][0]
    folder = os.path.commonpath([path.absolute().parent for path in sizes if _ending(path) == ending])
    pattern = Path(glob.escape(folder), "**", f"*{ending}")
    return f" To take text files of another kind, give a glob that spells their extension, such as '{pattern}'."


def _ending(path: Path) -> str:
    """The extension with that of any compression, or nothing where the file is known not to be text."""
    bare = _uncompressed(path)
    is_text = bare.suffix and bare.suffix.lower() not in _NOT_PLAIN_TEXT
    return path.name[len(bare.stem) :] if is_text else ""


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in (*_COMPRESSED, *_ALSO_COMPRESSED) else path


def format_of(path: Path) -> str | None:
    return FORMATS.get(_uncompressed(path).suffix.lower())


def has_first_choice_format(path: Path) -> bool:
    """Whether the format is one that every folder yields. The identity of saved runs rests on this set."""
    return format_of(path) is not None and path.suffix.lower() not in _ALSO_COMPRESSED


def find_files(location: str, section: str) -> DataFiles:
    """The data files, in the order of their paths. `section` is training or validation."""
    path = user_path(location)
    if path.is_file():
        found = DataFiles([path], []) if format_of(path) else DataFiles([], [path])
    else:
        roots = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        files = sorted({file for root in roots for file in _walk(root, section, ())}, key=_portable_order)
        spelled = "" if path.exists() else _ending(path)
        candidates = [file for file in files if _may_be_data(file)]
        taken = (
            [file for file in candidates if has_first_choice_format(file)]
            or [file for file in candidates if format_of(file)]
            or [file for file in candidates if spelled and _ending(file) == spelled]
        )
        found = DataFiles(taken, sorted({*files} - {*taken}, key=_portable_order))
    if not found.taken and not found.left_out and not path.exists():
        raise UserError(f"{section}.dataset_path: {location} does not exist, and matches no file.")
    if not found.taken:
        others = f" Found only {listed(found.left_out)}." if found.left_out else ""
        others += _how_to_take({file: _size(file) for file in found.left_out if _may_be_data(file)})
        kinds = f"{', '.join(FORMATS)}; also .gz, .zst, .xz, .bz2"
        raise UserError(f"{section}.dataset_path: {location} has no data file ({kinds}).{others}")
    return found


def _portable_order(path: Path) -> list[str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts]  # macOS stores accents decomposed


def _may_be_data(path: Path) -> bool:
    hidden = path.name.startswith((".", "~$"))
    return not hidden and not path.is_dir() and not _ABOUT_THE_DATA.fullmatch(path.name)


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
