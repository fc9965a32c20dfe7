"""Opens all of a run's datasets, and logs what is and is not trained on. Imports no torch.

`open_data` is the entry point, both for training and for `torchtitan prepare`.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torchtitan.config.schema import Config, ValidationConfig
from torchtitan.data.account import log_account, log_held_out_account, log_stream_account
from torchtitan.data.catalog import Dataset, file_ids_of
from torchtitan.data.chat.packing import Examples
from torchtitan.data.earlier_rules import warn_if_a_new_run_would_differ
from torchtitan.data.files.discovery import FileId, common_folder, file_id, format_paths, split_of
from torchtitan.data.files.rows import DEFAULT_TEXT_FIELD
from torchtitan.data.sources import RowDataset, ShuffledCorpus, Source
from torchtitan.data.streaming.stream import Stream
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.encoders import TextEncoder, TokenIdsEncoder
from torchtitan.data.tokens.loading import EncodingOptions
from torchtitan.errors import UserError
from torchtitan.utils.log import logger
from torchtitan.utils.remote.credentials import has_credentials


@dataclass(frozen=True)
class Data:
    """A run's opened datasets."""

    sources: list[Source]
    validation: list[RowDataset]


def open_data(
    config: Config,
    training: list[Dataset],
    validation: Dataset | None,
    options: EncodingOptions,
    global_batch_size: int,
    resumed: Collection[str],
) -> Data:
    """Tokenizes whatever is not cached.

    `global_batch_size` is the unit of validation.steps. `resumed` has the identities of the checkpoint's sources.
    """
    validation_datasets = [validation] if validation else []
    for warning in _input_warnings([*training, *validation_datasets], options.skip_bad):
        logger.warning(warning)

    sources: list[Source] = []
    validation_data = []
    validation_seq_len = config.validation.seq_len or config.training.seq_len
    for index, dataset in enumerate(_exclude_validation_files(training, config.validation, options, resumed)):
        shuffle_key = f"{config.debug.seed}/{index}"
        source: Source
        if dataset.is_read_during_training:
            source = Stream(dataset.streamed, _stream_encoder(dataset, options), config.training, shuffle_key)
            log_stream_account(dataset, source)
        else:
            tokens, records = dataset.open_with_records(options)
            kept, held_out = tokens.split(config.validation.held_out_share or 0)
            source = _training_source(dataset.name, kept, len(held_out), config.training.seq_len, shuffle_key)
            log_account(dataset, records, len(tokens), source.corpus, config.training.seq_len, len(held_out))
            if config.validation.enable and config.validation.held_out_share:
                validation_data.append(_validation_data(held_out, validation_seq_len, dataset.name))
                log_held_out_account(dataset, validation_data[-1])
        source.name = dataset.name
        source.rules = dataset.rules
        sources.append(source)
        warn_if_a_new_run_would_differ(dataset, config.validation, options)

    if validation:
        steps = config.validation.steps
        max_tokens = steps * global_batch_size * validation_seq_len + 1 if steps > 0 else None
        tokens, records = validation.open_with_records(options, max_tokens)
        validation_data.append(_validation_data(tokens, validation_seq_len, validation.name))
        log_account(validation, records, len(tokens), validation_data[-1], validation_seq_len)
        warn_if_a_new_run_would_differ(validation, config.validation, options)
    return Data(sources, validation_data)


def _stream_encoder(dataset: Dataset, options: EncodingOptions) -> TextEncoder | TokenIdsEncoder:
    if dataset.kind == "token ids":
        return TokenIdsEncoder(options.vocab_size, dataset.rules)
    return TextEncoder(options.require_tokenizer())


def _training_source(
    name: str, tokens: Corpus | Examples, held_out_tokens: int, seq_len: int, shuffle_key: str
) -> ShuffledCorpus:
    corpus = _pack_if_conversations(tokens, seq_len, name, "training")
    if len(corpus) + held_out_tokens == 0:
        raise UserError(f"{name} is empty.")
    source = ShuffledCorpus(name, corpus, seq_len, shuffle_key)
    if source.count < 1:
        raise UserError(
            f"{name} has {len(corpus)} tokens to train on, less than one sequence of "
            f"training.seq_len + 1 = {seq_len + 1}. Add data, or lower training.seq_len."
        )
    return source


