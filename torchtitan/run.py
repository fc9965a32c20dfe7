"""Resolves a run once: its starting checkpoint, and the tokenizer, model sizes, data and length that follow from it.

Every command starts from a `Run`, so none can disagree with training about any of these. Imports no torch.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

from torchtitan.checkpoint.assets import chat_template_for, model_with_saved_assets, tokenizer_for
from torchtitan.checkpoint.manifest import Manifest, RunIdentity
from torchtitan.checkpoint.start import Start, preview_start
from torchtitan.config.layout import Layout, resolve_layout
from torchtitan.config.schema import Config
from torchtitan.data.batch_schedule import BatchSizes
from torchtitan.data.catalog import Dataset, find_dataset
from torchtitan.data.chat.template import ChatTemplate
from torchtitan.data.earlier_rules import names_same_data, rules_of_sources
from torchtitan.data.mix_history import MixHistory, SourceEntry
from torchtitan.data.preparation import Data, open_data
from torchtitan.data.reading_rules import LATEST_RULES, ReadingRules
from torchtitan.data.sources import ShuffledCorpus, Source
from torchtitan.data.tokens.cache import cache_folder
from torchtitan.data.tokens.digests import SavedDigest
from torchtitan.data.tokens.loading import EncodingOptions
from torchtitan.errors import UserError, refuse
from torchtitan.models.registry import architecture, resolve_family, resolve_shape
from torchtitan.models.shape import Shape
from torchtitan.plan import Plan, gpu_problems, make_plan
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.log import logger
from torchtitan.utils.plugins import import_custom

_TOKEN_DIGESTS_KEY = "token_digests"  # in a manifest's run.data


@dataclass(frozen=True)
class Inputs:
    """The run's datasets, located but not yet opened, and the tokenizer that goes with them."""

    tokenizer: Tokenizer | None
    datasets: list[Dataset]
    validation: Dataset | None  # None if validation is off, or holds out a share of the training data
    only_tokens: bool  # every dataset is tokenized already

    @property
    def has_conversations(self) -> bool:
        return any(dataset.kind == "conversations" for dataset in (*self.datasets, self.validation) if dataset)


