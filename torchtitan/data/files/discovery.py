"""Resolves a dataset path (a file, a folder or a glob) to the data files that it selects.

`_select_files` has the steps: list every file, drop those that are not data, drop what a tokenizing tool left beside
its tokens (producers.py), keep the files of the most preferred formats, and separate training from validation files.
The same steps work on a bucket, through `BucketPath`.
"""

import glob
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import cast

from torchtitan.data.files import producers
from torchtitan.data.files.bucket import BucketPath, is_remote, map_files
from torchtitan.data.files.producers import MASK_ADVICE, NUMPY_MAGIC, AmbiguousFiles, size_of
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules
from torchtitan.errors import UserError
from torchtitan.utils.files import read_json_object
from torchtitan.utils.remote import Url, user_location
from torchtitan.utils.store import once

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "json_lines"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".npy", ".bin", ".ds"), "tokens"),
}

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
_FIRST_VALIDATION_NAMES = re.compile(r"(val|.*_val_.*)\.bin", re.IGNORECASE)  # under version 1 of the reading rules
_SPLIT_FOLDERS = {"training": ("train",), "validation": ("validation", "valid", "dev", "test")}
_ONLY_ZEROS = "only zeros"

FileId = tuple[int, int] | str  # the device and inode, which all links to a file share; or the URL


@dataclass(frozen=True)
class DataFiles:
    """Every file that a dataset path reaches, by what becomes of it. Sidecars count with their token file."""

    taken: list[Path]
    left_out: list[Path]  # not data, or in a less preferred format
    other_split: list[Path] = field(default_factory=list)  # validation files when training, and the reverse
    recognized: dict[str, list[Path]] = field(default_factory=dict)  # also left out, by what they are known to be

    def describe(self) -> str:
        groups = {
            "of these, empty": [path for path in self.taken if not size_of(path)],
            "in the other split": self.other_split,
            **self.recognized,
            "not data": self.left_out,
        }
        listed = (f"{reason}: {format_paths(paths)}" for reason, paths in groups.items() if paths)
        return "; ".join([format_paths(self.taken), *listed])

    def warning(self) -> str | None:
        """Reports the left-out files that may have been meant as data, and how to include them."""
        sizes = {path: size for path in self.left_out if _may_be_data(path) and (size := size_of(path))}
        if not sizes:
            return None
        left_out_bytes = sum(sizes.values())
        share = left_out_bytes / (left_out_bytes + sum(map(size_of, self.taken)))
        return f"{share:.1%} of the bytes are left out: {format_paths(list(sizes))}.{_suggest_glob(sizes)}"


@dataclass(frozen=True)
class _Request:
    section: str
    rules: ReadingRules
    sets_token_dtype: bool
    sets_text_field: bool


def find_files(
    location: str,
    section: str,
    rules: ReadingRules = LATEST_RULES,
    *,
    sets_token_dtype: bool = False,
    sets_text_field: bool = False,
) -> DataFiles:
    """The data files at `location`, sorted by path. `section` is "training" or "validation".

    If there are both token files and others, the keys that the user has set say which are meant.
    """
    path = user_location(location)
    request = _Request(section, rules, sets_token_dtype, sets_text_field)
    problem = f"{section}.dataset_path: {location}"
    if isinstance(path, Url):  # one rank makes the requests, so all ranks also get the same version of each object
        return once((location, request), partial(_find_in_bucket, path, request, problem))
    return _find(path, request, problem)


def _find_in_bucket(url: Url, request: _Request, problem: str) -> DataFiles:
    found = _find(cast(Path, BucketPath.at(url)), request, problem)
    if others := [path for path in found.taken if format_of(path) != "tokens"]:
        raise UserError(
            f"{problem} has {format_paths(others)}, but only token files are read from a bucket. Copy text and "
            f'conversations to each node, or stream them by setting {request.section}.dataset to "hf:json" or '
            '"hf:parquet". To select token files beside them, give a glob such as *.bin.'
        )
    return found


