"""From the configuration's dataset names to sources of windows. Imports no torch."""

from dataclasses import dataclass

from torchtitan.config.schema import Config, DatasetConfig
from torchtitan.data.cache import cache_folder
from torchtitan.data.discovery import DataFiles, find_files
from torchtitan.data.local import Tokenizing, open_builtin, open_files
from torchtitan.data.segments import Corpus
from torchtitan.data.source import ShuffledCorpus, Source
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.errors import UserError, did_you_mean
from torchtitan.log import logger

_BUILTIN_HELD_OUT = 0.01  # never trained on, so that validating on `builtin` means something
_NAMES = ("builtin", "local")


@dataclass(frozen=True)
class Dataset:
    """A dataset that has been found, but not yet read."""

    config: DatasetConfig
    section: str
    files: DataFiles | None = None

    @property
    def name(self) -> str:
        return self.config.dataset_path or self.config.dataset

    @property
    def is_tokens(self) -> bool:
        return self.files is not None and self.files.are_tokens

    def open(self, how: Tokenizing) -> Corpus:
        if self.files is None:
            return open_builtin(how).split(_BUILTIN_HELD_OUT)[self.section == "validation"]
        logger.info(f"Files for {self.section}: {self.files.describe()}")
        return open_files(self.files.taken, self.config.text_field, how)


def find_dataset(config: DatasetConfig, section: str) -> Dataset:
    if config.dataset not in _NAMES:
        hint = did_you_mean(config.dataset, _NAMES)
        raise UserError(f"{section}.dataset takes {', '.join(_NAMES)}, not {config.dataset!r}.{hint}")
    return Dataset(config, section, find_files(config.dataset_path, section) if config.dataset_path else None)


def tokenizing(config: Config, tokenizer: Tokenizer | None, vocab_size: int) -> Tokenizing:
    training = config.training
    return Tokenizing(tokenizer, vocab_size, cache_folder(training.data_cache_path), training.skip_bad_documents)


def open_training_source(dataset: Dataset, index: int, config: Config, how: Tokenizing) -> Source:
    corpus, seq_len = dataset.open(how), config.training.seq_len
    if len(corpus) <= seq_len:
        raise UserError(
            f"{dataset.name} is empty."
            if len(corpus) == 0
            else f"{dataset.name} has {len(corpus)} tokens to train on, less than one window of "
            f"training.seq_len + 1 = {seq_len + 1}. Add data, or lower training.seq_len."
        )
    return ShuffledCorpus(dataset.name, corpus, seq_len, f"{config.debug.seed}/{index}")
