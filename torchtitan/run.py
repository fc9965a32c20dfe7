"""Resolves a run once: the checkpoint that it starts from, and all that follows from that. Imports no torch.

Every command starts from a `Run`, so none can disagree with training about the model, tokenizer, data or length.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from torchtitan.checkpoint.assets import chat_template_for, model_with_saved_assets, tokenizer_for
from torchtitan.checkpoint.start import Start, preview_start
from torchtitan.config.layout import Layout
from torchtitan.config.schema import Config
from torchtitan.data.catalog import Data, Dataset, find_dataset, open_data
from torchtitan.data.chat.template import ChatTemplate
from torchtitan.data.mix_history import tokens_taken
from torchtitan.data.sequences import ShuffledCorpus, Source
from torchtitan.data.tokens.cache import cache_folder
from torchtitan.data.tokens.from_files import Tokenizing
from torchtitan.data.unused import data_warnings
from torchtitan.data.validation_files import without_validation_files
from torchtitan.errors import UserError, refuse
from torchtitan.models.registry import architecture, resolve_family, resolve_shape
from torchtitan.models.shape import Shape
from torchtitan.plan import Plan, gpu_problems, make_plan
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.extensions import import_custom
from torchtitan.utils.log import logger


@dataclass(frozen=True)
class Inputs:
    """The run's datasets, found but not opened, and the tokenizer that fits them and the model."""

    tokenizer: Tokenizer | None
    datasets: list[Dataset]
    validation: Dataset | None  # None too where a share of the training data is held out
    only_tokens: bool  # no text is read

    @property
    def has_conversations(self) -> bool:
        return any(dataset.kind == "conversations" for dataset in (*self.datasets, self.validation) if dataset)


