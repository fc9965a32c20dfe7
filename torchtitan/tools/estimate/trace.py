"""Measures each block's FLOPs and activation memory, by running its forward and backward on the meta device."""

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel
from torch.utils.checkpoint import checkpoint

from torchtitan._compat.settings import temporary_override
from torchtitan._compat.tracing import AnyDtypeGroupedMM, OperationObserver, fused_attention, fused_norms
from torchtitan.config.schema import ActivationCheckpointConfig
from torchtitan.errors import UserError
from torchtitan.models.attention import pad_heads
from torchtitan.models.carried import CarriedTensors, split_carried
from torchtitan.models.decoder import Decoder
from torchtitan.models.experts import Experts
from torchtitan.parallel.compile import apply_activation_checkpointing
from torchtitan.parallel.experts import ExpertCost

# Meta tensors take no memory. With this many tokens, whatever does not grow with the batch rounds to 0 bytes per token.
_TOKENS = 2**36


@dataclass(frozen=True)
class SavedActivations:
    """The bytes per token that a block saves for backward."""

    sharded: int = 0  # tensor parallelism divides these
    replicated: int = 0  # every tensor-parallel rank has all of these

    def per_rank(self, tensor_ranks: int) -> float:
        return self.sharded / tensor_ranks + self.replicated


@dataclass(eq=False)
class BlockCost:
    """One block's costs per token. They are in bytes, unless the name says otherwise."""

    forward_flops: int = 0
    backward_flops: int = 0
    saved: SavedActivations = SavedActivations()  # without activation checkpointing; includes the block's input
    backward_temporaries: int = 0  # the peak of backward, beyond what was saved
    recomputed_matmul_inputs: int = 0  # the block recomputes these itself, but a compiled block saves them
    norm_inputs: int = 0
    queries: int = 0
    keys_and_values: int = 0
    tensor_collectives: int = 0  # the number of all-gathers and reduce-scatters of the hidden state in forward
    experts: ExpertCost = field(default_factory=ExpertCost)
    # With activation checkpointing of the whole block:
    recomputed_flops_with_early_stop: int = 0
    # With per-op selective activation checkpointing:
    saved_per_op: SavedActivations = SavedActivations()
    recomputed_flops_per_op: int = 0


class _BlockKind(NamedTuple):
    """Blocks of the same kind have the same costs, so only one of them is traced."""

    structure: Hashable
    input_needs_gradient: bool
    window: int


def trace_blocks(model: Decoder, seq_len: int, checkpointing: ActivationCheckpointConfig) -> list[BlockCost]:
    """Returns the cost of each layer. This modifies the model, which cannot be used afterwards."""
    kinds = _block_kinds(model)
    examples = {kind: kinds.index(kind) for kind in kinds}  # the first layer of each kind

    def trace(kind: _BlockKind, *, is_checkpointed: bool = False) -> BlockCost:
        return _Trace(model, seq_len, is_checkpointed=is_checkpointed).run(examples[kind], kind.input_needs_gradient)

    costs = {kind: trace(kind) for kind in examples}
    for kind, cost in costs.items():
        cost.recomputed_flops_with_early_stop = trace(kind, is_checkpointed=True).backward_flops - cost.backward_flops
    if checkpointing.selective_ac_option == "op":
        apply_activation_checkpointing(model, checkpointing.model_copy(update={"mode": "selective"}))
        for kind, cost in costs.items():
            per_op = trace(kind)
            cost.saved_per_op = per_op.saved
            cost.recomputed_flops_per_op = per_op.backward_flops - cost.backward_flops
    return [costs[kind] for kind in kinds]


def tensor_plan(model: Decoder, layer: int) -> dict[str, ParallelStyle]:
    """The layer's tensor-parallel plan, which is empty if the model has none."""
    try:
        return model.layer_tensor_plan(layer)
    except UserError:
        return {}


def _block_kinds(model: Decoder) -> list[_BlockKind]:
    in_blocks = set(model.layers.parameters())
    after_blocks = {weight for name in ("norm", "output") for weight in model.weights_with(name)}
    after_blocks -= set(model.get_submodule("tok_embeddings").parameters())
    # Backward ends at the earliest weight that is not frozen.
    needs_gradient = any(weight.requires_grad for weight in set(model.parameters()) - in_blocks - after_blocks)
    kinds = []
    for layer, block in model.layers.items():
        kinds.append(_BlockKind(_structure(block), needs_gradient, model.shape.window_of(int(layer))))
        needs_gradient = needs_gradient or any(weight.requires_grad for weight in block.parameters())
    return kinds


def _structure(block: nn.Module) -> Hashable:
    """A value that is equal for blocks with the same module types, scalar attributes and weight shapes."""
    modules = tuple(
        (type(module), *((name, value) for name, value in vars(module).items() if isinstance(value, int | float | str)))
        for module in block.modules()
    )
    return modules, tuple((weight.shape, weight.requires_grad) for weight in block.parameters())


