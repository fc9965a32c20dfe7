"""torch.compile, block by block: all blocks share one graph, and FSDP's hooks stay outside it."""

from functools import partial

import torch

from torchtitan._compat.compiler import compile_for_any_rows, is_backend, repair_checkpointed_dtensors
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
    compiles_model = config.compile.compiles("model")
    if compiles_model and part.shape.experts_in_a_layer:
        if recompute.by_operation:
            logger.warning(
                "A checkpoint cannot be compiled around the experts' graph break, so whole blocks are recomputed, "
                "and not single operations."
            )
            recompute = recompute.model_copy(update={"mode": "full"})
        _apply_compile(part, config.compile)
        apply_activation_checkpointing(part, recompute)
    else:
        if compiles_model and config.parallelism.tensor_parallel_degree > 1:
            repair_checkpointed_dtensors()
        apply_activation_checkpointing(part, recompute)
        _apply_compile(part, config.compile)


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
        for experts in part.experts().values():
            experts.compile_kernels(partial(compile_for_any_rows, backend=config.backend))
    if "loss" in config.components and part.output is not None:
        part.output.compile_loss(partial(torch.compile, backend=config.backend, dynamic=False))
