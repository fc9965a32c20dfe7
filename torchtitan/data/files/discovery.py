"""Resolves a dataset path (a file, a folder or a glob) to the data files that it selects.

`_select_files` has the steps: list every file, drop those that are not data, keep the files of the most preferred
formats, and separate the training files from the validation files.
"""

import glob
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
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
    **dict.fromkeys((".npy", ".bin", ".ds"), "tokens"),
}
NUMPY_MAGIC = b"\x93NUMPY"

_PREFERRED_COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd")
# A folder or glob yields these only if it has no other data, so that supporting a new format never changes the files
# that an existing run trains on.
_FALLBACK_COMPRESSIONS = (".xz", ".lzma", ".bz2")
_FALLBACK_TOKEN_FORMATS = (".bin", ".ds")

# A sidecar is the index or metadata of a token file. This maps its ending to the token file's. OLMo's .csv.gz lists
# the documents in a headerless .npy.
_SIDECAR_ENDINGS = {".idx": ".bin", ".ds.index": ".ds", ".ds.metadata": ".ds", ".csv.gz": ".npy"}
_BINARY_ENDINGS = (".idx", ".ds.loss", ".npz", ".pt", ".pdf", ".docx", ".xlsx", ".png", ".jpg", ".tar", ".zip", ".lz4")
_NON_DATA_NAMES = re.compile(
    r"(readme|licen[cs]e|dataset_infos?|[0-9a-f]{32}\.tokens)(\..*)?"  # documentation, and our own token cache
    r"|.*_indexmap_.*_idx\.npy|[0-9a-f]{32}(_\w+_idx\.npy|-GPTDataset-.*)",  # Megatron's cached sample indices
    re.IGNORECASE,
)
_VALIDATION_SHARD_NAMES = re.compile(r"(val|.*_val_.*)\.bin", re.IGNORECASE)  # as nanoGPT and llm.c name them
_SPLIT_FOLDERS = {"training": ("train",), "validation": ("validation", "valid", "dev", "test")}

FileId = tuple[int, int]  # the device and inode, which all links to a file share


@dataclass(frozen=True)
class DataFiles:
    """Every file that a dataset path reaches, by what becomes of it. Sidecars count with their token file."""

    taken: list[Path]
    left_out: list[Path]  # not data, or in a less preferred format
    other_split: list[Path] = field(default_factory=list)  # validation files when training, and the reverse

    def describe(self) -> str:
        description = format_paths(self.taken)
        if self.other_split:
            description += f"; in the other split: {format_paths(self.other_split)}"
        if self.left_out:
            description += f"; not data: {format_paths(self.left_out)}"
        return description

    def warning(self) -> str | None:
        """Reports the left-out files that may have been meant as data, and how to include them."""
        sizes = {path: size for path in self.left_out if _may_be_data(path) and (size := _size(path))}
        if not sizes:
            return None
        left_out_bytes = sum(sizes.values())
        share = left_out_bytes / (left_out_bytes + sum(map(_size, self.taken)))
        return f"{share:.1%} of the bytes are left out: {format_paths(list(sizes))}.{_suggest_glob(sizes)}"


def find_files(location: str, section: str) -> DataFiles:
    """The data files at `location`, sorted by path. `section` is "training" or "validation"."""
    path = user_path(location)
    found = _select_files(path, section)
    if found.taken:
        return found
    problem = f"{section}.dataset_path: {location}"
    if found.other_split:
        raise UserError(
            f"{problem} has only validation data: {format_paths(found.other_split)}. To train on it, give its own path."
        )
    # Megatron names a dataset without the extension, and may keep a cache folder of that name beside it.
    by_prefix = _select_files(Path(f"{path}.bin"), section)
    if by_prefix.taken:
        return by_prefix
    if not found.left_out and not path.exists():
        raise UserError(f"{problem} does not exist, and matches no file.")
    details = f" Found only {format_paths(found.left_out)}." if found.left_out else ""
    details += _suggest_glob({file: _size(file) for file in found.left_out if _may_be_data(file)})
    raise UserError(f"{problem} has no data file ({', '.join(FORMATS)}; also .gz, .zst, .xz, .bz2).{details}")


def _select_files(path: Path, section: str) -> DataFiles:
    if path.is_file():
        file = path if format_of(path) else _token_file_of_sidecar(path) or path
        return DataFiles([file], []) if format_of(file) else DataFiles([], [file])

    is_glob = not path.exists()
    roots = set(map(Path, glob.glob(str(path), recursive=True))) if is_glob else {path}  # noqa: PTH207
    all_files = {file for root in roots for file in _walk(root, section, ())}
    candidates = [file for file in all_files if _may_be_data(file) and _token_file_of_sidecar(file) not in all_files]
    data = _in_most_preferred_formats(candidates, _explicit_extension(path) if is_glob else "")

    # A file that the glob itself matches was asked for, so only those found in folders are separated by split.
    matched = {_token_file_of_sidecar(root) or root for root in roots}
    other_split = _of_other_split(data - matched, section)
    left_out = {file for file in all_files - data if _token_file_of_sidecar(file) not in data}
    return DataFiles(_sorted(data - other_split), _sorted(left_out), _sorted(other_split))


