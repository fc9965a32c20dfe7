"""All that can be settled, or refused, before any rank starts. Imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from torchtitan.checkpoint.saved_assets import model_with_saved_assets, run_chat_template, run_tokenizer, saved_sources
from torchtitan.config.checks import unregistered_names
from torchtitan.config.layout import (
    Layout,
    batch_problems,
    expert_problems,
    head_problems,
    resolve_layout,
    sequence_problems,
)
from torchtitan.config.schema import Config
from torchtitan.data.catalog import Data, Dataset, find_dataset, open_data
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.data.tokens.cache import cache_folder
from torchtitan.data.tokens.from_files import Tokenizing
from torchtitan.data.unused import data_warnings
from torchtitan.data.validation_files import without_validation_files
from torchtitan.errors import UserError, refuse
from torchtitan.models.portability import export_problems
from torchtitan.models.registry import architecture, resolve_family, resolve_shape
from torchtitan.models.shape import Shape
from torchtitan.parallel.stages import Stages, plan_stages
from torchtitan.training.length import length_in_steps
from torchtitan.utils.extensions import import_custom
from torchtitan.utils.log import logger

if TYPE_CHECKING:
    from torchtitan.optim.groups import ParamGroups
    from torchtitan.optim.guard import Clipping

_MAX_GEMM_GROUPS = 1023


@dataclass(frozen=True)
class Inputs:
    """What is trained, and on what. It does not depend on the layout."""

    shape: Shape
    tokenizer: Tokenizer | None
    datasets: list[Dataset]
    validation: Dataset | None  # None too where a share of the training data is held out
    only_tokens: bool  # no text is read

    @property
    def has_conversations(self) -> bool:
        return any(dataset.kind == "conversations" for dataset in (*self.datasets, self.validation) if dataset)

    def open_data(self, config: Config, batch_size: int) -> Data:
        options, folder = config.training, cache_folder(config.training.data_cache_path)
        template = cache(partial(run_chat_template, config, self.tokenizer))
        if config.model.chat_template:
            template()  # checkpoints carry it, even where no data needs it
        how = Tokenizing(
            self.tokenizer, self.shape.vocab_size, folder, options.skip_bad_documents, options.mask_documents, template
        )
        for warning in data_warnings(config, [*self.datasets, *filter(None, [self.validation])]):
            logger.warning(warning)
        datasets = without_validation_files(config, self.datasets, how, lambda: saved_sources(config))
        return open_data(config, datasets, self.validation, how, batch_size)


@dataclass(frozen=True)
class Plan:
    """How the work is divided. The optimizer's part needs torch, so the launcher does not ask for it."""

    config: Config
    layout: Layout
    stages: Stages

    @cached_property
    def groups(self) -> "ParamGroups":
        from torchtitan.optim.groups import ParamGroups

        return ParamGroups(self.config)

    @cached_property
    def clipping(self) -> "Clipping":
        from torchtitan.optim.guard import decide_clipping

        return decide_clipping(self.groups, self.config.training, self.layout)


def with_resolved_model(config: Config) -> Config:
    """With the flavor auto, sets model.name to the family that config.json describes."""
    if config.model.flavor != "auto":
        return config
    import_custom(config.experimental.custom_import)
    name, _ = resolve_family(model_with_saved_assets(config, quiet=True))
    return config.with_section("model", config.model.model_copy(update={"name": name}))  # it now counts as set


def with_resolved_length(config: Config, layout: Layout) -> Config:
    """For predictions, which open the data only if the length is in epochs."""
    sources = find_inputs(config).open_data(config, layout.global_batch_size).sources if config.training.epochs else []
    return config.with_values(length_in_steps(config, layout, sources))


def find_inputs(config: Config, scored: Shape | None = None) -> Inputs:
    """With the shape of a saved model that is only to be scored, there is training data only for a held-out share."""
    import_custom(config.experimental.custom_import)
    needs_training_data = scored is None or config.validation.held_out_share
    datasets = [find_dataset(data, "training") for data in config.training.datasets if needs_training_data]
    has_own_validation = config.validation.enable and not config.validation.held_out_share
    validation = find_dataset(config.validation, "validation") if has_own_validation else None
    only_tokens = all(dataset.is_tokens for dataset in (*datasets, validation) if dataset)
    model = model_with_saved_assets(config)
    tokenizer = run_tokenizer(config, model)
    if tokenizer is None and not only_tokens:
        raise UserError(
            f"model.hf_assets_path: {config.model.hf_assets_path} holds no tokenizer, which text needs. "
            "Set model.tokenizer_path."
        )
    shape = scored or resolve_shape(model, tokenizer.vocab_size if tokenizer else None)
    if tokenizer and shape.vocab_size < tokenizer.vocab_size:
        if not only_tokens:
            raise UserError(
                f"model.vocab_size = {shape.vocab_size} is smaller than the {tokenizer.vocab_size} tokens of "
                f"the tokenizer ({tokenizer.name}). Raise it, or use the model's own tokenizer."
            )
        tokenizer = None  # it cannot be the one that made the token files
    has_tokens = any("tokens" in dataset.formats or dataset.is_tokens for dataset in (*datasets, validation) if dataset)
    if has_tokens and tokenizer and tokenizer.name == "bytes" and shape.vocab_size > tokenizer.vocab_size:
        logger.warning(
            "No tokenizer is set, so checkpoints and exports take these token files for bytes, as do document masks "
            "that go by EOS. If they are not, set model.tokenizer_path."
        )
    return Inputs(shape, tokenizer, datasets, validation, only_tokens)


