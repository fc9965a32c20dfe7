"""Text generation with a KV cache, from an unsharded model on one device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchtitan.models.attention import Attend, CausalAttention, attention
from torchtitan.models.decoder import Decoder

# cuDNN's kernel is left out, because it builds a plan for each sequence length, and so for each new token.
_DECODING_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8  # 0 means greedy decoding
    top_k: int = 0  # 0 means no limit
    top_p: float = 1.0
    seed: int = 0

    def probabilities(self, logits: Tensor) -> Tensor:
        """The distribution to sample from, given the logits [vocab_size]."""
        logits = logits.double()
        if self.temperature == 0:
            return torch.zeros_like(logits).index_fill_(0, logits.argmax(), 1)
        sorted_logits, tokens = ((logits - logits.max()) / self.temperature).sort(descending=True)
        probabilities = sorted_logits[: self.top_k or None].softmax(0)
        kept = probabilities[probabilities.cumsum(0) - probabilities < self.top_p]  # the fewest tokens that reach top_p
        return torch.zeros_like(logits).index_copy_(0, tokens[: len(kept)], kept / kept.sum())


class KeyValueCache:
    """Replaces a model's attention. It relies on each layer attending once in a forward pass, in order."""

    def __init__(self) -> None:
        self.layers: list[list[Tensor]] = []  # each layer's keys and values, [1, capacity, n_kv_heads, size]

    def start_pass(self, positions: Tensor, documents: Tensor | None, window: int = 0) -> Attend:
        """Replaces `Decoder.make_attention`."""
        self.start = int(positions[0])
        self.stop = int(positions[-1]) + 1
        self.layer = 0
        return partial(self._attend, window)

    def _attend(self, window: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
        layer = self.layer
        self.layer += 1
        if self.start == 0:  # the prompt
            self.layers.append([keys, values])
            attend = CausalAttention(torch.arange(self.stop, device=keys.device), None, window)
            return attend(queries, keys, values, scale)
        if self.stop > self.layers[layer][0].shape[1]:  # doubling keeps the total copying linear
            self.layers[layer] = [cached.repeat(1, 2, 1, 1) for cached in self.layers[layer]]
        for cached, new in zip(self.layers[layer], (keys, values), strict=True):
            cached[:, self.start : self.stop] = new
        first = max(0, self.stop - window) if window else 0
        keys, values = (cached[:, first : self.stop] for cached in self.layers[layer])
        with sdpa_kernel(_DECODING_KERNELS):
            return attention(queries, keys, values, None, scale=scale)  # any mask would rule out flash attention


@torch.no_grad()
def generate(
    model: Decoder, prompt: Sequence[int], sampling: Sampling, token_ids: Sequence[int] | None = None
) -> Iterator[int]:
    """Yields tokens endlessly, and only those in `token_ids` if it is given. Between yields, the model is unchanged."""
    head, original_attention = model.output, model.make_attention
    assert head is not None
    device = head.weight.device
    generator = torch.Generator().manual_seed(sampling.seed)
    is_excluded = torch.zeros(model.shape.vocab_size, dtype=torch.bool)
    if token_ids is not None:
        is_excluded = ~torch.isin(torch.arange(model.shape.vocab_size), torch.tensor(token_ids))

    cache = KeyValueCache()
    new_tokens = list(prompt)  # the tokens that are not in the cache yet
    start = 0
    while True:
        positions = torch.arange(start, start + len(new_tokens), device=device)
        # Without its head, the model returns hidden states, so logits are computed only for the last position.
        model.output, model.make_attention = None, cache.start_pass
        try:
            hidden = model(torch.tensor([new_tokens], device=device), positions=positions[None])  # [1, seq, dim]
        finally:
            model.output, model.make_attention = head, original_attention
        last_hidden = hidden[0, -1, : model.shape.dim]  # any further channels are carried tensors
        logits = head(last_hidden).cpu().masked_fill(is_excluded, -torch.inf)  # [vocab_size]
        token = int(torch.multinomial(sampling.probabilities(logits), 1, generator=generator))
        yield token
        start += len(new_tokens)
        new_tokens = [token]