def _validation_data(tokens: Corpus | Examples, seq_len: int, name: str) -> RowDataset:
    corpus = _pack_if_conversations(tokens, seq_len, name, "validation")
    if len(corpus) < 2:
        raise UserError("The validation data is empty. Check validation.dataset_path, or raise held_out_share.")
    return corpus


def _pack_if_conversations(tokens: Corpus | Examples, seq_len: int, name: str, section: str) -> RowDataset:
    return tokens.packed(seq_len, name, section) if isinstance(tokens, Examples) else tokens


def _input_warnings(datasets: list[Dataset], skip_bad: bool) -> Iterator[str]:
    """Warnings about credentials, files that are left out, and options that have no effect on this data."""
    for dataset in datasets:
        config, section, name = dataset.config, dataset.section, dataset.name
        if has_credentials(config.dataset_path or ""):  # refused for files, but streams have always taken such URLs
            yield f"{section}.dataset_path has a password or a signature, which goes into the log and saved configs."
        if dataset.files and (warning := dataset.files.warning()):
            yield f"{section}.dataset_path {name}: {warning}"
        has_rows = dataset.formats - {"text", "tokens"} if dataset.files else config.dataset != "builtin"
        if config.text_field != DEFAULT_TEXT_FIELD and not has_rows:
            yield f"{section}.text_field = {config.text_field!r} has no effect: {name} has no rows with fields."
        if config.token_dtype and "tokens" not in dataset.formats:
            yield f"{section}.token_dtype has no effect: {name} has no token files."
    if skip_bad and all(dataset.formats == {"tokens"} for dataset in datasets):
        yield "training.skip_bad_documents has no effect on token files."


def _exclude_validation_files(
    training: list[Dataset], validation: ValidationConfig, options: EncodingOptions, resumed: Collection[str]
) -> list[Dataset]:
    """Removes the validation files from the training datasets.

    This happens even if validation is disabled, so that enabling it later does not change the training data. Each
    dataset's own rules find the validation files, so that a resumed run leaves out the same ones as before.
    """
    all_rules = sorted({dataset.rules for dataset in training})
    validation_files = {rules: file_ids_of(validation, "validation", rules) for rules in all_rules}
    training = [_without_files(dataset, validation_files[dataset.rules], options, resumed) for dataset in training]

    for dataset in training:
        if not dataset.files:
            continue
        paths = dataset.files.taken
        root = common_folder(paths)
        splits = ("validation", "development", "conflicting")
        suspicious = [path for path in paths if split_of(path, dataset.rules, root) in splits]
        if 0 < len(suspicious) < len(paths):
            logger.warning(
                f"{format_paths(suspicious)} is named like validation data, but is trained on. To leave it out, "
                "name it in validation.dataset_path, or give a path that selects only the training files."
            )
    return training


def _without_files(
    dataset: Dataset, validation_files: frozenset[FileId], options: EncodingOptions, resumed: Collection[str]
) -> Dataset:
    """The dataset without the validation files, unless nothing would remain or the run has already trained on them."""
    overlap = [path for path in dataset.local_paths() if file_id(path) in validation_files] if validation_files else []
    if not overlap:
        return dataset
    leak = f"The validation data {format_paths(overlap)} is also trained on, so its loss will look too good"
    reduced = dataset.without(validation_files)
    if reduced is dataset:
        logger.warning(f"{leak}: it is all of a training source. Use other files, or validation.held_out_share.")
        return dataset
    if _checkpoint_used_all_files(dataset, reduced, resumed, options):
        logger.warning(
            f"{leak}: the run that wrote the checkpoint trained on it, and resumes with the same files. To leave it "
            "out, reset the data position with --checkpoint.exclude_from_loading dataloader."
        )
        return dataset
    logger.info(f"Left out of training, as it is validation data: {format_paths(overlap)}")
    return reduced


def _checkpoint_used_all_files(
    full: Dataset, reduced: Dataset, resumed: Collection[str], options: EncodingOptions
) -> bool:
    """Whether the checkpoint's sources include the full dataset. Sources are identified by their tokens."""
    if not resumed:
        return False
    # If the full dataset is not cached, the run probably used the reduced one. Try that first, so that neither is
    # tokenized only to be ruled out, unless the cache has been lost.
    is_cached = not full.files or all(entry.load() for entry in full.cache_entries(options))
    if not is_cached and reduced.identity(options) in resumed:
        return False
    return full.identity(options) in resumed
