"""Tensor parallelism, with sequence parallelism between blocks and a vocabulary-parallel embedding and head.

The model supplies the plan for its blocks and for the modules that it adds. Between blocks, hidden states and carried
tensors are plain tensors of [batch, seq / tp, width].
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, SequenceParallel, parallelize_module

from torchtitan._compat.compiler import enable_async_tensor_parallel
from torchtitan._compat.process_groups import all_gather_stacked
from torchtitan.config.schema import ParallelismConfig
from torchtitan.distributed.shards import local_ranges
from torchtitan.errors import UserError
from torchtitan.models.carried import CarriedTensors
from torchtitan.models.decoder import Decoder
from torchtitan.models.head import OutputHead, VocabularyShard
from torchtitan.utils.log import logger

_TRIAL_LENGTH = 7  # of a rank's sequence shard when a plan is checked; unlikely to equal any other size


def apply_tensor_parallel(part: Decoder, mesh: DeviceMesh, config: ParallelismConfig) -> None:
    if config.enable_async_tensor_parallel and _has_symmetric_memory(mesh):
        enable_async_tensor_parallel(mesh.get_group())
    elif config.enable_async_tensor_parallel:
        logger.warning("Async tensor parallelism needs GPUs, so ordinary tensor parallelism is used.")
    frozen = {name for name, weight in part.named_parameters() if not weight.requires_grad}

    part.tensor_rank = mesh.get_local_rank()
    _parallelize_blocks(part, mesh)
    if part.tok_embeddings is not None:
        local_ids = _shard_vocabulary(part.tok_embeddings, mesh)
        embed = partial(_vocab_parallel_embedding, part.tok_embeddings, mesh, local_ids)
        part.tok_embeddings.forward = embed  # type: ignore[method-assign]
    if part.output is not None:
        local_ids = _shard_vocabulary(part.output, mesh)
        head_loss = _sequence_parallel_loss
        if not config.disable_loss_parallel:
            head_loss = _vocab_parallel_loss
            all_gather = partial(all_gather_stacked, group=mesh.get_group())
            part.output.vocabulary_shard = VocabularyShard(local_ids.start, all_gather)
        part.output.forward = partial(head_loss, part.output, mesh)  # type: ignore[method-assign]

    _parallelize_other_modules(part, mesh)

    part.tie_weights()
    for name, weight in part.named_parameters():
        if not isinstance(weight, DTensor):
            raise UserError(
                f"The tensor-parallel plan leaves out {name}, whose replicas would drift apart. "
                f"Add it to {type(part).__name__}.tensor_plan."
            )
        weight.requires_grad_(name not in frozen)  # a ParallelStyle may make the parameters that it creates trainable


def _has_symmetric_memory(mesh: DeviceMesh) -> bool:
    """Whether ranks can map one another's memory, which async tensor parallelism is built on."""
    return mesh.device_type == "cuda"


def _parallelize_blocks(part: Decoder, mesh: DeviceMesh) -> None:
    plan_methods = part.block_tensor_plan, part.layer_tensor_plan
    is_built_in_plan = all(method.__module__.startswith("torchtitan.") for method in plan_methods)
    for layer, block in part.layers.items():
        plan = part.layer_tensor_plan(int(layer))
        _apply_plan(block, plan, mesh)
        _check_plan_is_complete(block)
        if not is_built_in_plan:
            hidden, tokens, carried = _trial_inputs(part)
            positions = torch.arange(_TRIAL_LENGTH * mesh.size(), device="meta")
            with _checking_inputs_are_gathered(block, plan):
                rope = part.make_rotations(part.shape.rope_of(int(layer)), positions)
                block(hidden, rope, _trial_attention, **carried.arguments_for(block, tokens))


def _parallelize_other_modules(part: Decoder, mesh: DeviceMesh) -> None:
    """Applies the model's `tensor_plan` to this stage's modules. By default, the final norm is sequence parallel."""
    own_plan = part.tensor_plan()
    plan = {name: style for name, style in own_plan.items() if getattr(part, name.split(".")[0], ...) is not None}
    if part.norm is not None and not any(name.split(".")[0] == "norm" for name in plan):
        plan["norm"] = SequenceParallel(use_local_output=True)
    if built_in := [name for name in plan if name in ("tok_embeddings", "output") or name.startswith("layers.")]:
        raise UserError(f"{type(part).__name__}.tensor_plan has {built_in[0]}, but is only for modules that it adds.")
    _apply_plan(part, plan, mesh)
    if own_plan:
        hidden, tokens, carried = _trial_inputs(part)
        with _checking_inputs_are_gathered(part, plan):
            if part.tok_embeddings is not None:
                part.transform_embeddings(hidden, tokens)
            if part.norm is not None:
                part.norm(part.transform_hidden(hidden, carried.values))


def _apply_plan(module: nn.Module, plan: dict[str, ParallelStyle], mesh: DeviceMesh) -> None:
    """The name "" stands for the module itself. It comes last, so that `Replicated` can take what is left."""
    if of_submodules := {name: style for name, style in plan.items() if name}:
        parallelize_module(module, mesh, of_submodules, src_data_rank=None)
    if "" in plan:
        parallelize_module(module, mesh, plan[""], src_data_rank=None)


