"""Sampling from a whole model on one device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchtitan.models.attention import Attend, CausalAttention, attention
from torchtitan.models.decoder import Decoder

# Not cuDNN's, which builds a plan for each length, and so for each token.
_DECODING_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    seed: int = 0

    def probabilities(self, logits: Tensor) -> Tensor:
        logits = logits.double()
        if self.temperature == 0:
            return torch.zeros_like(logits).index_fill_(0, logits.argmax(), 1)
        ranked, tokens = ((logits - logits.max()) / self.temperature).sort(descending=True)
        probabilities = ranked[: self.top_k or None].softmax(0)
        kept = probabilities[probabilities.cumsum(0) - probabilities < self.top_p]  # the fewest that reach top_p
        return torch.zeros_like(logits).index_copy_(0, tokens[: len(kept)], kept / kept.sum())


class KeyValueCache:
    """Stands in for attention. The layers call it in order, once each in a forward pass."""

    def __init__(self) -> None:
        self.layers: list[Tensor] = []  # each [2, 1, capacity, heads, head_dim]

    def start_pass(self, positions: Tensor, documents: Tensor | None, window: int = 0) -> Attend:
        self.start, self.stop, self.layer = int(positions[0]), int(positions[-1]) + 1, 0
        return partial(self._attend, window)

    def _attend(self, window: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        new, layer = torch.stack([keys, values]), self.layer
        self.layer += 1
        if self.start == 0:
            self.layers.append(new)
            return CausalAttention(torch.arange(self.stop, device=keys.device), None, window)(queries, keys, values)
        if self.stop > self.layers[layer].shape[2]:
            self.layers[layer] = self.layers[layer].repeat(1, 1, 2, 1, 1)  # doubling keeps the copying linear
        self.layers[layer][:, :, self.start : self.stop] = new
        first = max(0, self.stop - window) if window else 0
        keys, values = self.layers[layer][:, :, first : self.stop]
        with sdpa_kernel(_DECODING_KERNELS):
            return attention(queries, keys, values, None)  # even an all-true mask would rule out flash attention


@torch.no_grad()
def generate(
    model: Decoder, prompt: Sequence[int], sampling: Sampling, token_ids: Sequence[int] | None = None
) -> Iterator[int]:
    """Yields tokens without end, out of `token_ids` if given. The model is as it was between any two of them."""
    head, usual_attention, cache = model.output, model.make_attention, KeyValueCache()
    assert head is not None
    generator = torch.Generator().manual_seed(sampling.seed)
    device, tokens, start = head.weight.device, list(prompt), 0
    is_padding = torch.zeros(model.shape.vocab_size, dtype=torch.bool)
    if token_ids is not None:
        is_padding = ~torch.isin(torch.arange(len(is_padding)), torch.tensor(token_ids))
    while True:
        positions = torch.arange(start, start + len(tokens), device=device)
        # Without its head the model gives hidden states, so only the last position's logits are made.
        model.output, model.make_attention = None, cache.start_pass
        try:
            hidden = model(torch.tensor([tokens], device=device), positions=positions[None])
        finally:
            model.output, model.make_attention = head, usual_attention
        probabilities = sampling.probabilities(head(hidden[0, -1]).cpu().masked_fill(is_padding, -torch.inf))
        start, tokens = start + len(tokens), [int(torch.multinomial(probabilities, 1, generator=generator))]
        yield tokens[0]
