"""What each block computes and keeps for backward, found by running one of each kind on the meta device."""

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from unittest.mock import patch
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel
from torch.utils.checkpoint import checkpoint

from torchtitan._compat.tracing import GroupedProductsOfAnyType, Watching, fused_attention, fused_norms
from torchtitan.config.schema import ActivationCheckpointConfig
from torchtitan.errors import UserError
from torchtitan.models.decoder import Decoder
from torchtitan.models.experts import Experts
from torchtitan.models.rope import rotations
from torchtitan.parallel.activation_checkpoint import apply_activation_checkpointing

# Meta tensors cost nothing. With this many tokens, all that does not grow with the batch rounds to 0 bytes a token.
_TOKENS = 2**36


@dataclass(frozen=True)
class Kept:
    """Bytes for each token."""

    sharded: int = 0  # tensor parallelism divides these
    replicated: int = 0  # each of its ranks has these whole

    def on_one_of(self, tensor_ranks: int) -> float:
        return self.sharded / tensor_ranks + self.replicated


@dataclass(eq=False)
class BlockCost:
    """For each token, in FLOPs or in bytes."""

    forward_flops: int = 0
    backward_flops: int = 0
    kept: Kept = Kept()  # from forward until backward, the block's input included
    working: int = 0  # the most that backward holds beyond that
    product_inputs: int = 0  # those that the block recomputes on its own, and the compiler keeps
    norm_inputs: int = 0
    queries: int = 0
    keys_and_values: int = 0
    tensor_collectives: int = 0  # of the hidden state, in forward
    dispatched: int = 0  # the rows that go to experts
    active_experts: int = 0
    expert_flops: int = 0  # in forward
    flops_repeated_with_early_stop: int = 0  # by a checkpoint around the block
    # With checkpointing by operation:
    kept_by_operation: Kept = Kept()
    flops_repeated_by_operation: int = 0


def trace_blocks(model: Decoder, seq_len: int, recompute: ActivationCheckpointConfig) -> list[BlockCost]:
    """One cost for each layer. The model is changed, and of no use afterwards."""
    in_blocks = {weight for block in model.layers.values() for weight in block.parameters()}
    late = {weight for name in ("norm", "output") for weight in model.get_submodule(name).parameters()}
    late -= set(model.get_submodule("tok_embeddings").parameters())
    # Backward stops at the first weight that trains.
    needs_gradient = any(weight.requires_grad for weight in set(model.parameters()) - in_blocks - late)
    kinds = []
    examples: dict[tuple[Hashable, bool, int], tuple[int, bool]] = {}
    for layer, block in model.layers.items():
        kinds.append(kind := (_kind(block), needs_gradient, model.shape.window_of(int(layer))))
        examples.setdefault(kind, (int(layer), needs_gradient))
        needs_gradient = needs_gradient or any(weight.requires_grad for weight in block.parameters())

    costs = {kind: _Trace(model, seq_len).run(*example) for kind, example in examples.items()}
    for kind, example in examples.items():
        repeated = _Trace(model, seq_len, is_checkpointed=True).run(*example).backward_flops
        costs[kind].flops_repeated_with_early_stop = repeated - costs[kind].backward_flops
    if recompute.selective_ac_option == "op":
        apply_activation_checkpointing(model, recompute.model_copy(update={"mode": "selective"}))
        for kind, example in examples.items():
            checkpointed = _Trace(model, seq_len).run(*example)
            repeated = checkpointed.backward_flops - costs[kind].backward_flops
            costs[kind] = replace(
                costs[kind], kept_by_operation=checkpointed.kept, flops_repeated_by_operation=repeated
            )
    return [costs[kind] for kind in kinds]


def tensor_plan(model: Decoder, layer: int) -> dict[str, ParallelStyle]:
    """Empty if the model has none."""
    try:
        return model.layer_tensor_plan(layer)
    except UserError:
        return {}


def _kind(block: nn.Module) -> Hashable:
    """Equal for blocks with the same modules, settings and weights."""
    modules = tuple(
        (type(module), *(item for item in vars(module).items() if isinstance(item[1], int | float | str)))
        for module in block.modules()
    )
    return modules, tuple((weight.shape, weight.requires_grad) for weight in block.parameters())


