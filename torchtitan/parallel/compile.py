"""torch.compile, block by block: all blocks share one graph, and FSDP's hooks stay outside it."""

from functools import partial

import torch

from torchtitan._compat.compiler import can_compile_checkpointed_dtensors, is_backend
from torchtitan._compat.settings import undo_later
from torchtitan.config.schema import CompileConfig, Config
from torchtitan.errors import UserError, did_you_mean
from torchtitan.models.decoder import Decoder
from torchtitan.parallel.activation_checkpoint import apply_activation_checkpointing
from torchtitan.utils.log import logger


def apply_checkpointing_and_compile(part: Decoder, config: Config) -> None:
    """Where it can, the compiler sees the checkpoints, and plans the recomputation itself."""
    recompute = config.activation_checkpoint
    if config.parallelism.enable_async_tensor_parallel and config.compile.backend != "inductor":
        logger.warning('Async tensor parallelism needs compile.backend = "inductor", so the plain kind runs.')
    if obstacle := _obstacle_to_compiled_checkpoints(part, config):
        if recompute.by_operation:
            logger.warning(f"{obstacle}, so whole blocks are recomputed, and not single operations.")
            recompute = recompute.model_copy(update={"mode": "full"})
        _apply_compile(part, config.compile)
        apply_activation_checkpointing(part, recompute)
    else:
        apply_activation_checkpointing(part, recompute)
        _apply_compile(part, config.compile)


def _obstacle_to_compiled_checkpoints(part: Decoder, config: Config) -> str | None:
    if not config.compile.compiles("model"):
        return None
    if part.shape.experts_in_a_layer:
        return "A checkpoint cannot be compiled around experts, which run uncompiled"
    if config.parallelism.tensor_parallel_degree > 1 and not can_compile_checkpointed_dtensors():
        return f"Unlike other releases, torch {torch.__version__} cannot compile a checkpoint under tensor parallelism"
    return None


def _apply_compile(part: Decoder, config: CompileConfig) -> None:
    if not config.enable:
        return
    if not is_backend(config.backend):
        hint = did_you_mean(config.backend, torch.compiler.list_backends(()))
        raise UserError(f"compile.backend = {config.backend!r} is not a backend of torch.compile.{hint}")
    undo_later(torch.compiler.reset)  # or a later trainer would get these graphs, whatever its own settings
    if "model" in config.components:
        for block in part.layers.values():
            block.forward = torch.compile(block.forward, backend=config.backend, dynamic=False)
    if "loss" in config.components and part.output is not None:
        part.output.compile_loss(partial(torch.compile, backend=config.backend, dynamic=False))
