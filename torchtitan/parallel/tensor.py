"""Tensor parallelism. Between blocks a rank holds a share of the positions; at the ends, of the vocabulary."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

from torchtitan._compat.collectives import gather_stacked
from torchtitan._compat.compiler import enable_async_tensor_parallel
from torchtitan.config.schema import ParallelismConfig
from torchtitan.distributed.shards import local_ranges
from torchtitan.errors import UserError
from torchtitan.models.decoder import Decoder
from torchtitan.models.loss import OutputHead, VocabularyShard
from torchtitan.parallel.tensor_checks import refuse_left_out, refuse_ungathered_inputs
from torchtitan.utils.log import logger


def apply_tensor_parallel(part: Decoder, mesh: DeviceMesh, config: ParallelismConfig) -> None:
    loss_parallel = not config.disable_loss_parallel
    if config.enable_async_tensor_parallel and _has_symmetric_memory(mesh):
        enable_async_tensor_parallel(mesh.get_group())
    elif config.enable_async_tensor_parallel:
        logger.warning("Async tensor parallelism needs GPUs, so the plain kind runs.")
    frozen = {name for name, weight in part.named_parameters() if not weight.requires_grad}
    is_built_in = all(
        method.__module__.startswith("torchtitan.") for method in (part.block_tensor_plan, part.layer_tensor_plan)
    )
    for layer, block in part.layers.items():
        plan = part.layer_tensor_plan(int(layer))
        parallelize_module(block, mesh, plan, src_data_rank=None)
        refuse_left_out(block)
        if not is_built_in:
            refuse_ungathered_inputs(part, block, plan, mesh)
    if part.norm is not None:
        parallelize_module(part.norm, mesh, SequenceParallel(use_local_output=True), src_data_rank=None)
    if part.tok_embeddings is not None:
        rows = _split_vocabulary(part.tok_embeddings, mesh)
        part.tok_embeddings.forward = partial(_embed, part.tok_embeddings, mesh, rows)  # type: ignore[method-assign]
    if part.output is not None:
        rows = _split_vocabulary(part.output, mesh)
        if loss_parallel:
            part.output.vocabulary_shard = VocabularyShard(rows.start, partial(gather_stacked, group=mesh.get_group()))
        head_loss = _loss_by_vocabulary if loss_parallel else _loss_by_position
        part.output.forward = partial(head_loss, part.output, mesh)  # type: ignore[method-assign]
    part.tie_weights()
    for name, weight in part.named_parameters():
        if not isinstance(weight, DTensor):
            raise UserError(f"The tensor-parallel plan leaves out {name}, whose copies would drift apart.")
        weight.requires_grad_(name not in frozen)  # a style may make its new parameters trainable


def _has_symmetric_memory(mesh: DeviceMesh) -> bool:
    """Whether ranks can map one another's memory, which async tensor parallelism is built on."""
    return mesh.device_type == "cuda"


def _split_vocabulary(module: nn.Embedding | OutputHead, mesh: DeviceMesh) -> range:
    if "forward" in vars(module) or type(module).forward not in (nn.Embedding.forward, OutputHead.forward):
        raise UserError(
            f"Tensor parallelism replaces the forward of the embedding and the head, so {type(module).__name__}'s own "
            "would be lost. Change the loss with register_loss, and the hidden state in a block or a forward hook."
        )
    module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(0)], src_data_rank=None))
    return local_ranges(module.weight)[0]


def _as_dtensor(weight: Tensor) -> DTensor:
    assert isinstance(weight, DTensor)
    return weight


def _embed(embedding: nn.Embedding, mesh: DeviceMesh, rows: range, tokens: Tensor) -> Tensor:
    """Unlike DTensor's own rule for embeddings, this leaves the gradient split as the weight is."""
    is_here = (tokens >= rows.start) & (tokens < rows.stop)
    found = F.embedding((tokens - rows.start) * is_here, _as_dtensor(embedding.weight).to_local())
    partial_sums = DTensor.from_local(found * is_here[..., None], mesh, [Partial()])
    return partial_sums.redistribute(placements=[Shard(1)]).to_local().clone()  # FSDP warns of a view


def _loss_by_vocabulary(head: OutputHead, mesh: DeviceMesh, hidden: Tensor, labels: Tensor) -> Tensor:
    """This rank's share of the loss: the tokens whose label is among its rows."""
    hidden = DTensor.from_local(hidden, mesh, [Shard(1)]).full_tensor(grad_placements=[Partial()])
    return head.chunked_loss(hidden, _as_dtensor(head.weight).to_local(), labels)


def _loss_by_position(head: OutputHead, mesh: DeviceMesh, hidden: Tensor, labels: Tensor) -> Tensor:
    """This rank's share of the loss: the tokens at its positions."""
    gathered = _as_dtensor(head.weight).redistribute(placements=[Replicate()])
    weight = gathered.to_local(grad_placements=[Partial()])
    labels = labels.chunk(mesh.size(), dim=1)[mesh.get_local_rank()]
    return head.chunked_loss(hidden, weight, labels)