class _Trace:
    """One forward and one backward of a block."""

    def __init__(self, model: Decoder, seq_len: int, *, is_checkpointed: bool = False) -> None:
        self.is_checkpointed = is_checkpointed
        self.model, self.seq_len, self.rows = model, seq_len, _TOKENS // seq_len
        self.cost, self.in_forward, self.peak = BlockCost(), True, 0
        self.live: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self.replicated: WeakSet[UntypedStorage] = WeakSet()
        self.product_inputs: WeakSet[UntypedStorage] = WeakSet()

    def run(self, layer: int, needs_gradient: bool) -> BlockCost:
        block, window = self.model.layers[str(layer)], self.model.shape.window_of(layer) or self.seq_len
        try:
            with ExitStack() as stack:
                self._watch_collectives(block, tensor_plan(self.model, layer), stack)
                stack.enter_context(fused_norms(self._on_norm))
                stack.enter_context(GroupedProductsOfAnyType())
                stack.enter_context(Watching(self._on_operation))
                self._forward_and_backward(block.to(self.model.compute_dtype), needs_gradient, window)
        except (RuntimeError, NotImplementedError) as error:
            raise UserError(
                f"The estimate runs {type(self.model).__name__}'s block on the meta device, where tensors have shapes "
                f"and no values, and it failed there: {error}"
            ) from error
        return self.cost

    def _forward_and_backward(self, block: nn.Module, needs_gradient: bool, window: int) -> None:
        model, cost = self.model, self.cost
        rope = rotations(model.shape, torch.arange(self.seq_len, device="meta"))
        x = torch.empty(self.rows, self.seq_len, model.shape.dim, dtype=model.compute_dtype, device="meta")
        self.live.clear()
        # Cloned, since the graph would hold on to a leaf whether or not backward needs it.
        forward = partial(checkpoint, block, use_reentrant=False) if self.is_checkpointed else block
        output = forward(x.requires_grad_(needs_gradient).clone(), rope, partial(self._attend, window))
        hidden = output if isinstance(output, Tensor) else output.hidden
        del self.live[hidden.untyped_storage()]  # the next block's input

        self.in_forward = False
        kept = self.peak = sum(self.live.values())
        replicated = sum(self.live.get(storage, 0) for storage in self.replicated)
        cost.kept = Kept(kept - replicated, replicated)
        cost.product_inputs -= sum(self.live.get(storage, 0) for storage in self.product_inputs)
        if hidden.requires_grad:
            hidden.backward(torch.empty_like(hidden))
        cost.working = self.peak - kept

    def _per_token(self, amount: int) -> int:
        return amount // (self.rows * self.seq_len)

    def _on_operation(self, inputs: list[Tensor], outputs: list[Tensor], flops: int) -> None:
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in known:
                self.live[storage] = self._per_token(storage.nbytes())
        self.peak = max(self.peak, sum(self.live.values()))
        if not self.in_forward:
            self.cost.backward_flops += self._per_token(flops)
            return
        self.cost.forward_flops += self._per_token(flops)
        if flops and inputs[-1].requires_grad and (storage := inputs[-2].untyped_storage()) not in self.product_inputs:
            self.product_inputs.add(storage)
            self.cost.product_inputs += self.live.get(storage, 0)

    def _on_norm(self, x: Tensor) -> None:
        self.cost.norm_inputs += self._per_token(x.nbytes) * self.in_forward

    def _attend(self, window: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.in_forward:
            self.cost.queries += self._per_token(queries.nbytes)
            self.cost.keys_and_values += self._per_token(keys.nbytes + values.nbytes)
        return fused_attention(queries, keys[:, :window], values[:, :window])  # as many keys as a query sees

    def _dispatch(self, experts: Experts, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        before = self.cost.forward_flops
        outputs = experts.compute(tokens, choices, weights)
        if self.in_forward:
            self.cost.active_experts = choices.shape[1]
            self.cost.dispatched += self._per_token(tokens.nbytes) * choices.shape[1]
        self.cost.expert_flops += self.cost.forward_flops - before
        return outputs

    def _watch_collectives(self, block: nn.Module, plan: dict[str, ParallelStyle], stack: ExitStack) -> None:
        """A column-wise layer's input has been gathered, and a row-wise layer's output has yet to be scattered."""

        def note(tensor: Tensor) -> None:
            self.cost.tensor_collectives += self.in_forward and tensor.untyped_storage() not in self.replicated
            self.replicated.add(tensor.untyped_storage())

        for experts in (module for module in block.modules() if isinstance(module, Experts)):
            stack.enter_context(patch.object(experts, "dispatch", self._dispatch))
        for pattern, style in plan.items():
            for module in (module for name, module in block.named_modules() if fnmatchcase(name, pattern)):
                if isinstance(style, ColwiseParallel):
                    stack.enter_context(module.register_forward_pre_hook(lambda _, inputs: note(inputs[0])))
                elif isinstance(style, RowwiseParallel):
                    stack.enter_context(module.register_forward_hook(lambda _, inputs, output: note(output)))