class _Trace:
    """Runs one forward and one backward pass of a block, and watches each operation."""

    def __init__(self, model: Decoder, seq_len: int, *, is_checkpointed: bool = False) -> None:
        self.model = model
        self.seq_len = seq_len
        self.batch_size = _TOKENS // seq_len
        self.is_checkpointed = is_checkpointed
        self.cost = BlockCost()
        self.in_forward = True
        # The bytes per token of each storage that is still allocated, and the peak of their sum.
        self.live: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self.peak = 0
        self.replicated: WeakSet[UntypedStorage] = WeakSet()
        self.matmul_inputs: WeakSet[UntypedStorage] = WeakSet()

    def run(self, layer: int, needs_gradient: bool) -> BlockCost:
        block = self.model.layers[str(layer)]
        window = self.model.shape.window_of(layer) or self.seq_len
        try:
            with ExitStack() as stack:
                self._watch_experts(block, stack)
                self._watch_tensor_collectives(block, tensor_plan(self.model, layer), stack)
                stack.enter_context(fused_norms(self._on_norm))
                stack.enter_context(AnyDtypeGroupedMM())
                stack.enter_context(OperationObserver(self._on_operation))
                self._forward_and_backward(block.to(self.model.compute_dtype), layer, needs_gradient, window)
        except (RuntimeError, NotImplementedError) as error:
            raise UserError(
                f"The estimate runs {type(self.model).__name__}'s block on the meta device, where tensors have shapes "
                f"and no values, and it failed there: {error}"
            ) from error
        return self.cost

    def _forward_and_backward(self, block: nn.Module, layer: int, needs_gradient: bool, window: int) -> None:
        model, cost = self.model, self.cost
        rope = model.make_rotations(model.shape.rope_of(layer), torch.arange(self.seq_len, device="meta"))
        x = torch.empty(self.batch_size, self.seq_len, model.shape.dim, dtype=model.compute_dtype, device="meta")
        carried = CarriedTensors(model.carried_widths(), x)  # all blocks share these, so they count once for a stage
        for tensor in carried.values.values():
            tensor.requires_grad_(needs_gradient)
        arguments = carried.arguments_for(block, x.new_empty(x.shape[:2], dtype=torch.long))
        self.live.clear()
        forward: Any = partial(checkpoint, block, use_reentrant=False) if self.is_checkpointed else block
        # The input is cloned, because the graph would keep a leaf alive even if backward does not need it.
        output = forward(x.requires_grad_(needs_gradient).clone(), rope, partial(self._attend, window), **arguments)
        output, new_carried = split_carried(output)
        hidden = output if isinstance(output, Tensor) else output.hidden
        del self.live[hidden.untyped_storage()]  # it counts as the next block's input

        self.in_forward = False
        saved = sum(self.live.values())
        replicated = sum(self.live.get(storage, 0) for storage in self.replicated)
        cost.saved = SavedActivations(saved - replicated, replicated)
        # The matmul inputs that are still allocated were saved. The others will be recomputed.
        cost.recomputed_matmul_inputs -= sum(self.live.get(storage, 0) for storage in self.matmul_inputs)

        self.peak = saved
        if outputs := [tensor for tensor in (hidden, *new_carried.values()) if tensor.requires_grad]:
            torch.autograd.backward(outputs, [torch.empty_like(tensor) for tensor in outputs])
        cost.backward_temporaries = self.peak - saved

    def _per_token(self, amount: int) -> int:
        return amount // (self.batch_size * self.seq_len)

    def _on_operation(self, inputs: list[Tensor], outputs: list[Tensor], flops: int) -> None:
        input_storages = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in input_storages:  # otherwise it is a view, or the operation is in place
                self.live[storage] = self._per_token(storage.nbytes())
        self.peak = max(self.peak, sum(self.live.values()))
        if not self.in_forward:
            self.cost.backward_flops += self._per_token(flops)
            return
        self.cost.forward_flops += self._per_token(flops)
        if flops and inputs[-1].requires_grad:  # a matmul of an input with a weight that is trained
            storage = inputs[-2].untyped_storage()
            if storage not in self.matmul_inputs:
                self.matmul_inputs.add(storage)
                self.cost.recomputed_matmul_inputs += self.live.get(storage, 0)

    def _on_norm(self, x: Tensor) -> None:
        if self.in_forward:
            self.cost.norm_inputs += self._per_token(x.nbytes)

    def _attend(self, window: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
        if self.in_forward:
            self.cost.queries += self._per_token(queries.nbytes)
            self.cost.keys_and_values += self._per_token(keys.nbytes + values.nbytes)
        value_size = values.shape[-1]
        queries, keys, values = pad_heads(queries, keys, values)
        output = fused_attention(queries, keys[:, :window], values[:, :window])  # as many keys as a query attends to
        return output if value_size == output.shape[-1] else output[..., :value_size]

    def _watch_experts(self, block: nn.Module, stack: ExitStack) -> None:
        def dispatch(experts: Experts, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
            flops_before = self.cost.forward_flops
            outputs = experts.compute(tokens, choices, weights)
            if self.in_forward:
                cost = self.cost.experts
                cost.n_experts = experts.n_experts
                cost.n_active = choices.shape[1]
                cost.dispatched_bytes += self._per_token(tokens.nbytes) * cost.n_active
                cost.forward_flops += self.cost.forward_flops - flops_before
            return outputs

        for module in block.modules():
            if isinstance(module, Experts):
                stack.enter_context(temporary_override(module, "dispatch", dispatch))

    def _watch_tensor_collectives(self, block: nn.Module, plan: dict[str, ParallelStyle], stack: ExitStack) -> None:
        """TP all-gathers a column-wise layer's input and reduce-scatters a row-wise layer's output.

        Every rank holds these two tensors at full size. Layers that share an input share one all-gather.
        """

        def record(tensor: Tensor) -> None:
            storage = tensor.untyped_storage()
            if self.in_forward and storage not in self.replicated:
                self.cost.tensor_collectives += 1
            self.replicated.add(storage)

        for pattern, style in plan.items():
            for module in (module for name, module in block.named_modules() if fnmatchcase(name, pattern)):
                if isinstance(style, ColwiseParallel):
                    stack.enter_context(module.register_forward_pre_hook(lambda _, inputs: record(inputs[0])))
                elif isinstance(style, RowwiseParallel):
                    stack.enter_context(module.register_forward_hook(lambda _, inputs, output: record(output)))
