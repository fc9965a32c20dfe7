"""Opens all of a run's datasets, and logs what is and is not trained on. Imports no torch.

`open_data` is the entry point, both for training and for `torchtitan prepare`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torchtitan.config.schema import Config, ValidationConfig
from torchtitan.data.catalog import Dataset, find_dataset
from torchtitan.data.chat.packing import Examples
from torchtitan.data.files.discovery import FileId, file_id, format_paths, is_named_for_validation
from torchtitan.data.sources import RowDataset, ShuffledCorpus, Source
from torchtitan.data.streaming.stream import Stream
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.encoders import TextEncoder, TokenIdsEncoder
from torchtitan.data.tokens.loading import EncodingOptions, are_files_cached
from torchtitan.errors import UserError
from torchtitan.utils.log import logger

# Returns the identities of the sources whose position the run restores from a checkpoint.
GetResumedSources = Callable[[], set[str]]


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
    get_resumed_sources: GetResumedSources,
) -> Data:
    """Tokenizes whatever is not cached. `global_batch_size` is the unit of validation.steps."""
    validation_datasets = [validation] if validation else []
    for warning in _unused_input_warnings([*training, *validation_datasets], options.skip_bad):
        logger.warning(warning)
    training = _exclude_validation_files(training, config.validation, options, get_resumed_sources)
    for dataset in (*training, *validation_datasets):
        _log_dataset(dataset)

    sources: list[Source] = []
    validation_data = []
    validation_seq_len = config.validation.seq_len or config.training.seq_len
    for index, dataset in enumerate(training):
        shuffle_key = f"{config.debug.seed}/{index}"
        if dataset.is_read_during_training:
            sources.append(Stream(dataset.streamed, _stream_encoder(dataset, options), config.training, shuffle_key))
            continue
        kept, held_out = dataset.open(options).split(config.validation.held_out_share or 0)
        sources.append(_training_source(dataset.name, kept, len(held_out), config.training.seq_len, shuffle_key))
        if config.validation.enable and config.validation.held_out_share:
            validation_data.append(_pack_if_conversations(held_out, validation_seq_len, dataset.name, "validation"))

    if validation:
        steps = config.validation.steps
        max_tokens = steps * global_batch_size * validation_seq_len + 1 if steps > 0 else None
        tokens = validation.open(options, max_tokens)
        validation_data.append(_pack_if_conversations(tokens, validation_seq_len, validation.name, "validation"))
    if any(len(corpus) < 2 for corpus in validation_data):
        raise UserError("The validation data is empty. Check validation.dataset_path, or raise held_out_share.")
    return Data(sources, validation_data)


def _stream_encoder(dataset: Dataset, options: EncodingOptions) -> TextEncoder | TokenIdsEncoder:
    if dataset.kind == "token ids":
        return TokenIdsEncoder(options.vocab_size)
    return TextEncoder(options.require_tokenizer())


def _training_source(
    name: str, tokens: Corpus | Examples, held_out_tokens: int, seq_len: int, shuffle_key: str
) -> Source:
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


def _pack_if_conversations(tokens: Corpus | Examples, seq_len: int, name: str, section: str) -> RowDataset:
    return tokens.packed(seq_len, name, section) if isinstance(tokens, Examples) else tokens


def _log_dataset(dataset: Dataset) -> None:
    if dataset.files:
        logger.info(f"Files for {dataset.section}: {dataset.files.describe()}")
    elif dataset.kind == "conversations":
        logger.info(f"{dataset.name} holds conversations: it is read in full, so training.stream_* do not apply to it.")


def _unused_input_warnings(datasets: list[Dataset], skip_bad: bool) -> Iterator[str]:
    """Warnings about files that are left out, and about options that have no effect on this data."""
    for dataset in datasets:
        config, section, name = dataset.config, dataset.section, dataset.name
        if dataset.files and (warning := dataset.files.warning()):
            yield f"{section}.dataset_path {name}: {warning}"
        has_rows = dataset.formats - {"text", "tokens"} if dataset.files else config.dataset != "builtin"
        if config.text_field != "text" and not has_rows:
            yield f"{section}.text_field = {config.text_field!r} has no effect: {name} has no rows with fields."
        if config.token_dtype and "tokens" not in dataset.formats:
            yield f"{section}.token_dtype has no effect: {name} has no token files."
    if skip_bad and all(dataset.formats == {"tokens"} for dataset in datasets):
        yield "training.skip_bad_documents has no effect on token files."


def _exclude_validation_files(
    training: list[Dataset],
    validation: ValidationConfig,
    options: EncodingOptions,
    get_resumed_sources: GetResumedSources,
) -> list[Dataset]:
    """Removes the validation files from the training datasets.

    This happens even if validation is disabled, so that enabling it later does not change the training data.
    """
    try:
        validation_paths = find_dataset(validation, "validation").local_paths()
    except UserError:
        if validation.enable:
            raise
        validation_paths = []
    if validation_files := frozenset(filter(None, map(file_id, validation_paths))):
        training = [_without_files(dataset, validation_files, options, get_resumed_sources) for dataset in training]

    for paths in (dataset.files.taken for dataset in training if dataset.files):
        suspicious = [path for path in paths if is_named_for_validation(path)]
        if 0 < len(suspicious) < len(paths):
            logger.warning(
                f"{format_paths(suspicious)} is named like validation data, and is trained on because the glob "
                "matches it. To leave it out, give the folder, or name it in validation.dataset_path."
            )
    return training


def _without_files(
    dataset: Dataset,
    validation_files: frozenset[FileId],
    options: EncodingOptions,
    get_resumed_sources: GetResumedSources,
) -> Dataset:
    """The dataset without the validation files, unless nothing would remain or the run has already trained on them."""
    is_validation = {path: file_id(path) in validation_files for path in dataset.local_paths()}
    overlap = [path for path in is_validation if is_validation[path]]
    remaining = [path for path in is_validation if not is_validation[path]]
    if not overlap:
        return dataset
    leak = f"The validation data {format_paths(overlap)} is also trained on, so its loss will look too good"
    if not remaining:
        logger.warning(f"{leak}: it is all of a training source. Use other files, or validation.held_out_share.")
        return dataset

    if dataset.files:
        reduced = replace(dataset, files=replace(dataset.files, taken=remaining))
    else:
        reduced = replace(dataset, excluded_from_stream=validation_files)
    if _checkpoint_used_all_files(dataset, reduced, get_resumed_sources(), replace(options, mask_documents=False)):
        logger.warning(
            f"{leak}: the run that wrote the checkpoint trained on it, and resumes with the same files. To leave it "
            "out, reset the data position with --checkpoint.exclude_from_loading dataloader."
        )
        return dataset
    logger.info(f"Left out of training, as it is validation data: {format_paths(overlap)}")
    return reduced


def _checkpoint_used_all_files(full: Dataset, reduced: Dataset, resumed: set[str], options: EncodingOptions) -> bool:
    """Whether the checkpoint's sources include the full dataset. Sources are identified by their tokens."""
    if not resumed:
        return False
    # If the full dataset is not cached, the run probably used the reduced one. Try that first, so that neither is
    # tokenized only to be ruled out, unless the cache has been lost.
    is_cached = not full.files or are_files_cached(full.files.taken, full.config.text_field, options, full.kind)
    if not is_cached and _identity(reduced, options) in resumed:
        return False
    return _identity(full, options) in resumed


def _identity(dataset: Dataset, options: EncodingOptions) -> str:
    return dataset.streamed.identity() if dataset.is_read_during_training else dataset.open(options).digest
