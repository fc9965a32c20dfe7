"""What nanoGPT, llm.c, Megatron, datatrove, dolma and OLMo leave in a folder besides their training tokens.

These tools are called *producers*. Everything here goes by file names, sizes and a few bytes, so that it stays quick
for thousands of shards. discovery.py applies it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from torchtitan.data.files.bucket import entry_exists

NUMPY_MAGIC = b"\x93NUMPY"
# For each magic number: the version, the dtype, and the token that starts a document (GPT-2's EOS or Llama 3's BOS).
LLM_C_VARIANTS = {20240520: (1, "<u2", 50256), 20240801: (7, "<u4", 128000)}
_LLM_C_MAGICS = [number.to_bytes(4, "little") for number in LLM_C_VARIANTS]
MASK_ADVICE = "Give the conversations as messages. To train on all the tokens, move the masks to another folder."

# These are matched against the last two components of a path, and only among token files.
_SIDE_FILES = re.compile(
    r"""
    .*/[0-9a-f]{32}(-\w+Dataset-.*|_\w*index\.npy|\.dsc)  # Megatron's cached sample indices
    |.*/\d+_workers\.json                                 # its search for the best number of workers
    |.*/global_indices.*\.npy                             # OLMo's cached data order
    |dataset-(common|[0-9a-f]{64})/.*                     # OLMo-core's work_dir
    |.*/dataset_statistics\.(json|txt)                    # written with OLMo's fine-tuning data
    |.*/\d+\.done|.*\.done\.txt|.*/part-\d+-\d+\.tmp      # dolma's progress markers, and a shard that it was trimming
    |.*\.ds\.metadata|.*_unshuffled\.ds\.index            # datatrove's total for merged files, and a leftover index
    |.*/meta\.pkl                                         # nanoGPT's vocabulary
    |.*/(tokenizer(_config)?|special_tokens_map|added_tokens|([\w.]+-)*vocab)\.json
    |.*/(([\w.]+-)*merges\.txt|tokenizer\.model|chat_template\.jinja)
    """,
    re.VERBOSE,
)
# These are relative to a logging_dir of datatrove, which may also be the folder of its output.
_DATATROVE_LOGS = re.compile(
    r"executor\.(json|pik)|(stats|ranks_to_run)\.json|launch_script\.slurm"
    r"|stats/\d+\.json|completions/\d+|logs/task_\d+\.log|slurm_logs/[^/]+"
)
_LOSS_MASK = re.compile(r"(?P<before>.*)labels?_mask(?P<after>.*\.npy)")
_MASKED_TOKENS = re.compile(r"(?P<before>.*)(token|input)_ids(?P<after>.*\.npy)")
_DOLMA_SHARD = re.compile(r"part-\d+-\d+\.npy")

_MEGATRON_OUTPUT = re.compile(r".+_(document|sentence)\.bin")
_PART_NUMBER = re.compile(r"_(0|[1-9]\d{0,5})(?=[_.])")
_SPLIT_INTO_SENTENCES = re.compile(r".+_ss(_\d+)?\.jsonl?")
_DATATROVE_TASK = re.compile(r"(?P<task>(.+?_)??\d{5})(_\d{5})?_(?P<stage>un|doc_|chunk_|)shuffled\.ds")
_DATATROVE_MERGED = re.compile(r"\d{3}_.+\.ds")

_SPLIT_OF_WORD = {
    "train": "training",
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("dev", "eval"), "development"),
    "test": "test",
}
HELD_OUT_SPLITS = ("validation", "development", "test")  # in the order in which validation prefers them


class AmbiguousFiles(Exception):
    """Only the user can decide between two sets of files. The message gives the reason."""

    def __init__(self, reason: str, first: Collection[Path], second: Collection[Path]) -> None:
        super().__init__(reason)
        self.choices = (set(first), set(second))


def side_files(files: set[Path], *, has_token_files: bool) -> set[Path]:
    """The caches, logs, loss masks and tokenizer files among these."""
    found = set()
    if has_token_files:
        found = {file for file in files if _SIDE_FILES.fullmatch(f"{file.parent.name}/{file.name}") or is_mask(file)}
    if log_folders := {file.parent for file in files if file.name == "executor.json"}:
        for file in files:
            folders = log_folders.intersection(file.parents[:2])
            if any(_DATATROVE_LOGS.fullmatch(file.relative_to(folder).as_posix()) for folder in folders):
                found.add(file)
    return found


def is_mask(path: Path) -> bool:
    return path.name.endswith(".ds.loss") or _LOSS_MASK.fullmatch(path.name) is not None


def loss_mask_of(token_file: Path) -> Path | None:
    """The file in which datatrove or OLMo stores, with one byte for each of these tokens, whether it is trained on."""
    names = [f"{token_file.name}.loss"] if token_file.suffix == ".ds" else []
    if match := _MASKED_TOKENS.fullmatch(token_file.name):
        names = [f"{match['before']}{word}{match['after']}" for word in ("labels_mask", "label_mask")]
    return next(filter(entry_exists, map(token_file.with_name, names)), None)


def _words(name: str) -> list[str]:
    return re.split(r"\d*[_.\-/]", name.lower())


def split_named_by(*names: str) -> str | None:
    """The split that the words of these names stand for, or "conflicting" for both training and a held-out split."""
    named = {_SPLIT_OF_WORD.get(word) for word in _words("/".join(names))}
    held_out = next((split for split in HELD_OUT_SPLITS if split in named), None)
    if "training" in named:
        return "conflicting" if held_out else "training"
    return held_out


def output_folders(token_files: set[Path], other_files: set[Path]) -> dict[Path, set[Path]]:
    """The folders in which other files may be a producer's input, each with the token files that it wrote there.

    That shows in files or subfolders for training and for held-out tokens, or in Megatron's copies of its input.
    """
    split_of_name = cache(split_named_by)
    splits: dict[Path, set[str | None]] = defaultdict(set)
    tokens: dict[Path, set[Path]] = defaultdict(set)
    for file in token_files:
        tokens[file.parent].add(file)
        for path in (file, *file.parents):
            if split := split_of_name(path.name):
                splits[path.parent].add(split)
                tokens[path.parent].add(file)
    folders = {folder for folder, found in splits.items() if "training" in found and found & {*HELD_OUT_SPLITS}}

    of_megatron = {file.parent for file in token_files if _is_megatron_output(file)}
    inputs = {file for file in other_files if file.parent in of_megatron}
    copied = {*_megatron_partitions(inputs), *(file for file in inputs if _SPLIT_INTO_SENTENCES.fullmatch(file.name))}
    return {folder: tokens[folder] for folder in folders | {file.parent for file in copied}}


def inputs_among(other_files: set[Path], outputs: dict[Path, set[Path]]) -> set[Path]:
    """The files beside a producer's tokens, and those in a subfolder that is named as the tokens are.

    llm.c makes TinyStories_train.bin from the folder TinyStories_all_data.
    """
    tokens = {file for files in outputs.values() for file in files}
    beside = outputs.keys() | {file.parent for file in tokens}
    names = {(file.parent, word) for file in tokens if (word := _words(file.name)[0]) and word not in _SPLIT_OF_WORD}
    return {
        file
        for file in other_files
        if file.parent in beside or any((folder.parent, _words(folder.name)[0]) in names for folder in file.parents)
    }


def has_header(token_file: Path) -> bool:
    """Whether the file, or an index beside it, says that it holds tokens."""
    if token_file.suffix == ".ds" or (token_file.suffix == ".bin" and token_file.with_suffix(".idx").exists()):
        return True
    return _first_bytes(token_file, len(NUMPY_MAGIC)).startswith((NUMPY_MAGIC, *_LLM_C_MAGICS))


def is_nanogpt_folder(folder: Path) -> bool:
    """nanoGPT writes next to the script that it runs."""
    has_tokens = (folder / "train.bin").exists() and (folder / "val.bin").exists()
    return has_tokens and any((folder / name).exists() for name in ("prepare.py", "meta.pkl"))


def _is_megatron_output(path: Path) -> bool:
    return _MEGATRON_OUTPUT.fullmatch(path.name) is not None


def unwritten_part(path: Path) -> str | None:
    """If this is a shard of dolma, the part of it that is still zeros: "all", "end" or None.

    dolma allocates each shard at its full size. It trims the shard when it closes it, and only if it wrote something.
    """
    if path.suffix != ".npy" or not (_DOLMA_SHARD.fullmatch(path.name) or path.with_suffix(".csv.gz").exists()):
        return None
    head = _first_bytes(path, 4096)
    if not head or head.startswith(NUMPY_MAGIC):
        return None
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 16))
        if any(file.read()):  # a document ends with EOS, which may be 0, but not with four of them
            return None
    return "end" if any(head) else "all"


def copies(files: set[Path]) -> set[Path]:
    """The files whose content is also in other files of this set. Raises `AmbiguousFiles` if that is not certain."""
    found = set(_megatron_partitions(files))
    for file in sorted(file for file in files - found if file.name.endswith("_document.bin")):
        if (by_sentence := file.with_name(file.name.removesuffix("document.bin") + "sentence.bin")) in files:
            raise AmbiguousFiles("Megatron wrote the same text by document and by sentence", [file], [by_sentence])
    return found | _datatrove_copies({file for file in files if file.suffix == ".ds"})


def _megatron_partitions(files: set[Path]) -> Iterator[Path]:
    """--partitions leaves X_0.jsonl, X_1.jsonl, ... beside X.jsonl, and their tokens beside the merged file."""
    parts_of: dict[Path, dict[int, Path]] = defaultdict(dict)
    for file in files:
        if _is_megatron_output(file) or file.suffix in (".json", ".jsonl"):
            for match in _PART_NUMBER.finditer(file.name):
                whole = file.with_name(file.name[: match.start()] + file.name[match.end() :])
                if whole in files:
                    parts_of[whole][int(match[1])] = file
    for whole, parts in sorted(parts_of.items()):
        if len(parts) > 1 and _total_size(parts.values()) == _total_size([whole]) and _starts_alike(whole, parts):
            yield from parts.values()
        elif _is_megatron_output(whole) and _starts_alike(whole, parts):
            reason = f"{whole} was merged from the partitions beside it, but is not as large as they are together"
            raise AmbiguousFiles(reason, [whole], parts.values())


def _starts_alike(whole: Path, parts: dict[int, Path]) -> bool:
    """Megatron deals out the lines of its input, so only the first line of the first part is in the same place."""
    start = _first_bytes(parts[0], 256) if 0 in parts else b""
    if not _is_megatron_output(whole):
        start = start.partition(b"\n")[0]
    return bool(start) and _first_bytes(whole, len(start)) == start


def _datatrove_copies(files: set[Path]) -> set[Path]:
    """Each step of a datatrove pipeline writes all tokens again: shuffling, merging and shuffling contexts."""
    stages: dict[tuple[Path, str], dict[str, set[Path]]] = defaultdict(lambda: defaultdict(set))
    for file in sorted(files):
        if match := _DATATROVE_TASK.fullmatch(file.name):
            stages[file.parent, match["task"]][match["stage"]].add(file)
    for by_stage in stages.values():
        if len(by_stage) > 1:
            first, second, *_ = by_stage.values()
            raise AmbiguousFiles("datatrove was interrupted while it shuffled, and left two copies", first, second)

    indexed = {file for file in files if file.with_name(f"{file.name}.index").exists()}
    indexed_names = {file.name for file in indexed}
    if unindexed := {file for file in files - indexed if file.name in indexed_names}:
        reason = "datatrove's context shuffler seems to have copied some files, under the same names"
        raise AmbiguousFiles(reason, indexed, unindexed)

    of_tasks = {file for by_stage in stages.values() for stage in by_stage.values() for file in stage}
    merged = {file for file in files - of_tasks if _DATATROVE_MERGED.fullmatch(file.name)}
    if not (merged and of_tasks):
        return set()
    if _total_size(merged) != _total_size(of_tasks):
        reason = "it has files that datatrove merged, and also unmerged ones, which may hold the same tokens"
        raise AmbiguousFiles(reason, merged, of_tasks)
    return of_tasks


def _first_bytes(path: Path, count: int) -> bytes:
    """Empty if the file cannot be read, which its reader will report."""
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError:
        return b""


def _total_size(paths: Collection[Path]) -> int:
    return sum(map(size_of, paths))


def size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
