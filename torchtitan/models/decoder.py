"""What every family shares: an embedding, a stack of blocks, a norm and an output head."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle

from torchtitan.errors import UserError
from torchtitan.models.attention import Attend, CausalAttention
from torchtitan.models.experts import Experts
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.init import InitialValue, Normal, initialize
from torchtitan.models.layers import RMSNorm
from torchtitan.models.loss import OutputHead
from torchtitan.models.loss_terms import LossTerms
from torchtitan.models.rope import rotations
from torchtitan.models.shape import Shape

EMBEDDING_WEIGHT, OUTPUT_WEIGHT = "tok_embeddings.weight", "output.weight"


class Decoder(nn.Module):
    """A subclass supplies the block and its initial values.

    A pipeline stage is this model with modules removed, so a weight has one name in every layout.
    """

    shape_type: type[Shape] = Shape
    hugging_face: type[HuggingFaceFormat] | None = None  # for import and export
    loss_term_names: tuple[str, ...] = ()  # of the terms that its blocks pass to add_loss

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.loss_terms = LossTerms()
        self.choice_counts = shape.n_layers, shape.experts_in_a_layer  # the size of the counts that end_step gets
        self.compute_dtype: torch.dtype = torch.float32
        self.make_attention: Callable[[Tensor, Tensor | None, int], Attend] = CausalAttention
        self.tok_embeddings: nn.Embedding | None = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleDict({str(index): self.make_layer(index) for index in range(shape.n_layers)})
        self.norm: nn.Module | None = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.output: OutputHead | None = OutputHead(shape.dim, shape.vocab_size)
        self.tie_weights()

    def make_block(self) -> nn.Module:
        """A module called as block(hidden, rotations, attend), which returns the next hidden state."""
        raise NotImplementedError

    def make_layer(self, layer: int) -> nn.Module:
        """Takes the place of make_block where blocks differ by layer."""
        return self.make_block()

    def block_init(self, layer: int, name: str) -> InitialValue:
        """How a block's parameter or buffer starts, by its name within the block."""
        raise self._no_initial_value(f"layers.{layer}.{name}")

    def initial_value(self, name: str) -> InitialValue:
        """How a parameter or buffer starts, by its full name. A subclass adds those that it has outside the blocks."""
        if name.startswith("layers."):
            _, layer, inner_name = name.split(".", 2)
            return self.block_init(int(layer), inner_name)
        if name == OUTPUT_WEIGHT or (name == EMBEDDING_WEIGHT and self.shape.tie_embeddings):
            std = self.shape.dim**-0.5
            return Normal(std, limit=3 * std)
        if name == EMBEDDING_WEIGHT:
            return Normal(1.0)
        if name == "norm.weight":
            return 1.0
        raise self._no_initial_value(name)

    def _no_initial_value(self, name: str) -> UserError:
        method = "block_init(layer, name)" if name.startswith("layers.") else "initial_value(name)"
        return UserError(f"{name} has no initial value. Return one from {type(self).__name__}.{method}.")

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        """How tensor parallelism splits a block whose input and output are split by position."""
        raise UserError(f"{type(self).__name__} has no tensor-parallel plan. Set tensor_parallel_degree = 1.")

    def layer_tensor_plan(self, layer: int) -> dict[str, ParallelStyle]:
        """Takes the place of block_tensor_plan where blocks differ by layer."""
        return self.block_tensor_plan()

    def end_step(self, counts: Tensor, *, applied: bool) -> dict[str, float]:
        """Takes the step's counts of its blocks' choices in the whole job, [layers, choices]. Returns metrics.

        State that the model keeps from step to step changes here, and only if the step was applied.
        """
        return {}

    def reset_training_state(self) -> None:
        """Called when a new run has loaded only weights. Resets what `end_step` keeps of the earlier run's steps."""

    def forward(
        self,
        x: Tensor,
        *,
        positions: Tensor | None = None,
        labels: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        """From tokens (or an earlier stage's output) to logits, or with labels to their summed loss.

        `positions` has a row for each row of x, as a pipeline splits both alike; all its rows are equal.
        """
        where = torch.arange(x.shape[1], device=x.device) if positions is None else positions[0]
        if self.tok_embeddings is not None:
            x = self.tok_embeddings(x).to(self.compute_dtype)
        windows = [self.shape.window_of(int(layer)) for layer in self.layers]
        attend = {window: self.make_attention(where, documents, window) for window in set(windows)}
        rope = rotations(self.shape, where)
        for (layer, block), window in zip(self.layers.items(), windows, strict=True):
            x = self.loss_terms.attach(block(x, rope, attend[window]), int(layer), where, documents)
        if self.norm is not None:
            x = self.norm(x)
        return x if self.output is None else self.output(x, labels)

    def keep_only(self, module_names: Collection[str]) -> None:
        """Makes this a pipeline stage. A subclass with parameters outside these modules removes them here too."""
        modules = self.shape.module_names()
        if len(module_names) < len(modules) and type(self).keep_only is Decoder.keep_only:
            for name, _ in self.named_parameters():
                if not name.startswith(tuple(f"{module}." for module in modules)):
                    raise UserError(
                        f"{name} belongs to no pipeline stage. Move it into the embedding, a block or the norm, "
                        f"or override {type(self).__name__}.keep_only to keep it on one stage."
                    )
        for name in ("tok_embeddings", "norm", "output"):
            if name not in module_names:
                setattr(self, name, None)
        for index in list(self.layers):
            if f"layers.{index}" not in module_names:
                del self.layers[index]

    def tie_weights(self) -> None:
        if self.shape.tie_embeddings and self.tok_embeddings is not None and self.output is not None:
            self.output.weight = self.tok_embeddings.weight

    def named_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """As named_parameters, but a tied weight has the embedding's name on every stage."""
        for name, weight in self.named_parameters():
            yield EMBEDDING_WEIGHT if self.shape.tie_embeddings and name == OUTPUT_WEIGHT else name, weight

    def saved_buffers(self) -> dict[str, Tensor]:
        """The buffers that a checkpoint holds: all but those registered with persistent=False."""
        if not (buffers := dict(self.named_buffers())):
            return {}
        return {name: buffers[name] for name in self.state_dict() if name in buffers}

    def saved_sizes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in (*self.named_weights(), *self.saved_buffers().items())}

    def experts(self) -> dict[str, Experts]:
        modules = self.layers.named_modules(prefix="layers")
        return {name: module for name, module in modules if isinstance(module, Experts)}

    def hidden_matrices(self) -> set[str]:
        """The weights of the blocks' linear layers and experts: not embeddings, the head, routers, norms or biases."""
        modules = self.layers.named_modules(prefix="layers")
        stacks = {name for prefix, experts in self.experts().items() for name, _ in experts.named_parameters(prefix)}
        return stacks | {f"{name}.weight" for name, module in modules if isinstance(module, nn.Linear)}

    def materialize(self, device: torch.device, seed: int | None, buffer_device: torch.device | None = None) -> None:
        """Leave the meta device. With no seed, the caller loads the weights and the saved buffers.

        Where the weights are offloaded, `buffer_device` is the one that computes, as nothing fetches buffers.
        """
        self.to_empty(device=device)
        self.tie_weights()  # to_empty unties plain tensors
        for module in self.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(buffer_device or device))
        saved = self.saved_buffers()
        for name, buffer in self.named_buffers():
            if name not in saved and isinstance(self.initial_value(name), Normal):
                raise UserError(
                    f"The buffer {name} is drawn at random, so a resume needs it saved: make it persistent."
                )
            if name not in saved or seed is not None:
                self._initialize(name, buffer, seed or 0)
        if seed is not None:
            for name, weight in self.named_weights():
                self._initialize(name, weight, seed)

    def _initialize(self, name: str, tensor: Tensor, seed: int) -> None:
        value: InitialValue | None = self.initial_value(name)
        if value is None:  # a user's method that ran off its end
            raise self._no_initial_value(name)
        initialize(tensor, name, value, seed)

    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())