class Run:
    """A configuration together with the checkpoint that it starts from.

    Properties are computed on first use, so a command such as `estimate`, which needs only the sizes, opens no data.
    """

    def __init__(
        self,
        config: Config,
        start: Start | None = None,
        evaluated_shape: Shape | None = None,
        recorded_sources: Sequence[SourceEntry] | None = None,
    ) -> None:
        """Training passes the `start` that it has verified. Other commands pass none, and get `preview_start`'s.

        `eval` and `generate` pass `evaluated_shape`, the sizes of a saved model, which then override the config's.
        `data` passes `recorded_sources`, to read sources as an earlier part of the run did.
        """
        import_custom(config.experimental.custom_import)
        self.start = start or preview_start(config)
        self._evaluated_shape = evaluated_shape
        self._given_sources = recorded_sources
        # The [model] section, in which the checkpoint's copies stand in for files that no longer exist.
        self.model = model_with_saved_assets(config.model, self.start)
        if config.model.flavor == "auto" and evaluated_shape is None:
            # The family comes from the Hugging Face config.json. Marking it as set keeps it in saved configs.
            family = {"name": resolve_family(self.model)[0]}
            self.model = self.model.model_copy(update=family)
            config = config.with_section("model", config.model.model_copy(update=family))
        self.config = config

    @cached_property
    def configured_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the config or the checkpoint names. `inputs.tokenizer` is this one or None."""
        return tokenizer_for(self.model, self.config.checkpoint, self.start)

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return chat_template_for(self.config.model, self.inputs.tokenizer, self.start)

    @cached_property
    def shape(self) -> Shape:
        """The model's sizes. The tokenizer is opened only if nothing else gives the vocabulary."""
        if self._evaluated_shape:
            return self._evaluated_shape
        flavor = architecture(self.model.name).flavors.get(self.model.flavor)
        needs_tokenizer = flavor is not None and "vocab_size" not in flavor and not self.model.vocab_size
        tokenizer = self.configured_tokenizer if needs_tokenizer else None
        return resolve_shape(self.model, tokenizer.vocab_size if tokenizer else None)

    @property
    def _manifest_of_data(self) -> Manifest | None:
        """The checkpoint's manifest, if the data must be read as the run that wrote it did."""
        start = self.start
        is_finished_run = start.is_resume and start.weights_only
        is_same_data = start.has_data_position or is_finished_run or self._evaluated_shape is not None
        return start.manifest if is_same_data else None

    @cached_property
    def recorded_sources(self) -> Sequence[SourceEntry]:
        """The training sources that the checkpoint records, which must be read as they were then."""
        if self._given_sources is not None:
            return self._given_sources
        manifest = self._manifest_of_data
        return MixHistory.from_json(manifest.run.history).known_sources() if manifest else []

    @cached_property
    def validation_rules(self) -> ReadingRules:
        """The checkpoint's, as long as the same validation data is named, so that the losses stay comparable."""
        manifest = self._manifest_of_data
        if manifest and names_same_data(self.config.validation, manifest.config["validation"]):
            return manifest.validation_rules
        return LATEST_RULES

    @cached_property
    def token_digests(self) -> dict[str, SavedDigest]:
        """The digests of token files in a bucket, by URL. They start as the checkpoint's, and `open_data` adds more."""
        return dict(self.start.manifest.run.data.get(_TOKEN_DIGESTS_KEY, {})) if self.start.manifest else {}

    def with_data_records(self, identity: RunIdentity) -> RunIdentity:
        """Adds what a resume reads back as `validation_rules` and `token_digests`. Call it after `open_data`."""
        identity = identity.with_validation_rules(self.validation_rules)
        return replace(identity, data=identity.data | {_TOKEN_DIGESTS_KEY: self.token_digests})

    def _find_training_data(self) -> list[Dataset]:
        def options() -> EncodingOptions:
            """`inputs.tokenizer` is not known yet, but it differs from this one only if no data needs a tokenizer."""
            tokenizer = self.configured_tokenizer
            return self._encoding_options(
                tokenizer, lambda: chat_template_for(self.config.model, tokenizer, self.start)
            )

        all_rules = rules_of_sources(self.config, self.recorded_sources, options)
        pairs = zip(self.config.training.datasets, all_rules, strict=True)
        return [find_dataset(data, "training", rules) for data, rules in pairs]

    def _encoding_options(
        self, tokenizer: Tokenizer | None, get_chat_template: Callable[[], ChatTemplate | None]
    ) -> EncodingOptions:
        training = self.config.training
        return EncodingOptions(
            tokenizer,
            self.shape.vocab_size,
            cache_folder(training.data_cache_path),
            training.skip_bad_documents,
            training.mask_documents,
            get_chat_template,
            saved_digests=self.token_digests,
        )

    @cached_property
    def inputs(self) -> Inputs:
        validation = self.config.validation
        needs_training_data = self._evaluated_shape is None or validation.held_out_share
        datasets = self._find_training_data() if needs_training_data else []
        has_own_validation = validation.enable and not validation.held_out_share
        for_validation = find_dataset(validation, "validation", self.validation_rules) if has_own_validation else None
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
                return None  # a tokenizer larger than the model's vocabulary did not make these token files
            raise UserError(
                f"model.vocab_size = {vocab_size} is smaller than the {tokenizer.vocab_size} tokens of "
                f"the tokenizer ({tokenizer.name}). Raise it, or use the model's own tokenizer."
            )
        has_token_files = any("tokens" in dataset.formats or dataset.is_tokens for dataset in datasets)
        if has_token_files and tokenizer.name == "bytes" and vocab_size > tokenizer.vocab_size:
            logger.warning(
                "No tokenizer is set, so checkpoints, exports and EOS-based document masks assume that these token "
                "files hold bytes. If they do not, set model.tokenizer_path."
            )
        return tokenizer

    @cached_property
    def _history(self) -> MixHistory:
        return MixHistory.from_json(self.start.manifest.run.history if self.start.step and self.start.manifest else [])

    def batch_sizes(self, layout: Layout) -> BatchSizes:
        """The batch size of every step: as it was up to the checkpoint, and as configured after it."""
        return BatchSizes.of(self.config.training.batch_schedule, layout, self._history, self.start.step)

    def steps_by_batch_size(self, layout: Layout) -> dict[int, int]:
        """How many steps remain at each batch size. Call it on the result of `with_length_in_steps`.

        The next step's size is always listed, even for a finished run.
        """
        sizes = self.batch_sizes(layout)
        counts = {sizes.at(self.start.step + 1): 0}
        for steps, segment in sizes.split(range(self.start.step + 1, self.config.training.steps + 1)):
            counts[segment.global_batch_size] = counts.get(segment.global_batch_size, 0) + len(steps)
        return counts

    def layout_plan(self, world_size: int, device_type: str = "cuda") -> Plan:
        """`plan` without the checks for GPU kernels. Batch sizes that the run has left behind need not fit."""
        remaining = self.batch_sizes(resolve_layout(self.config, world_size)).sizes_after(self.start.step)
        return make_plan(self.config, self.shape, world_size, device_type, remaining)

    def plan(self, world_size: int, device_type: str, *, has_conversations: bool = False) -> Plan:
        """How `world_size` ranks divide the work. Refuses sizes that the layout or the GPU kernels cannot handle."""
        plan = self.layout_plan(world_size, device_type)
        if device_type == "cuda":
            refuse(gpu_problems(self.config, self.shape, plan.layout, has_conversations=has_conversations))
        return plan

    def open_data(self, global_batch_size: int) -> Data:
        """Open the datasets, tokenizing any that are not cached. validation.steps counts batches of this size."""
        config, inputs = self.config, self.inputs
        if config.model.chat_template:
            _ = self.chat_template  # checkpoints carry it, so it is checked even where no data needs it
        options = self._encoding_options(inputs.tokenizer, lambda: self.chat_template)
        resumed = {source.identity for source in self.recorded_sources}
        return open_data(config, inputs.datasets, inputs.validation, options, global_batch_size, resumed)

    def with_length_in_steps(self, layout: Layout, sources: Sequence[Source] | None = None) -> "Run":
        """The same run, with training.max_tokens or training.epochs converted into training.steps.

        Counting epochs needs the data, which is opened here unless `sources` are given.
        """
        training = self.config.training
        if training.max_tokens:
            setting = f"training.max_tokens = {training.max_tokens:,}"
            total_tokens = Fraction(training.max_tokens)
            counted_source = None  # all of them
        elif training.epochs:
            (source,) = sources or self.open_data(layout.global_batch_size).sources
            assert isinstance(source, ShuffledCorpus)  # the config checks refuse epochs of a stream
            setting = f"training.epochs = {training.epochs:g}"
            epochs = Fraction(str(training.epochs))  # through a string, so that 0.1 is exactly one tenth
            total_tokens = epochs * source.count * layout.seq_len
            counted_source = source.identity
        else:
            return self

        # Count the tokens up to the checkpoint from its history, because the batch size may have changed since.
        steps_done, sizes = self.start.step, self.batch_sizes(layout)
        tokens_done = self._history.consumed_tokens(steps_done, counted_source)
        steps = max(1, sizes.step_reaching(sizes.tokens_after(steps_done) + total_tokens - tokens_done))
        progress = f", with {tokens_done:,} tokens consumed by step {steps_done:,}" if steps_done else ""
        logger.info(f"Length: {setting} ends at step {steps:,}{progress}")
        run = copy.copy(self)
        length = {"training.steps": steps, "training.max_tokens": None, "training.epochs": None}
        run.config = self.config.with_values(length)
        return run