def _find(path: Path, request: _Request, problem: str) -> DataFiles:
    try:
        found = _select_files(path, request)
        if not (found.taken or found.other_split):
            # Megatron names a dataset without the extension, and may keep a cache folder of that name beside it.
            by_prefix = _select_files(path.parent / f"{path.name}.bin", request)
            found = by_prefix if by_prefix.taken else found
    except AmbiguousFiles as error:
        first, second = error.choices
        raise UserError(
            f"{problem} is ambiguous: {error}. Give either {_format_choice(first, second)} or "
            f"{_format_choice(second, first)}, or move the other files away."
        ) from None
    if found.taken:
        return found
    if found.other_split:
        raise UserError(
            f"{problem} has only validation data: {format_paths(found.other_split)}. To train on it, give its own path."
        )
    if not (found.left_out or found.recognized or path.exists()):
        raise UserError(f"{problem} does not exist, and matches no file.")
    groups = [f"{format_paths(paths)} ({reason})" for reason, paths in found.recognized.items()]
    listed = "; ".join(filter(None, [format_paths(found.left_out), *groups]))
    details = f" Found only {listed}." if listed else ""
    details += _suggest_glob({file: size_of(file) for file in found.left_out if _may_be_data(file)})
    raise UserError(f"{problem} has no data file ({', '.join(FORMATS)}; also .gz, .zst, .xz, .bz2).{details}")


def _select_files(path: Path, request: _Request) -> DataFiles:
    knows_producers = request.rules.recognizes_producers
    if path.is_file():
        file = path if format_of(path) else _token_file_of_sidecar(path) or path
        if knows_producers and _shards_of_zeros({file}):
            return DataFiles([], [], recognized={_ONLY_ZEROS: [file]})
        return DataFiles([file], []) if format_of(file) else DataFiles([], [file])

    is_glob = not path.exists()
    roots = _glob(path) if is_glob else {path}
    root_of = {file: root for root in sorted(roots) for file in _walk(root, request.section, ())}
    sidecar_of = dict(zip(root_of, map_files(_token_file_of_sidecar, root_of), strict=True))
    candidates = {file for file in root_of if _may_be_data(file) and sidecar_of[file] not in root_of}
    explicit_extension = _explicit_extension(path) if is_glob else ""
    if knows_producers:
        data, recognized = _recognize(candidates, explicit_extension, request)
    else:
        data, recognized = _in_most_preferred_formats(candidates, explicit_extension), {}

    # A file that the glob itself matches was asked for, so only those found in folders are separated by split.
    matched = {_token_file_of_sidecar(root) or root for root in roots}
    splits = {file: split_of(file, request.rules, root_of[file]) for file in data - matched}
    if conflicting := {file for file, split in splits.items() if split == "conflicting"}:
        raise UserError(
            f"{format_paths(_sorted(conflicting))} is named both for training and for a held-out split. Rename it, or "
            f"set {request.section}.dataset_path to a glob that matches only the files that you want."
        )
    other_split = _of_other_split(splits, request.section)
    known = data.union(*recognized.values())
    left_out = {file for file in root_of.keys() - known if sidecar_of[file] not in known}
    groups = {reason: _sorted(files) for reason, files in recognized.items() if files}
    return DataFiles(_sorted(data - other_split), _sorted(left_out), _sorted(other_split), groups)


def _recognize(
    candidates: set[Path], explicit_extension: str, request: _Request
) -> tuple[set[Path], dict[str, set[Path]]]:
    """The data files, and the files that a producer left beside them, by what they are."""
    token_files = {file for file in candidates if format_of(file) == "tokens"}
    not_sidecars = {file for file in candidates if _token_file_of_sidecar(file) is None}
    side_files = producers.side_files(not_sidecars, has_token_files=bool(token_files))
    token_files -= side_files
    other_files = not_sidecars - token_files - side_files
    originals = _other_form_of_the_data(token_files, other_files, request)

    remaining = candidates - side_files - originals
    if request.sets_token_dtype and token_files - originals:
        remaining = _files_for_token_dtype(token_files - originals, other_files - originals, request)
    data = _in_most_preferred_formats(remaining, explicit_extension)
    if not any(map(size_of, data)):  # empty files must not displace data in a less preferred format
        data = _in_most_preferred_formats(set(filter(size_of, remaining)), explicit_extension) or data

    _refuse_unpaired_masks(side_files, token_files, data)
    zeros = _shards_of_zeros(data)
    copies = producers.copies(data - zeros)
    recognized = {
        "side files": side_files,
        "not tokens": originals - token_files,
        "tokens, while text_field asks for rows": originals & token_files,
        "parts of a merged file": copies,
        _ONLY_ZEROS: zeros,
    }
    return data - zeros - copies, recognized


