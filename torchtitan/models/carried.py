"""What blocks can read besides the hidden state: the token ids, and tensors that are carried from block to block.

Carried tensors are arguments and return values, and never attributes. So activation checkpointing, torch.compile and
FSDP treat them as they treat the hidden state.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtitan.errors import UserError

if TYPE_CHECKING:
    from torchtitan.models.loss_terms import BlockOutput

TOKENS = "tokens"  # the parameter of a block's forward that gets the token ids


class Carrying(NamedTuple):
    """The result of `carry`."""

    output: "Tensor | BlockOutput"
    carried: dict[str, Tensor]


def carry(output: "Tensor | BlockOutput | Carrying", /, **tensors: Tensor) -> Carrying:
    """Return this from a block or from `transform_embeddings` to pass tensors on to the later blocks.

    Each is [batch, seq, width], with the same positions as the hidden state. `carried_widths` must list its name.
    """
    output, earlier = split_carried(output)
    return Carrying(output, {**earlier, **tensors})


def split_carried(output: "Tensor | BlockOutput | Carrying") -> Carrying:
    return output if isinstance(output, Carrying) else Carrying(output, {})


class CarriedTensors:
    """The current value of each carried tensor during one forward pass."""

    def __init__(self, widths: Mapping[str, int], hidden: Tensor) -> None:
        """They start as zeros, with the batch size, positions and dtype of `hidden`."""
        self.widths = widths
        self.values = {name: hidden.new_zeros(*hidden.shape[:2], width) for name, width in widths.items()}

    def update(self, output: "Tensor | BlockOutput | Carrying") -> "Tensor | BlockOutput":
        """Takes the tensors that `carry` added to an output, and returns the rest of it."""
        output, tensors = split_carried(output)
        for name, tensor in tensors.items():
            if name not in self.values:
                raise UserError(f"carry: the model's carried_widths() does not list {name}.")
            current = self.values[name]
            if tensor.shape != current.shape:
                raise UserError(
                    f"carry: {name} must be {list(current.shape)}, which is the hidden state's batch size and "
                    f"positions and its width in carried_widths(), not {list(tensor.shape)}."
                )
            self.values[name] = tensor.to(current.dtype)  # always, so that a stage boundary changes no value
        return output

    def pack(self, hidden: Tensor) -> Tensor:
        """One tensor for the next pipeline stage: [batch, seq, dim + the sum of the widths]."""
        return torch.cat([hidden, *self.values.values()], dim=-1) if self.values else hidden

    def unpack(self, packed: Tensor) -> Tensor:
        """Takes the carried tensors from the result of `pack`, and returns the hidden state."""
        if not self.values:
            return packed
        widths = list(self.widths.values())
        pieces = packed.split([packed.shape[-1] - sum(widths), *widths], dim=-1)
        hidden, *tensors = (piece.contiguous() for piece in pieces)
        self.values = dict(zip(self.widths, tensors, strict=True))
        return hidden

    def arguments_for(self, block: nn.Module, tokens: Tensor | None) -> dict[str, Tensor]:
        """The keyword arguments that the block's forward asks for."""
        names, takes_all = _further_parameters(type(block).forward)
        arguments = {name: tensor for name, tensor in self.values.items() if takes_all or name in names}
        if tokens is not None and TOKENS in names:
            arguments[TOKENS] = tokens
        return arguments


def reads_tokens(block: nn.Module) -> bool:
    names, _ = _further_parameters(type(block).forward)
    return TOKENS in names


@cache
def _further_parameters(forward: Callable[..., Any]) -> tuple[frozenset[str], bool]:
    """The names of forward's parameters after (self, x, rotations, attend), and whether it takes **kwargs.

    Pass the class's function, because activation checkpointing and torch.compile replace the instance's forward.
    """
    parameters = list(inspect.signature(forward).parameters.values())
    names = [each.name for index, each in enumerate(parameters) if index > 3 or each.kind is each.KEYWORD_ONLY]
    return frozenset(names), any(each.kind is each.VAR_KEYWORD for each in parameters)
