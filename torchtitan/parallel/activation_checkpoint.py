"""Activation checkpointing, by replacing a block's forward, so that no parameter changes its name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from torchtitan._compat.compiler import is_attention, is_matmul, set_activation_budget
from torchtitan.config.schema import ActivationCheckpointConfig
from torchtitan.models.decoder import Decoder
from torchtitan.models.experts import Router


def apply_activation_checkpointing(part: Decoder, config: ActivationCheckpointConfig) -> None:
    if config.mode == "memory_budget":
        set_activation_budget(config.memory_budget)
    options: dict[str, Any] = {
        "use_reentrant": False,
        **config.model_dump(include={"early_stop", "preserve_rng_state", "determinism_check", "debug"}),
    }
    for index, block in part.layers.items():
        if config.by_operation:
            forced = _weight_shapes(block, config.per_op_sac_force_recompute_mm_shapes_by_fqns)
            options["context_fn"] = partial(create_selective_checkpoint_contexts, _policy(forced))
        if config.covers(int(index)):
            block.forward = _recomputed(block.forward, dict(options))


def _recomputed(forward: Callable[..., Tensor], options: dict[str, Any]) -> Callable[..., Tensor]:
    def recomputed_forward(x: Tensor, *rest: Any) -> Tensor:
        return checkpoint(lambda hidden: forward(hidden, *rest), x, **options)

    return recomputed_forward


def _weight_shapes(block: nn.Module, patterns: list[str]) -> set[tuple[int, ...]]:
    """[inputs, outputs] of the layers that the patterns name. A router also has upstream's name, router.gate."""
    return {
        tuple(reversed(module.weight.shape))
        for name, module in block.named_modules()
        if isinstance(module, nn.Linear | Router)
        and any(pattern in (f"{name}.gate" if isinstance(module, Router) else name) for pattern in patterns)
    }


def _policy(forced: set[tuple[int, ...]]) -> Callable[..., CheckpointPolicy]:
    """Keep what is costly for its size: attention, and the matmuls that are no wider than their input."""

    def decide(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        keep = is_attention(operation)
        if is_matmul(operation):
            inner, outer = args[-1].shape
            keep = outer <= inner and (inner, outer) not in forced
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return decide
