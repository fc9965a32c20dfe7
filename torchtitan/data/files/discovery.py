"""Which files a dataset path means."""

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
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
# Taken from a folder or glob only if it has no other data: new formats never change what a path already yields.
_ALSO_COMPRESSED = (".xz", ".lzma", ".bz2")
_ALSO_TOKENS = (".bin", ".ds")
# The endings of files that describe a token file, and of that file. OLMo's tokens come with a table of documents.
_BESIDE_TOKENS = {".idx": ".bin", ".ds.index": ".ds", ".ds.metadata": ".ds", ".csv.gz": ".npy"}
_NOT_PLAIN_TEXT = (".idx", ".ds.loss", ".npz", ".pt", ".pdf", ".docx", ".xlsx", ".png", ".jpg", ".tar", ".zip", ".lz4")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_infos?|[0-9a-f]{32}\.tokens)(\..*)?"
    r"|.*_indexmap_.*_idx\.npy|[0-9a-f]{32}(_\w+_idx\.npy|-GPTDataset-.*)",  # the orders that Megatron caches
    re.IGNORECASE,
)
_VALIDATION_TOKENS = re.compile(r"(val|.*_val_.*)\.bin", re.IGNORECASE)
_SPLITS = {"training": ("train",), "validation": ("validation", "valid", "dev", "test")}

FileId = tuple[int, int]  # device and inode, which all links to a file share


@dataclass(frozen=True)
class DataFiles:
    taken: list[Path]
    left_out: list[Path]
    other_split: list[Path] = field(default_factory=list)

    @property
    def are_tokens(self) -> bool:
        return all(format_of(path) == "tokens" for path in self.taken)

    def describe(self) -> str:
        left_out = f"; not data: {listed(self.left_out)}" if self.left_out else ""
        other_split = f"; of the other split: {listed(self.other_split)}" if self.other_split else ""
        return listed(self.taken) + other_split + left_out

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
        if _described_by(path) is None and (ending := _ending(path)):
            by_ending[ending] += size
    if not by_ending:
        return ""
    ending = by_ending.most_common(1)[0][0]
    folder = os.path.commonpath([path.absolute().parent for path in sizes if _ending(path) == ending])
    pattern = Path(glob.escape(folder), "**", f"*{ending}")
    return f" To take files of another kind, give a glob that spells their extension, such as '{pattern}'."


def _ending(path: Path) -> str:
    """The extension with that of any compression, or nothing where the file is known not to be data."""
    bare = _uncompressed(path)
    may_be_data = bare.suffix and not bare.name.lower().endswith(_NOT_PLAIN_TEXT)
    return path.name[len(bare.stem) :] if may_be_data else ""


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (*_COMPRESSED, *_ALSO_COMPRESSED)


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if is_compressed(path) else path


def is_named_for_validation(path: Path) -> bool:
    """As nanoGPT and llm.c name such files."""
    return _VALIDATION_TOKENS.fullmatch(path.name) is not None


def format_of(path: Path) -> str | None:
    return FORMATS.get(_uncompressed(path).suffix.lower())


def has_first_choice_format(path: Path) -> bool:
    """Whether the format is one that every folder yields. The identity of saved runs rests on this set."""
    return _has_early_format(path) and path.suffix.lower() not in _ALSO_COMPRESSED


def _has_early_format(path: Path) -> bool:
    return format_of(path) is not None and _uncompressed(path).suffix.lower() not in _ALSO_TOKENS


def find_files(location: str, section: str) -> DataFiles:
    """The data files, in the order of their paths. `section` is training or validation."""
    path = user_path(location)
    found = _files_at(path, section)
    if found.taken:
        return found
    # Megatron names a dataset without the extension, and may keep a folder of that name beside it.
    if not found.other_split and (by_prefix := _files_at(Path(f"{path}.bin"), section)).taken:
        return by_prefix
    problem = f"{section}.dataset_path: {location}"
    if found.other_split:
        raise UserError(f"{problem} has only validation data: {listed(found.other_split)}. To train on it, name it.")
    if not found.left_out and not path.exists():
        raise UserError(f"{problem} does not exist, and matches no file.")
    others = f" Found only {listed(found.left_out)}." if found.left_out else ""
    others += _how_to_take({file: _size(file) for file in found.left_out if _may_be_data(file)})
    raise UserError(f"{problem} has no data file ({', '.join(FORMATS)}; also .gz, .zst, .xz, .bz2).{others}")


def _files_at(path: Path, section: str) -> DataFiles:
    if path.is_file():
        file = path if format_of(path) else _described_by(path) or path
        return DataFiles([file], []) if format_of(file) else DataFiles([], [file])
    roots = {path} if path.exists() else set(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = sorted({file for root in roots for file in _walk(root, section, ())}, key=_portable_order)
    present = {*files}
    candidates = [file for file in files if _may_be_data(file) and _described_by(file) not in present]
    spelled = "" if path.exists() or {*"*?"} & {*_ending(path)} else _ending(path)
    data = (
        [file for file in candidates if has_first_choice_format(file)]
        or [file for file in candidates if _has_early_format(file)]
        or sorted(filter(format_of, {_described_by(file) or file for file in candidates}), key=_portable_order)
        or [file for file in candidates if spelled and fnmatchcase(_ending(file), spelled)]
    )
    matched = {_described_by(root) or root for root in roots}
    other_split = _other_split([file for file in data if file not in matched], section)
    known = {*data}
    left_out = [file for file in files if file not in known and _described_by(file) not in known]
    return DataFiles(sorted(known - {*other_split}, key=_portable_order), left_out, other_split)


def _other_split(in_folders: list[Path], section: str) -> list[Path]:
    """Training leaves out a folder's validation files. Validation takes only those, if there are any."""
    validation = [file for file in in_folders if is_named_for_validation(file)]
    if section == "training" or not validation:
        return validation
    return [file for file in in_folders if not is_named_for_validation(file)]


def _described_by(path: Path) -> Path | None:
    """The token file whose index or metadata this is."""
    for ending, of_tokens in _BESIDE_TOKENS.items():
        if path.name.endswith(ending) and (file := path.with_name(path.name.removesuffix(ending) + of_tokens)).exists():
            return None if of_tokens == ".npy" and not _is_bare(file) else file
    return None


def _is_bare(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(NUMPY_MAGIC)) != NUMPY_MAGIC
    except OSError:
        return False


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
