"""Two faults of a user's tensor-parallel plan, which would otherwise train on wrongly."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle

from torchtitan.errors import UserError
from torchtitan.models.decoder import Decoder
from torchtitan.models.rope import rotations

_OWN_POSITIONS = 7


def refuse_left_out(block: nn.Module) -> None:
    if names := [name for name, weight in block.named_parameters() if not isinstance(weight, DTensor)]:
        raise UserError(
            f"The tensor-parallel plan leaves out {', '.join(names)}, whose copies would drift apart. A module that "
            "works on each token alone takes SequenceParallel(use_local_output=True); put a bare parameter into one."
        )


def refuse_ungathered_inputs(part: Decoder, block: nn.Module, plan: dict[str, ParallelStyle], mesh: DeviceMesh) -> None:
    """Run a block on the meta device. A layer that takes a rank's positions for all would add up different tokens."""

    def check(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if type(inputs[0]) is Tensor and inputs[0].shape[:-1] == (1, _OWN_POSITIONS):
            raise UserError(
                f"The tensor-parallel plan gives {name} only this rank's positions, and takes them for all. Use "
                "ColwiseParallel(input_layouts=Shard(1)), and RowwiseParallel(output_layouts=Shard(1)) after it."
            )

    hidden = torch.empty(1, _OWN_POSITIONS, part.shape.dim, dtype=part.compute_dtype, device="meta")
    rope = rotations(part.shape, torch.arange(_OWN_POSITIONS * mesh.size(), device="meta"))
    modules = dict(block.named_modules())
    # A block that needs real values cannot run here, and any other fault shows again in the first step.
    with ExitStack() as hooks, torch.no_grad(), suppress(RuntimeError):
        for name, style in plan.items():
            if isinstance(style, ColwiseParallel) and style.input_layouts[0].is_replicate() and name in modules:
                hooks.callback(modules[name].register_forward_pre_hook(partial(check, name), prepend=True).remove)
        block(hidden, rope, lambda queries, keys, values: queries)