def _check_plan_is_complete(block: nn.Module) -> None:
    if names := [name for name, weight in block.named_parameters() if not isinstance(weight, DTensor)]:
        raise UserError(
            f"The tensor-parallel plan leaves out {', '.join(names)}, whose replicas would drift apart. Give a module "
            "that works on each token alone SequenceParallel(use_local_output=True), and for a bare parameter add "
            '"": Replicated() to the plan.'
        )


def _trial_inputs(part: Decoder) -> tuple[Tensor, Tensor, CarriedTensors]:
    hidden = torch.empty(1, _TRIAL_LENGTH, part.shape.dim, dtype=part.compute_dtype, device="meta")
    tokens = torch.empty(1, _TRIAL_LENGTH, dtype=torch.long, device="meta")
    return hidden, tokens, CarriedTensors(part.carried_widths(), hidden)


def _trial_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
    return queries.new_empty(*queries.shape[:-1], values.shape[-1])


@contextmanager
def _checking_inputs_are_gathered(parent: nn.Module, plan: dict[str, ParallelStyle]) -> Iterator[None]:
    """Watches a run on the meta device, to find a column-parallel layer that takes a sequence shard as replicated.

    Such a plan raises no error in PyTorch, but the row-parallel layer after it would sum different tokens' outputs.
    """

    def check(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if type(inputs[0]) is not Tensor:
            return
        token_dims = inputs[0].shape if isinstance(module, nn.Embedding) else inputs[0].shape[:-1]
        if token_dims == (1, _TRIAL_LENGTH):
            raise UserError(
                f"The tensor-parallel plan gives {name} only this rank's positions, but treats its input as "
                "replicated. Use ColwiseParallel(input_layouts=Shard(1)), and RowwiseParallel(output_layouts=Shard(1)) "
                "after it."
            )

    modules = dict(parent.named_modules())
    # A module that needs real values cannot run here, and any other error is raised again in the first step.
    with ExitStack() as hooks, torch.no_grad(), suppress(RuntimeError):
        for name, style in plan.items():
            module = modules.get(name)
            takes_whole_sequence = isinstance(style, ColwiseParallel) or isinstance(module, nn.Embedding)
            if (
                module is not None
                and takes_whole_sequence
                and getattr(style, "input_layouts", [None])[0] == Replicate()
            ):
                hooks.callback(module.register_forward_pre_hook(partial(check, name), prepend=True).remove)
        yield


def _shard_vocabulary(module: nn.Embedding | OutputHead, mesh: DeviceMesh) -> range:
    """Shards the [vocab, dim] weight by rows, and returns the token ids of this rank's rows."""
    if "forward" in vars(module) or type(module).forward not in (nn.Embedding.forward, OutputHead.forward):
        raise UserError(
            f"Tensor parallelism replaces the forward of the embedding and the head, so {type(module).__name__}'s own "
            "would be lost. Use register_loss, or the model's transform_embeddings and transform_logits."
        )
    module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(0)], src_data_rank=None))
    return local_ranges(module.weight)[0]


def _as_dtensor(weight: Tensor) -> DTensor:
    assert isinstance(weight, DTensor)
    return weight


def _vocab_parallel_embedding(embedding: nn.Embedding, mesh: DeviceMesh, local_ids: range, tokens: Tensor) -> Tensor:
    """[batch, seq] → [batch, seq / tp, dim]. Unlike DTensor's own embedding, it leaves the gradient sharded."""
    is_local = (tokens >= local_ids.start) & (tokens < local_ids.stop)
    vectors = F.embedding((tokens - local_ids.start) * is_local, _as_dtensor(embedding.weight).to_local())
    partial_sums = DTensor.from_local(vectors * is_local[..., None], mesh, [Partial()])
    return partial_sums.redistribute(placements=[Shard(1)]).to_local().clone()  # FSDP warns if an output is a view


def _vocab_parallel_loss(head: OutputHead, mesh: DeviceMesh, hidden: Tensor, labels: Tensor) -> Tensor:
    """All-gathers the hidden states. This rank's share of the loss is that of the tokens whose label it holds."""
    hidden = DTensor.from_local(hidden, mesh, [Shard(1)]).full_tensor(grad_placements=[Partial()])
    return head.chunked_loss(hidden, _as_dtensor(head.weight).to_local(), labels)


def _sequence_parallel_loss(head: OutputHead, mesh: DeviceMesh, hidden: Tensor, labels: Tensor) -> Tensor:
    """All-gathers the weight. This rank's share of the loss is that of the tokens at its positions."""
    gathered = _as_dtensor(head.weight).redistribute(placements=[Replicate()])
    weight = gathered.to_local(grad_placements=[Partial()])
    labels = labels.chunk(mesh.size(), dim=1)[mesh.get_local_rank()]
    return head.chunked_loss(hidden, weight, labels)
