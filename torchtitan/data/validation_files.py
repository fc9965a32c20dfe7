"""Keeps the validation files out of the training data, except in a run that has already trained on them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torchtitan.config.schema import Config
from torchtitan.data.catalog import Dataset, find_dataset
from torchtitan.data.files.discovery import FileId, file_id, is_named_for_validation, listed
from torchtitan.data.tokens.from_files import Tokenizing, is_tokenized
from torchtitan.errors import UserError
from torchtitan.utils.log import logger


def without_validation_files(
    config: Config, datasets: list[Dataset], how: Tokenizing, saved_sources: Callable[[], set[str]]
) -> list[Dataset]:
    """The datasets without them, even with validation off, so that turning it on changes nothing.

    `saved_sources` gives the identities of the sources that the run goes on with from a checkpoint.
    """
    try:
        files = _files_of(find_dataset(config.validation, "validation"))
    except UserError:
        if config.validation.enable:
            raise
        files = []
    if held_out := frozenset(filter(None, map(file_id, files))):
        datasets = [_without(held_out, dataset, how, saved_sources) for dataset in datasets]
    for taken in (dataset.files.taken for dataset in datasets if dataset.files):
        if 0 < len(named := list(filter(is_named_for_validation, taken))) < len(taken):
            logger.warning(
                f"{listed(named)} is named like validation data, and is trained on because the glob matches it. "
                "To leave it out, give the folder, or name it in validation.dataset_path."
            )
    return datasets


def _files_of(dataset: Dataset) -> list[Path]:
    if dataset.files:
        return dataset.files.taken
    return dataset.streamed.split_files() if dataset.config.is_streamed else []


def _without(
    held_out: frozenset[FileId], whole: Dataset, how: Tokenizing, saved_sources: Callable[[], set[str]]
) -> Dataset:
    kept: list[Path] = []
    shared: list[Path] = []
    for path in _files_of(whole):
        (shared if file_id(path) in held_out else kept).append(path)
    if not shared:
        return whole
    trained_on = f"The validation data {listed(shared)} is also trained on, so its loss will look too good"
    if not kept:
        logger.warning(f"{trained_on}: it is all of a training source. Use other files, or validation.held_out_share.")
        return whole
    part = replace(whole, files=replace(whole.files, taken=kept)) if whole.files else replace(whole, left_out=held_out)
    if _was_saved_with(whole, part, saved_sources(), replace(how, mask_documents=False)):
        logger.warning(
            f"{trained_on}: the checkpoint's run had it among its training files, and goes on as it began. To leave "
            "it out, start the data afresh with --checkpoint.exclude_from_loading dataloader."
        )
        return whole
    logger.info(f"Left out of training, as it is validation data: {listed(shared)}")
    return part


def _was_saved_with(whole: Dataset, part: Dataset, saved: set[str], how: Tokenizing) -> bool:
    """Whether the checkpoint knows the whole source, as told by its content."""
    if not saved:
        return False
    # Neither list of files is tokenized only to be ruled out, unless the cache has been lost.
    how = replace(how, kind=whole.kind)
    is_at_hand = not whole.files or is_tokenized(whole.files.taken, whole.config.text_field, how)
    if not is_at_hand and _identity(part, how) in saved:
        return False
    return _identity(whole, how) in saved


def _identity(dataset: Dataset, how: Tokenizing) -> str:
    if dataset.files or dataset.kind == "conversations":
        return dataset.open(how).digest
    return dataset.streamed.identity()