def _other_form_of_the_data(token_files: set[Path], other_files: set[Path], request: _Request) -> set[Path]:
    """Where a producer has written tokens beside its input: the input, or the tokens if text_field asks for rows."""
    if not other_files:
        return set()
    outputs = producers.output_folders(token_files, other_files)
    if not request.sets_token_dtype:
        # Without a header or that key, only the name would say that a file holds tokens.
        for folder in sorted(folder for folder, files in outputs.items() if not _have_headers(files)):
            del outputs[folder]
            texts = {file for file in other_files if file.parent == folder and format_of(file)}
            if texts and producers.is_nanogpt_folder(folder) and not request.sets_text_field:
                raise UserError(
                    f"{folder} holds nanoGPT's tokens, and the text that they were made from. For the tokens, set "
                    f"{request.section}.token_dtype to uint16. For the text, which includes the validation split, give "
                    f"{_format_choice(texts, set())}."
                )
    if not outputs:
        return set()
    tokens = {file for files in outputs.values() for file in files}
    inputs = producers.inputs_among(other_files, outputs)
    undecided = {file for file in other_files - inputs if format_of(file) and size_of(file)}
    if request.sets_text_field and any(map(format_of, inputs | undecided)):
        return set() if request.sets_token_dtype else tokens
    if undecided and not request.sets_token_dtype:
        splits = {file: split_of(file, request.rules, folder) for folder in sorted(outputs) for file in outputs[folder]}
        reason = "it has token files, and other files that may be either their input or more data"
        raise AmbiguousFiles(reason, tokens - _of_other_split(splits, request.section), undecided)
    return inputs


def _files_for_token_dtype(token_files: set[Path], other_files: set[Path], request: _Request) -> set[Path]:
    """token_dtype asks for the token files, whatever the order of formats would choose."""
    with_rows = {file for file in other_files if format_of(file) not in (None, "text")}
    if request.sets_text_field and with_rows:
        raise AmbiguousFiles(
            "token_dtype asks for its token files, and text_field for its rows", token_files, with_rows
        )
    preferred = set(filter(has_preferred_format, token_files))
    if preferred and not _have_headers(token_files - preferred):
        raise AmbiguousFiles("it has token files of several formats", token_files - preferred, preferred)
    return token_files


def _have_headers(token_files: set[Path]) -> bool:
    return all(map_files(producers.has_header, token_files))


def _refuse_unpaired_masks(side_files: set[Path], token_files: set[Path], data: set[Path]) -> None:
    """A loss mask is checked when its token file is read, which needs to know which file that is."""
    folders = {file.parent for file in data if file.suffix == ".npy"}
    masks = {file for file in side_files if file.parent in folders and producers.is_mask(file)}
    if masks and (unpaired := masks - set(map(producers.loss_mask_of, token_files))):
        raise UserError(
            f"{format_paths(_sorted(unpaired))} looks like a loss mask, but every token of a token file is trained on. "
            f"{MASK_ADVICE}"
        )


def _shards_of_zeros(files: set[Path]) -> set[Path]:
    """The shards that dolma allocated and never wrote to. One that it did not finish is an error."""
    unwritten = dict(zip(files, map_files(producers.unwritten_part, files), strict=True))
    if unfinished := {file for file, part in unwritten.items() if part == "end"}:
        raise UserError(
            f"{format_paths(_sorted(unfinished))} ends in zeros, as a shard does if dolma is interrupted while it "
            "writes. Tokenize the data again, or move the shard away."
        )
    return {file for file, part in unwritten.items() if part == "all"}