def _in_most_preferred_formats(candidates: list[Path], explicit_extension: str) -> set[Path]:
    """The first of these groups that is not empty. The last is plain text with an extension that we do not know."""
    return (
        set(filter(has_preferred_format, candidates))
        or set(filter(_has_preferred_format_in_any_compression, candidates))
        or set(filter(format_of, (_token_file_of_sidecar(file) or file for file in candidates)))
        or {file for file in candidates if explicit_extension and fnmatchcase(_extension(file), explicit_extension)}
    )


def _of_other_split(files: set[Path], section: str) -> set[Path]:
    """Training leaves out the files that are named for validation. Validation takes only those, if there are any."""
    validation = set(filter(is_named_for_validation, files))
    if section == "training" or not validation:
        return validation
    return files - validation


def _walk(path: Path, section: str, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """The files under a path. In a folder written by the `datasets` library, only the files of this split."""
    if not path.is_dir():
        yield path
    elif (path / "dataset_dict.json").exists():
        names = _SPLIT_FOLDERS[section]
        split = next((name for name in names if (path / name).is_dir()), None)
        if split is None:
            raise UserError(f"{path} has no {names[0]} split. Give the folder of the split that you want.")
        yield from _walk(path / split, section, ancestors)
    elif (path / "state.json").exists() and (path / "dataset_info.json").exists():
        # The library leaves cached transforms beside the files that it lists.
        yield from (path / entry["filename"] for entry in read_json_object(path / "state.json")["_data_files"])
    elif path.resolve() not in ancestors:  # a symbolic link may form a cycle
        for entry in os.scandir(path):
            child = Path(entry.path)
            if entry.is_dir() and entry.name.startswith((".", "__MACOSX", "lost+found")):
                continue
            if entry.is_dir() and (child / ".lock").exists():
                yield child  # a run's dump folder is not entered, and the log lists it as not data
            else:
                yield from _walk(child, section, (*ancestors, path.resolve()))


def format_of(path: Path) -> str | None:
    return FORMATS.get(_without_compression(path).suffix.lower())


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (*_PREFERRED_COMPRESSIONS, *_FALLBACK_COMPRESSIONS)


def has_preferred_format(path: Path) -> bool:
    """Whether a folder always yields this file. Checkpoints identify data by this set, so it must not change."""
    return _has_preferred_format_in_any_compression(path) and path.suffix.lower() not in _FALLBACK_COMPRESSIONS


def _has_preferred_format_in_any_compression(path: Path) -> bool:
    return format_of(path) is not None and _without_compression(path).suffix.lower() not in _FALLBACK_TOKEN_FORMATS


def is_named_for_validation(path: Path) -> bool:
    return _VALIDATION_SHARD_NAMES.fullmatch(path.name) is not None


def _may_be_data(path: Path) -> bool:
    is_hidden = path.name.startswith((".", "~$"))
    return not is_hidden and not path.is_dir() and not _NON_DATA_NAMES.fullmatch(path.name)


def _token_file_of_sidecar(path: Path) -> Path | None:
    """The token file that this index or metadata file belongs to, or None if it is not a sidecar."""
    for ending, token_ending in _SIDECAR_ENDINGS.items():
        if not path.name.endswith(ending):
            continue
        token_file = path.with_name(path.name.removesuffix(ending) + token_ending)
        if token_file.exists() and (token_ending != ".npy" or _lacks_numpy_header(token_file)):
            return token_file
    return None


def _lacks_numpy_header(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(NUMPY_MAGIC)) != NUMPY_MAGIC
    except OSError:
        return False


def _without_compression(path: Path) -> Path:
    return path.with_suffix("") if is_compressed(path) else path


def _extension(path: Path) -> str:
    """The extension including any compression, such as ".py.gz". Empty for a file that is known not to be text."""
    uncompressed = _without_compression(path)
    if not uncompressed.suffix or uncompressed.name.lower().endswith(_BINARY_ENDINGS):
        return ""
    return path.name[len(uncompressed.stem) :]


def _explicit_extension(pattern: Path) -> str:
    """The extension that a glob names, such as ".py" or ".[ch]". Empty if the glob has a wildcard there."""
    extension = _extension(pattern)
    return "" if "*" in extension or "?" in extension else extension


def _suggest_glob(sizes: dict[Path, int]) -> str:
    """A sentence that gives the glob for whichever extension has the most bytes among these files."""
    bytes_by_extension: Counter[str] = Counter()
    for path, size in sizes.items():
        if _token_file_of_sidecar(path) is None and (extension := _extension(path)):
            bytes_by_extension[extension] += size
    if not bytes_by_extension:
        return ""
    extension = bytes_by_extension.most_common(1)[0][0]
    folder = os.path.commonpath([path.absolute().parent for path in sizes if _extension(path) == extension])
    pattern = Path(glob.escape(folder), "**", f"*{extension}")
    return f" To include files of another kind, give a glob that names their extension, such as '{pattern}'."


def _sorted(paths: set[Path]) -> list[Path]:
    """Sorts in the same order on every system. macOS stores accented characters decomposed."""
    return sorted(paths, key=lambda path: [unicodedata.normalize("NFC", part) for part in path.parts])


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def format_paths(paths: Sequence[Path]) -> str:
    if len(paths) <= 8:
        return ", ".join(map(str, paths))
    return f"{', '.join(map(str, paths[:4]))} … {paths[-1]} ({len(paths):,} files)"


def file_id(path: Path) -> FileId | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino or hash(path.resolve())  # some network file systems have no inode numbers