class Run:
    """Each property is worked out on first use, so a prediction such as `estimate` opens no data."""

    def __init__(self, config: Config, start: Start | None = None, scored: Shape | None = None) -> None:
        """Training passes the verified `start`. Without one, the start is previewed, which reads no tensor.

        `scored` is the shape of a saved model that is only evaluated. It has training data only for a held-out share.
        """
        import_custom(config.experimental.custom_import)
        self.start, self._scored = start or preview_start(config), scored
        self.model = model_with_saved_assets(config.model, self.start)  # config.model, with paths that exist
        if config.model.flavor == "auto" and scored is None:
            family = {"name": resolve_family(self.model)[0]}  # model_copy makes the key count as set
            self.model = self.model.model_copy(update=family)
            config = config.with_section("model", config.model.model_copy(update=family))
        self.config = config

    @cached_property
    def configured_tokenizer(self) -> Tokenizer | None:
        return tokenizer_for(self.model, self.config.checkpoint, self.start)

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return chat_template_for(self.config.model, self.inputs.tokenizer, self.start)

    @cached_property
    def shape(self) -> Shape:
        """The model's sizes. The tokenizer is opened only if nothing else gives the vocabulary."""
        if self._scored:
            return self._scored
        flavor = architecture(self.model.name).flavors.get(self.model.flavor)
        needs_tokenizer = flavor is not None and "vocab_size" not in flavor and not self.model.vocab_size
        tokenizer = self.configured_tokenizer if needs_tokenizer else None
        return resolve_shape(self.model, tokenizer.vocab_size if tokenizer else None)

    @cached_property
    def inputs(self) -> Inputs:
        training, validation = self.config.training, self.config.validation
        needs_training_data = self._scored is None or validation.held_out_share
        datasets = [find_dataset(data, "training") for data in training.datasets] if needs_training_data else []
        has_own_validation = validation.enable and not validation.held_out_share
        for_validation = find_dataset(validation, "validation") if has_own_validation else None
        all_datasets = [*datasets, for_validation] if for_validation else datasets
        only_tokens = all(dataset.is_tokens for dataset in all_datasets)
        return Inputs(self._tokenizer_for(all_datasets, only_tokens), datasets, for_validation, only_tokens)

    def _tokenizer_for(self, datasets: list[Dataset], only_tokens: bool) -> Tokenizer | None:
        tokenizer = self.configured_tokenizer
        if tokenizer is None:
            if only_tokens:
                return None
            raise UserError(
                f"model.hf_assets_path: {self.config.model.hf_assets_path} holds no tokenizer, which text needs. "
                "Set model.tokenizer_path."
            )
        vocab_size = self.shape.vocab_size
        if vocab_size < tokenizer.vocab_size:
            if only_tokens:
                return None  # it cannot be the one that made the token files
            raise UserError(
                f"model.vocab_size = {vocab_size} is smaller than the {tokenizer.vocab_size} tokens of "
                f"the tokenizer ({tokenizer.name}). Raise it, or use the model's own tokenizer."
            )
        has_token_files = any("tokens" in dataset.formats or dataset.is_tokens for dataset in datasets)
        if has_token_files and tokenizer.name == "bytes" and vocab_size > tokenizer.vocab_size:
            logger.warning(
                "No tokenizer is set, so checkpoints and exports take these token files for bytes, as do document "
                "masks that go by EOS. If they are not, set model.tokenizer_path."
            )
        return tokenizer

    def plan(self, world_size: int, device_type: str, *, has_conversations: bool = False) -> Plan:
        """How that many ranks divide the work. Refuses sizes that the layout or a GPU's kernels cannot take."""
        plan = make_plan(self.config, self.shape, world_size, device_type)
        if device_type == "cuda":
            refuse(gpu_problems(self.config, self.shape, plan.layout, has_conversations=has_conversations))
        return plan

    def open_data(self, global_batch_size: int) -> Data:
        """Tokenizes what is not in the cache. The batch size is the unit of validation.steps."""
        config, inputs, training = self.config, self.inputs, self.config.training
        if config.model.chat_template:
            _ = self.chat_template  # checkpoints carry it, so it is checked even where no data needs it
        tokenizing = Tokenizing(
            inputs.tokenizer,
            self.shape.vocab_size,
            cache_folder(training.data_cache_path),
            training.skip_bad_documents,
            training.mask_documents,
            lambda: self.chat_template,
        )
        for warning in data_warnings(config, [*inputs.datasets, *filter(None, [inputs.validation])]):
            logger.warning(warning)
        datasets = without_validation_files(config, inputs.datasets, tokenizing, self.start.resumed_sources)
        return open_data(config, datasets, inputs.validation, tokenizing, global_batch_size)

    def with_length_in_steps(self, layout: Layout, sources: Sequence[Source] | None = None) -> "Run":
        """The same run, with training.steps in place of max_tokens or epochs. Epochs open the data if need be."""
        training, identity = self.config.training, None
        if training.max_tokens:
            asked, tokens = f"training.max_tokens = {training.max_tokens:,}", Fraction(training.max_tokens)
        elif training.epochs:
            (source,) = sources or self.open_data(layout.global_batch_size).sources
            assert isinstance(source, ShuffledCorpus)  # a stream is refused with the configuration
            asked, identity = f"training.epochs = {training.epochs:g}", source.identity
            tokens = Fraction(str(training.epochs)) * source.count * layout.seq_len  # as written: 0.1 is one tenth
        else:
            return self
        # The steps before the checkpoint count with the batch size that they had.
        done, manifest = self.start.step, self.start.manifest
        taken = tokens_taken(manifest.run.history, done, identity) if manifest else 0
        steps = max(1, done + math.ceil((tokens - taken) / layout.tokens_per_step))
        behind = f", with {taken:,} tokens of it taken by step {done:,}" if done else ""
        logger.info(f"Length: {asked} ends at step {steps:,}{behind}")
        run = copy.copy(self)
        length = {"training.steps": steps, "training.max_tokens": None, "training.epochs": None}
        run.config = self.config.with_values(length)
        return run
