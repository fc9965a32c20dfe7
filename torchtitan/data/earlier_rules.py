"""Keeps a resumed run on the reading rules that it started with, and warns where they matter. Imports no torch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torchtitan.config.schema import Config, DatasetConfig, ValidationConfig
from torchtitan.data.catalog import Dataset, file_ids_of, find_dataset
from torchtitan.data.files.discovery import format_of, format_paths
from torchtitan.data.mix_history import SourceEntry
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules
from torchtitan.data.tokens.cache import CacheEntry
from torchtitan.data.tokens.loading import EncodingOptions, open_files
from torchtitan.errors import UserError
from torchtitan.utils.log import logger
from torchtitan.utils.remote import user_location
from torchtitan.utils.store import once

_COMPARED_TOKENS = 1 << 20  # the comparison runs at every resume, so it must not tokenize a large source again


def rules_of_sources(
    config: Config, recorded: Sequence[SourceEntry], get_options: Callable[[], EncodingOptions]
) -> list[ReadingRules]:
    """For each configured source, the rules of the recorded source that it continues, or the latest if it is new.

    The name usually decides. A source that was moved is opened under the earlier rules, to recognize it by its content.
    """
    names = [source.source_name for source in config.training.datasets]
    all_rules = []
    for source, name in zip(config.training.datasets, names, strict=True):
        same_name = [entry for entry in recorded if entry.name == name]
        versions = {entry.reading_rules for entry in same_name}
        if len(versions) == 1 and len(same_name) >= names.count(name):
            all_rules.append(ReadingRules.stored(versions.pop()))
        else:
            possible = same_name or [entry for entry in recorded if entry.name not in names]
            all_rules.append(_rules_by_content(source, possible, config.validation, get_options))
    return all_rules


def _rules_by_content(
    source: DatasetConfig,
    recorded: Sequence[SourceEntry],
    validation: ValidationConfig,
    get_options: Callable[[], EncodingOptions],
) -> ReadingRules:
    for rules in sorted({ReadingRules.stored(entry.reading_rules) for entry in recorded} - {LATEST_RULES}):
        identities = {entry.identity for entry in recorded if entry.reading_rules == rules.version}
        with suppress(UserError):  # then it is not a source that these rules have read
            full = find_dataset(source, "training", rules)
            for dataset in (full.without(file_ids_of(validation, "validation", rules)), full):
                if dataset.identity(get_options(), validation.held_out_share or 0) in identities:
                    return rules
    return LATEST_RULES


def names_same_data(config: DatasetConfig, saved: Mapping[str, Any]) -> bool:
    """Whether a section of the config names the same dataset as the section that a checkpoint has stored."""

    def location(dataset: str | None, path: str | None) -> Any:
        place = user_location(path) if dataset == "local" and path else path
        return dataset, place.resolve() if isinstance(place, Path) else place

    is_same_place = location(config.dataset, config.dataset_path) == location(
        saved["dataset"], saved.get("dataset_path")
    )
    other_keys = ("dataset_subset", "dataset_split", "text_field", "token_dtype")
    return is_same_place and all(getattr(config, key) == saved.get(key) for key in other_keys)


def warn_if_a_new_run_would_differ(dataset: Dataset, validation: ValidationConfig, options: EncodingOptions) -> None:
    if dataset.rules == LATEST_RULES or not (dataset.files or dataset.config.is_streamed):
        return
    try:
        difference = _difference(dataset, validation, options)
    except UserError as error:
        difference = f"would refuse it: {str(error).rstrip('.')}"
    if difference:
        logger.warning(
            f"  This run reads {dataset.name} as the release that started it did. A new run {difference}. To read it "
            "as a new run does, reset the data position with --checkpoint.exclude_from_loading dataloader."
        )


def _difference(old: Dataset, validation: ValidationConfig, options: EncodingOptions) -> str | None:
    """What a new run would do differently, as a phrase. This adds no tokens to the cache."""
    new = find_dataset(old.config, old.section)
    if new.section == "training":
        new = new.without(file_ids_of(validation, "validation", LATEST_RULES))
    if old.files and new.files:
        old_files, new_files = set(old.files.taken), set(new.files.taken)
        changes = {
            "leave out": [path for path in old.files.taken if path not in new_files],
            "take": [path for path in new.files.taken if path not in old_files],
        }
        if phrases := [f"would {verb} {format_paths(paths)}" for verb, paths in changes.items() if paths]:
            return ", and ".join(phrases)
        if token_files := [path for path in new.files.taken if format_of(path) == "tokens"]:  # checks their loss masks
            open_files(token_files, "", replace(options, rules=new.rules), token_dtype=new.config.token_dtype)
    if old.kind != new.kind:
        return f"would read its rows as {new.kind}"
    if old.kind == "text":
        return None  # all versions tokenize text alike

    # Ranks that see the same files compute the same paths, and so share the work.
    entries = old.cache_entries(options)[0], new.cache_entries(options)[0]
    return once([entry.path.name for entry in entries], partial(_compare_first_tokens, *entries))


def _compare_first_tokens(old: CacheEntry, new: CacheEntry) -> str | None:
    tokens = old.preview(_COMPARED_TOKENS)
    if tokens != new.preview(_COMPARED_TOKENS):
        return "would get other tokens from it, or train on other parts of them"
    if len(tokens) < _COMPARED_TOKENS * old.encoder.dtype.itemsize:
        return None
    return f"gets the same first {_COMPARED_TOKENS:,} tokens from it, but may differ after those"
