"""A model's sizes."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from torchtitan.config.schema import ModelConfig
from torchtitan.errors import UserError, nearest_values

# Fields that no weight's size depends on, so that trained weights can adapt to another value.
ADJUSTABLE = ("rope_theta", "rope_scaling", "norm_eps", "sliding_window", "full_attention_layers", "n_active_experts")
# Fields that only say how the model is trained, and may change at any time.
_TRAINING_ONLY = ("balance_loss", "router_z_loss")
_KEYS_FOR_EXPERTS = ("n_experts", "n_active_experts", "expert_hidden_dim", "dense_layers", *_TRAINING_ONLY)
# Llama 3.1's RoPE scaling, apart from its factor.
ORIGINAL_CONTEXT, LOW_FREQUENCY_FACTOR, HIGH_FREQUENCY_FACTOR = 8192, 1.0, 4.0


@dataclass(frozen=True)
class Shape:
    """The defaults are Llama 3's. A family subclasses this for other defaults, sizes or FLOPs."""

    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    ffn_hidden_dim: int
    vocab_size: int
    norm_eps: float = 1e-5
    rope_theta: float = 500_000.0
    rope_scaling: float = 8.0
    tie_embeddings: bool = False
    head_dim: int = 0  # 0: dim / n_heads
    sliding_window: int = 0  # the positions that a token attends to, itself included; 0: all
    full_attention_layers: tuple[int, ...] = ()  # these have no window

    def __post_init__(self) -> None:
        if not self.head_dim and self.dim % self.n_heads == 0:
            object.__setattr__(self, "head_dim", self.dim // self.n_heads)
        for field in fields(self):  # a manifest's JSON has lists, and a shape must be hashable
            if isinstance(value := getattr(self, field.name), list):
                object.__setattr__(self, field.name, tuple(value))

    def window_of(self, layer: int) -> int:
        return 0 if layer in self.full_attention_layers else self.sliding_window

    def module_names(self) -> list[str]:
        """The top-level modules in the order that they run: what a pipeline can divide."""
        return ["tok_embeddings", *(f"layers.{index}" for index in range(self.n_layers)), "norm", "output"]

    def defining_values(self) -> dict[str, Any]:
        """The fields that the model's outputs depend on."""
        return {name: value for name, value in asdict(self).items() if name not in _TRAINING_ONLY}

    @property
    def experts_in_a_layer(self) -> int:
        """What expert parallelism can divide."""
        return 0

    def active_parameters(self, parameters: int) -> int:
        """Those of all the parameters that one token uses."""
        return parameters

    def describe_feed_forward(self) -> str:
        return f"FFN {self.ffn_hidden_dim}"

    def notices(self, model: ModelConfig) -> Iterator[str]:
        """Warnings about these sizes, such as of keys that they leave without effect."""
        yield from ()

    def flops_per_token(self, parameters: int, seq_len: int) -> int:
        """Forward and backward, by the usual convention: no credit for causality or recomputation."""
        looked_up = 0 if self.tie_embeddings else self.vocab_size * self.dim
        keys = sum(min(self.window_of(layer) or seq_len, seq_len) for layer in range(self.n_layers))
        return 6 * (self.active_parameters(parameters) - looked_up) + 12 * self.n_heads * self.head_dim * keys

    def problems(self) -> Iterator[str]:
        widest = max(("dim", "ffn_hidden_dim", "vocab_size"), key=lambda name: getattr(self, name))
        if 4 * self.dim * (rows := getattr(self, widest)) >= 2**63:
            keys = "model.dim" if widest == "dim" else f"model.dim or model.{widest}"
            yield (
                f"A weight of {rows} × {self.dim} takes more than the 2^63 bytes that a tensor can hold. Lower {keys}."
            )
        if self.head_dim % 2 and self.head_dim * self.n_heads != self.dim:
            yield f"model.head_dim = {self.head_dim} must be even, as RoPE rotates pairs of channels."
        elif self.head_dim % 2 or not self.head_dim:
            yield (
                f"model.n_heads = {self.n_heads} must divide dim {self.dim} into heads of an even size. "
                + nearest_values(self.n_heads, lambda heads: self.dim % (2 * heads) == 0)
            )
        if self.n_heads % self.n_kv_heads:
            yield (
                f"model.n_kv_heads = {self.n_kv_heads} must divide the {self.n_heads} heads. "
                + nearest_values(self.n_kv_heads, lambda heads: self.n_heads % heads == 0)
            )


def complete_shape(
    flavor: Mapping[str, Any], model: ModelConfig, tokenizer_size: int | None, shape_type: type[Shape] = Shape
) -> Shape:
    """The flavor's sizes under the configuration's. What neither gives follows from the others."""
    overrides = {field.name: getattr(model, field.name, None) for field in fields(shape_type)}
    if unknown := sorted(flavor.keys() - overrides.keys()):
        raise UserError(f"The flavor {model.flavor} has {unknown[0]}, which the model's `shape_type` has no field for.")
    for key in _KEYS_FOR_EXPERTS:
        if key not in overrides and getattr(model, key) is not None:
            raise UserError(f"model.{key} is set, but {model.name} has no experts. qwen3_moe and mixtral have.")
    sizes = {**flavor, **{name: value for name, value in overrides.items() if value is not None}}
    sizes.setdefault("n_kv_heads", sizes["n_heads"])
    sizes.setdefault("ffn_hidden_dim", -(-(8 * sizes["dim"] // 3) // 256) * 256)
    if sizes.setdefault("vocab_size", tokenizer_size) is None:
        raise UserError(f"There is no tokenizer to give {model.flavor} a vocabulary. Set model.vocab_size.")
    return shape_type(**sizes)
