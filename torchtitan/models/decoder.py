"""What every architecture shares: an embedding, a stack of blocks, a norm and an output head."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle

from torchtitan.errors import UserError
from torchtitan.models.attention import Attend, CausalAttention
from torchtitan.models.init import Normal, initialize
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

    loss_term_names: tuple[str, ...] = ()  # of the terms that its blocks pass to add_loss

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.loss_terms = LossTerms()
        self.compute_dtype: torch.dtype = torch.float32
        self.make_attention: Callable[[Tensor, Tensor | None], Attend] = CausalAttention
        self.tok_embeddings: nn.Embedding | None = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleDict({str(index): self.make_block() for index in range(shape.n_layers)})
        self.norm: nn.Module | None = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.output: OutputHead | None = OutputHead(shape.dim, shape.vocab_size)
        self.tie_weights()

    def make_block(self) -> nn.Module:
        """A module called as block(hidden, rotations, attend), which returns the next hidden state."""
        raise NotImplementedError

    def block_init(self, layer: int, name: str) -> Normal | float:
        """How a block's weight starts, by its name within the block."""
        raise NotImplementedError

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        """How tensor parallelism splits a block whose input and output are split by position."""
        raise UserError(f"{type(self).__name__} has no tensor-parallel plan. Set tensor_parallel_degree = 1.")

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
        rope, attend = rotations(self.shape, where), self.make_attention(where, documents)
        for block in self.layers.values():
            x = self.loss_terms.attach(block(x, rope, attend))
        if self.norm is not None:
            x = self.norm(x)
        return x if self.output is None else self.output(x, labels)

    def keep_only(self, module_names: Collection[str]) -> None:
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

    def hidden_matrices(self) -> set[str]:
        """The weights of the blocks' linear layers: not embeddings, the head, norms or biases."""
        modules = self.layers.named_modules(prefix="layers")
        return {f"{name}.weight" for name, module in modules if isinstance(module, nn.Linear)}

    def materialize(self, device: torch.device, seed: int | None) -> None:
        """Leave the meta device. With no seed, the caller loads the weights."""
        self.to_empty(device=device)
        self.tie_weights()  # to_empty unties plain tensors
        if buffers := [name for name, _ in self.named_buffers()]:
            raise UserError(f"Buffers are neither initialized nor saved: compute {buffers[0]} in forward.")
        if seed is not None:
            for name, weight in self.named_weights():
                initialize(weight, name, self._initial_values(name), seed)

    def _initial_values(self, name: str) -> Normal | float:
        if name.startswith("layers."):
            _, layer, inner_name = name.split(".", 2)
            return self.block_init(int(layer), inner_name)
        if name == OUTPUT_WEIGHT or (name == EMBEDDING_WEIGHT and self.shape.tie_embeddings):
            std = self.shape.dim**-0.5
            return Normal(std, limit=3 * std)
        return Normal(1.0) if name == EMBEDDING_WEIGHT else 1.0

    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())