def _in_most_preferred_formats(candidates: set[Path], explicit_extension: str) -> set[Path]:
    """The first of these groups that is not empty. The last is plain text with an extension that we do not know."""
    return (
        set(filter(has_preferred_format, candidates))
        or set(filter(_has_preferred_format_in_any_compression, candidates))
        or set(filter(format_of, (_token_file_of_sidecar(file) or file for file in candidates)))
        or {file for file in candidates if explicit_extension and fnmatchcase(_extension(file), explicit_extension)}
    )


def _of_other_split(splits: dict[Path, str | None], section: str) -> set[Path]:
    """Training leaves out the files that are named for validation. Validation takes only those, if there are any."""
    # "dev", "eval" and "test" are also common names for a trial, so they are splits only beside a training split.
    names = producers.HELD_OUT_SPLITS if "training" in splits.values() else ("validation",)
    held_out = [{file for file, split in splits.items() if split == name} for name in names]
    if section == "training":
        return set().union(*held_out)
    wanted = next(filter(None, held_out), None)
    return splits.keys() - wanted if wanted else set()


def _glob(pattern: Path) -> set[Path]:
    if isinstance(pattern, BucketPath):
        return set(pattern.expand())
    return set(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207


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
        for child in path.iterdir():
            if not child.is_dir():
                yield child
            elif child.name.startswith((".", "__MACOSX", "lost+found")):
                continue
            elif (child / ".lock").exists() or (child / ".lease.json").exists():
                yield child  # a run's dump folder or checkpoints are not entered, and the log lists them as not data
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


def split_of(path: Path, rules: ReadingRules, root: Path) -> str | None:
    """The split that a token file is named for, together with the folders between `root` and the file."""
    if not rules.recognizes_producers:
        return "validation" if _FIRST_VALIDATION_NAMES.fullmatch(path.name) else None
    if format_of(path) != "tokens":
        return None
    return producers.split_named_by(*path.relative_to(root).parts)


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
    folder = common_folder([path.absolute() for path in sizes if _extension(path) == extension])
    pattern = _pattern_in(folder, f"**/*{extension}")
    return f" To include files of another kind, give a glob that names their extension, such as '{pattern}'."


def _pattern_in(folder: Path, pattern: str) -> str:
    return glob.escape(str(folder / "_")).removesuffix("_") + pattern


def common_folder(files: Sequence[Path]) -> Path:
    depth = len(os.path.commonprefix([file.parts[:-1] for file in files]))  # noqa: RUF071
    return files[0].parents[len(files[0].parts) - 1 - depth]


def _sorted(paths: set[Path]) -> list[Path]:
    """Sorts in the same order on every system. macOS stores accented characters decomposed."""
    return sorted(paths, key=lambda path: [unicodedata.normalize("NFC", part) for part in path.parts])


def _format_choice(files: Collection[Path], others: Collection[Path]) -> str:
    """A value of dataset_path that selects these files and none of the others, or else a list of the files."""
    paths = _sorted(set(files))
    names = [path.name for path in paths]
    if len(paths) > 1 and len({path.parent for path in paths}) == 1:
        start = os.path.commonprefix(names)  # noqa: RUF071
        end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
        pattern = _pattern_in(paths[0].parent, f"{glob.escape(start)}*{glob.escape(end)}")
        if not any(fnmatchcase(str(other), pattern) for other in others):
            return f"'{pattern}'"
    return format_paths(paths)


def format_paths(paths: Sequence[Path]) -> str:
    if len(paths) <= 8:
        return ", ".join(map(str, paths))
    return f"{', '.join(map(str, paths[:4]))} … {paths[-1]} ({len(paths):,} files)"


def file_id(path: Path) -> FileId | None:
    if is_remote(path):
        return str(path)
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino or hash(path.resolve())  # some network file systems have no inode numbers
