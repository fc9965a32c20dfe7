"""Activation checkpointing and torch.compile, both applied block by block.

Each replaces a block's `forward` and does not wrap the module, so no parameter changes its name. Identical blocks share
one compiled graph, and FSDP's hooks stay outside it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from torchtitan._compat.compiler import (
    compile_with_dynamic_rows,
    is_attention,
    is_backend,
    is_matmul,
    repair_checkpointed_dtensors,
    set_activation_budget,
)
from torchtitan._compat.settings import call_on_restore
from torchtitan.config.schema import ActivationCheckpointConfig, CompileConfig, Config
from torchtitan.errors import UserError, did_you_mean
from torchtitan.models.decoder import Decoder
from torchtitan.utils.log import logger


def apply_checkpointing_and_compile(part: Decoder, config: Config) -> None:
    """Compiles around the checkpoints where it can, so that the compiler plans the recomputation itself."""
    checkpointing = config.activation_checkpoint
    if config.parallelism.enable_async_tensor_parallel and config.compile.backend != "inductor":
        logger.warning(
            'Async tensor parallelism needs compile.backend = "inductor", so ordinary tensor parallelism is used.'
        )
    compiles_model = config.compile.compiles("model")
    if compiles_model and part.has_graph_breaks:
        if checkpointing.by_operation:
            logger.warning(
                "This model's blocks have a graph break, which torch.compile cannot trace inside a checkpoint. "
                "Activation checkpointing therefore recomputes whole blocks, and not selected operations."
            )
            checkpointing = checkpointing.model_copy(update={"mode": "full"})
        _apply_compile(part, config.compile)
        apply_activation_checkpointing(part, checkpointing)
    else:
        if compiles_model and config.parallelism.tensor_parallel_degree > 1:
            repair_checkpointed_dtensors()
        apply_activation_checkpointing(part, checkpointing)
        _apply_compile(part, config.compile)


def _apply_compile(part: Decoder, config: CompileConfig) -> None:
    if not config.enable:
        return
    if not is_backend(config.backend):
        hint = did_you_mean(config.backend, torch.compiler.list_backends(()))
        raise UserError(f"compile.backend = {config.backend!r} is not a backend of torch.compile.{hint}")
    # Otherwise a later trainer in this process would reuse graphs that were built with these settings.
    call_on_restore(torch.compiler.reset)
    if "model" in config.components:
        for block in part.layers.values():
            block.forward = torch.compile(block.forward, backend=config.backend, dynamic=False)
        part.compile_kernels(partial(compile_with_dynamic_rows, backend=config.backend))
    if "loss" in config.components and part.output is not None:
        part.output.compile_loss(partial(torch.compile, backend=config.backend, dynamic=False))


def apply_activation_checkpointing(part: Decoder, config: ActivationCheckpointConfig) -> None:
    if config.mode == "memory_budget":
        set_activation_budget(config.memory_budget)
    for layer, block in part.layers.items():
        if not config.covers(int(layer)):
            continue
        options = config.model_dump(include={"early_stop", "preserve_rng_state", "determinism_check", "debug"})
        if config.by_operation:
            patterns = config.per_op_sac_force_recompute_mm_shapes_by_fqns
            policy = _selective_policy(_matmul_shapes(part.matmul_weights(int(layer)), patterns))
            options["context_fn"] = partial(create_selective_checkpoint_contexts, policy)
        block.forward = _checkpointed(block.forward, options)


def _checkpointed(forward: Callable[..., Tensor], options: dict[str, Any]) -> Callable[..., Tensor]:
    def checkpointed_forward(x: Tensor, *rest: Any, **named: Tensor) -> Tensor:
        return checkpoint(lambda hidden: forward(hidden, *rest, **named), x, use_reentrant=False, **options)

    return checkpointed_forward


def _matmul_shapes(weights: dict[str, Tensor], patterns: list[str]) -> set[tuple[int, ...]]:
    """(in_features, out_features) of each weight whose module name contains one of the patterns."""
    matching = (weight for name, weight in weights.items() if any(pattern in name for pattern in patterns))
    return {tuple(reversed(weight.shape)) for weight in matching}


def _selective_policy(always_recomputed: set[tuple[int, ...]]) -> Callable[..., CheckpointPolicy]:
    """Saves the outputs that are costly for their size: attention's, and those of matmuls that do not widen."""

    def policy(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        save = is_attention(operation)
        if is_matmul(operation):
            in_features, out_features = args[-1].shape
            save = out_features <= in_features and (in_features, out_features) not in always_recomputed
        return CheckpointPolicy.MUST_SAVE if save else CheckpointPolicy.PREFER_RECOMPUTE

    return policy