def find_shape(config: Config) -> Shape:
    """For predictions, which open the tokenizer only if nothing else gives the vocabulary."""
    import_custom(config.experimental.custom_import)
    model = model_with_saved_assets(config)
    flavor = architecture(model.name).flavors.get(model.flavor)
    needs_tokenizer = flavor is not None and "vocab_size" not in flavor and not model.vocab_size
    tokenizer = run_tokenizer(config, model) if needs_tokenizer else None
    return resolve_shape(model, tokenizer.vocab_size if tokenizer else None)


def make_plan(config: Config, shape: Shape, world_size: int, device_type: str = "cuda") -> Plan:
    layout = replace(resolve_layout(config, world_size), has_experts=shape.experts_in_a_layer > 0)
    refuse([*unregistered_names(config), *_size_problems(config, shape, layout)])
    if config.checkpoint.last_save_in_hf:
        name = config.model.name
        refuse(f"checkpoint.last_save_in_hf cannot export {name}: {why}" for why in export_problems(name, shape))
    stages = plan_stages(config, layout, shape, device_type)
    return Plan(config, layout, stages)


def gpu_problems(config: Config, shape: Shape, layout: Layout, *, has_conversations: bool = False) -> Iterator[str]:
    """What a CPU runs, and a GPU's kernels would refuse only in the first step."""
    tokens = layout.microbatch_size * layout.seq_len // layout.context
    if config.model.converters and not config.quantize.linear.float8.emulate and tokens % 16:
        yield (
            f"float8 needs a multiple of 16 tokens in a rank's microbatch, and training.seq_len = {layout.seq_len} "
            f"gives {tokens}. Make it a multiple of {16 * layout.context}."
        )
    experts_on_a_rank = shape.experts_in_a_layer // layout.expert
    if experts_on_a_rank > _MAX_GEMM_GROUPS and config.training.compute_dtype("cuda") == "bfloat16":
        yield (
            f"A GPU's grouped GEMM takes at most {_MAX_GEMM_GROUPS:,} experts, and each rank would compute "
            f"{experts_on_a_rank:,}. Raise parallelism.expert_parallel_degree, or lower model.n_experts."
        )
    gathers_keys = layout.context > 1 and config.parallelism.context_parallel_rotate_method != "alltoall"
    masks = {
        "training.mask_documents": config.training.mask_documents,
        "a source of conversations": has_conversations,
        "context parallelism by allgather": gathers_keys,
        "model.sliding_window": 0 < shape.sliding_window < max(layout.seq_len, config.validation.seq_len or 0),
    }
    feature = next((name for name, is_used in masks.items() if is_used), None)
    if feature and shape.head_dim < 16:
        yield (
            f"On a GPU, {feature} uses FlexAttention, which needs heads of size 16 or more, not {shape.head_dim}. "
            "Raise model.head_dim or model.dim, or lower model.n_heads."
        )


def _size_problems(config: Config, shape: Shape, layout: Layout) -> Iterator[str]:
    yield from shape.problems()
    yield from head_problems(config, layout, shape.n_heads, shape.n_kv_heads)
    yield from sequence_problems(config, layout, "training.seq_len", layout.seq_len)
    if config.validation.enable and config.validation.seq_len:
        yield from sequence_problems(config, layout, "validation.seq_len", config.validation.seq_len)
    yield from batch_problems(layout)
    yield from expert_problems(layout, shape.experts_in_a_layer)
    for name in ("vocab_size", "ffn_hidden_dim"):
        size = getattr(shape, name)
        if -(-size // layout.tensor) * (layout.tensor - 1) >= size:
            yield f"model.{name} = {size} leaves one of {layout.tensor} tensor-parallel ranks without a share."
