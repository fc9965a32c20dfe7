"""A model's sizes, which transformers calls its config. Imports no torch."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from typing import Any, Literal, get_args

from pydantic import ValidationError

from torchtitan.config.family_keys import keys_of_shape
from torchtitan.config.schema import ModelConfig
from torchtitan.errors import UserError, nearest_values

# When a field may differ from the value that the weights were trained with. "adjustable": in a new run that starts from
# them, as no weight's size depends on it. "training_only": at any time, as it affects the loss but not the logits.
Change = Literal["never", "adjustable", "training_only"]

_YARN_KEYS = tuple(name for name in ModelConfig.model_fields if name.startswith("yarn_"))
_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_type", "rope_original_context", *_YARN_KEYS)
# These go by name, so that they hold for a family that declares the field again to give it another default.
_ADJUSTABLE = (*_ROPE_KEYS, "norm_eps", "sliding_window", "full_attention_layers", "n_active_experts")
_TRAINING_ONLY = ("balance_loss", "router_z_loss")
_EXPERT_KEYS = ("n_experts", "n_active_experts", "expert_hidden_dim", "dense_layers", *_TRAINING_ONLY)
_MAX_TENSOR_BYTES = 2**63
_FFN_MULTIPLE = 256

# The constants of Llama 3.1's RoPE scaling. Its factor is `Shape.rope_scaling`.
ORIGINAL_CONTEXT = 8192
LOW_FREQUENCY_FACTOR = 1.0
HIGH_FREQUENCY_FACTOR = 4.0


def model_key(default: Any, description: str, *, change: Change = "never", **constraints: Any) -> Any:
    """Declares a field of a shape with its help text. `constraints` are pydantic's, such as gt=0."""
    if change not in get_args(Change):
        raise UserError(f"model_key: change takes {', '.join(get_args(Change))}, not {change!r}.")
    return field(default=default, metadata={"description": description, "change": change, **constraints})


@dataclass(frozen=True)
class Shape:
    """The sizes of a dense model, with Llama 3's defaults. Subclass it for other defaults, sizes or FLOPs.

    Every field, a subclass's too, is the config key model.FIELD.
    """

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
    head_dim: int = 0  # 0 means dim / n_heads
    sliding_window: int = 0  # how many positions a token attends to, including its own; 0 means all
    full_attention_layers: tuple[int, ...] = ()  # the layers that ignore sliding_window
    _: KW_ONLY  # a subclass's fields keep their positions
    rope_type: str = "llama3"
    rope_original_context: int = 0  # 0 means ORIGINAL_CONTEXT, which only llama3 allows
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    yarn_truncate: bool = True
    yarn_attention_factor: float = 0.0  # for this and the next two, 0 means not given
    yarn_mscale: float = 0.0
    yarn_mscale_all_dim: float = 0.0

    def __post_init__(self) -> None:
        if not self.head_dim and self.dim % self.n_heads == 0:
            object.__setattr__(self, "head_dim", self.dim // self.n_heads)
        for each in fields(self):  # a manifest's JSON has lists, and a shape must be hashable
            if isinstance(value := getattr(self, each.name), list):
                object.__setattr__(self, each.name, tuple(value))

    @property
    def rotated_channels(self) -> int:
        """The number of channels of a query or key head that RoPE rotates.

        Not named rotary_dim, because a plugin may have a field of that name and expect a table for the whole head.
        """
        return self.head_dim

    @property
    def value_head_dim(self) -> int:
        """The size of a value head. `head_dim` is that of a query or key head."""
        return self.head_dim

    def rope_of(self, layer: int) -> "Shape":
        """The shape whose RoPE fields apply to the layer. Override it with `dataclasses.replace(self, ...)`."""
        return self

    def window_of(self, layer: int) -> int:
        """The layer's sliding window, or 0 for full attention."""
        return 0 if layer in self.full_attention_layers else self.sliding_window

    def module_names(self) -> list[str]:
        """The top-level modules in the order that they run. Pipeline parallelism splits this list into stages."""
        return ["tok_embeddings", *(f"layers.{index}" for index in range(self.n_layers)), "norm", "output"]

    def width_fields(self) -> tuple[str, ...]:
        """The sizes that muP takes to grow in proportion to the width. All others are taken to be fixed."""
        return "dim", "n_heads", "n_kv_heads", "ffn_hidden_dim"

    def uses_ffn_hidden_dim(self, given: Collection[str]) -> bool:
        """Whether any weight's size follows from it, if the flavor and the config give these sizes."""
        return True

    def defining_values(self) -> dict[str, Any]:
        """The fields that the model's logits depend on."""
        values = {name: value for name, value in asdict(self).items() if self.change_of(name) != "training_only"}
        if self.rope_type == "llama3":
            values["rope_original_context"] = self.rope_original_context or ORIGINAL_CONTEXT
        return values

    @classmethod
    def change_of(cls, name: str) -> Change:
        """When the field may differ from the value that the weights were trained with."""
        if name in _ADJUSTABLE:
            return "adjustable"
        if name in _TRAINING_ONLY:
            return "training_only"
        declarations = (getattr(base, "__dataclass_fields__", {}).get(name) for base in cls.__mro__)
        return next((each.metadata["change"] for each in declarations if each and "change" in each.metadata), "never")

    @property
    def experts_in_a_layer(self) -> int:
        """The number of experts in each MoE layer, or 0 if there is no such layer."""
        return 0

    def active_parameters(self, parameters: int) -> int:
        """How many of the model's `parameters` are used for one token."""
        return parameters

    def flops_per_token(self, parameters: int, seq_len: int) -> int:
        """The FLOPs of forward and backward, counted as usual for MFU: ignoring the causal mask and recomputation."""
        embedding_only = 0 if self.tie_embeddings else self.vocab_size * self.dim  # a lookup is not a matmul
        matmul_flops = 6 * (self.active_parameters(parameters) - embedding_only)
        attended_keys = sum(min(self.window_of(layer) or seq_len, seq_len) for layer in range(self.n_layers))
        return matmul_flops + 6 * self.n_heads * (self.head_dim + self.value_head_dim) * attended_keys

    def describe(self, parameters: int) -> str:
        """The sizes, for the log."""
        active = f", {self.active_parameters(parameters):,} active" if self.experts_in_a_layer else ""
        head_size = f" of size {self.head_dim}" if self.head_dim * self.n_heads != self.dim else ""
        window = f", sliding window {self.sliding_window:,}" if self.sliding_window else ""
        return (
            f"{parameters:,} parameters{active} (dim {self.dim}, {self.n_layers} layers, {self.n_heads} heads"
            f"{head_size}, {self.n_kv_heads} KV heads, {self.describe_feed_forward()}, "
            f"vocabulary {self.vocab_size:,}{window})"
        )

    def describe_feed_forward(self) -> str:
        return f"FFN {self.ffn_hidden_dim}"

    def notices(self, model: ModelConfig) -> Iterator[str]:
        """Warnings about these sizes, for example about a config key that has no effect with them."""
        yarn_keys = [f"model.{name}" for name in _YARN_KEYS if getattr(model, name) is not None]
        if yarn_keys and self.rope_type != "yarn":
            yield f"No effect without model.rope_type = yarn: {', '.join(yarn_keys)}."
        scaling_keys = [f"model.{name}" for name in ("rope_type", "rope_original_context") if getattr(model, name)]
        if scaling_keys and self.rope_scaling == 1:
            yield f"No effect without a model.rope_scaling above 1: {', '.join(scaling_keys)}."
        if model.rope_original_context and self.rope_type == "linear":
            yield "No effect with model.rope_type = linear: model.rope_original_context."
        if model.yarn_mscale and self.rope_type == "yarn" and not self.yarn_mscale_all_dim:
            yield "No effect without model.yarn_mscale_all_dim: model.yarn_mscale."
        if model.full_attention_layers and not self.sliding_window:
            yield "No effect without model.sliding_window: model.full_attention_layers."

    def problems(self) -> Iterator[str]:
        """The reasons why no model can be built with these sizes."""
        largest = max(("dim", "ffn_hidden_dim", "vocab_size"), key=lambda name: getattr(self, name))
        rows = getattr(self, largest)
        if 4 * rows * self.dim >= _MAX_TENSOR_BYTES:
            keys = "model.dim" if largest == "dim" else f"model.dim or model.{largest}"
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
        if self.rope_type == "yarn":
            if not self.rope_original_context:
                yield "model.rope_type = yarn needs model.rope_original_context, the length before scaling."
            if self.yarn_beta_fast < self.yarn_beta_slow:
                yield "model.yarn_beta_fast must be at least model.yarn_beta_slow."
            if self.rope_theta <= 1:
                yield "model.rope_type = yarn needs a model.rope_theta above 1."


@dataclass(frozen=True)
class SparseShape(Shape):
    """The sizes of a mixture-of-experts model."""

    rope_theta: float = 1_000_000.0
    rope_scaling: float = 1.0
    n_experts: int = 8
    n_active_experts: int = 2  # the k of top-k routing
    expert_hidden_dim: int = 0  # 0 means ffn_hidden_dim
    dense_layers: tuple[int, ...] = ()  # the layers with one feed-forward of ffn_hidden_dim instead of experts
    normalize_top_k: bool = model_key(True, "Scale the weights of a token's k experts to add up to 1.")
    balance_loss: float = 0.01  # the coefficient of the load-balancing loss
    router_z_loss: float = 0.0  # the coefficient of the router's z-loss

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "expert_hidden_dim", self.expert_hidden_dim or self.ffn_hidden_dim)
        object.__setattr__(self, "dense_layers", tuple(sorted(set(self.dense_layers))))

    @property
    def sparse_layers(self) -> list[int]:
        return [layer for layer in range(self.n_layers) if layer not in self.dense_layers]

    @property
    def experts_in_a_layer(self) -> int:
        return self.n_experts if self.sparse_layers else 0

    def width_fields(self) -> tuple[str, ...]:
        return *super().width_fields(), "expert_hidden_dim"

    def uses_ffn_hidden_dim(self, given: Collection[str]) -> bool:
        return bool(self.dense_layers) or "expert_hidden_dim" not in given

    def active_parameters(self, parameters: int) -> int:
        inactive_experts = len(self.sparse_layers) * (self.n_experts - self.n_active_experts)
        return parameters - inactive_experts * 3 * self.dim * self.expert_hidden_dim

    def describe_feed_forward(self) -> str:
        experts = f"{self.n_active_experts} of {self.n_experts} experts of width {self.expert_hidden_dim}"
        if not self.dense_layers:
            return experts
        return f"{experts} in {len(self.sparse_layers)} layers, {super().describe_feed_forward()} in the others"

    def notices(self, model: ModelConfig) -> Iterator[str]:
        yield from super().notices(model)
        if model.ffn_hidden_dim not in (None, self.expert_hidden_dim) and not self.dense_layers:
            yield (
                "No effect without model.dense_layers: model.ffn_hidden_dim. "
                "To change the width of the experts, set model.expert_hidden_dim."
            )
        if self.n_active_experts == 1 and self.experts_in_a_layer > 1 and self.normalize_top_k:
            yield (
                "With model.n_active_experts = 1 the chosen expert's weight is always 1, so the cross-entropy gives "
                "the routers no gradient, and they never learn which expert suits a token."
            )

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.n_active_experts > self.n_experts:
            yield (
                f"model.n_active_experts = {self.n_active_experts} is more than the {self.n_experts} experts. "
                + nearest_values(self.n_active_experts, lambda active: active <= self.n_experts)
            )
        if out_of_range := [layer for layer in self.dense_layers if not 0 <= layer < self.n_layers]:
            yield f"model.dense_layers has {out_of_range[0]}, but the layers are 0 to {self.n_layers - 1}."
        if 4 * self.n_experts * self.expert_hidden_dim * self.dim >= _MAX_TENSOR_BYTES:
            yield "The experts take more than the 2^63 bytes that a tensor can hold. Lower model.expert_hidden_dim."


def complete_shape(
    flavor: Mapping[str, Any], model: ModelConfig, tokenizer_size: int | None, shape_type: type[Shape] = Shape
) -> Shape:
    """Overrides a flavor's sizes with those that the config sets, and derives the sizes that neither gives."""
    configured = {each.name: getattr(model, each.name, None) for each in fields(shape_type)}
    if unknown := sorted(flavor.keys() - configured.keys()):
        raise UserError(f"The flavor {model.flavor} has {unknown[0]}, which the model's `shape_type` has no field for.")
    for key in _EXPERT_KEYS:
        if key not in configured and getattr(model, key) is not None:
            raise UserError(f"model.{key} is set, but {model.name} has no experts.")
    configured |= _family_values(model, shape_type)
    sizes = {**flavor, **{name: value for name, value in configured.items() if value is not None}}
    sizes.setdefault("n_kv_heads", sizes["n_heads"])
    sizes.setdefault("ffn_hidden_dim", derived_ffn_hidden_dim(sizes["dim"]))
    sizes.setdefault("vocab_size", tokenizer_size)
    if sizes["vocab_size"] is None:
        raise UserError(f"There is no tokenizer to give {model.flavor} a vocabulary. Set model.vocab_size.")
    for layer in model.full_attention_layers or ():
        if not 0 <= layer < sizes["n_layers"]:
            raise UserError(
                f"model.full_attention_layers has {layer}, but the layers are 0 to {sizes['n_layers'] - 1}."
            )
    return shape_type(**sizes)


def _family_values(model: ModelConfig, shape_type: type[Shape]) -> dict[str, Any]:
    """Checks the keys that a family declares. When the config was parsed, the family may not have been known."""
    values = {}
    for name, value in model.family_values.items():
        key = keys_of_shape(shape_type).get(f"model.{name}")
        if key is None:
            raise UserError(f"model.{name} is set, but it is not a key of {model.name}.")
        try:
            values[name] = key.validate(value)
        except ValidationError as error:
            raise UserError(
                f"model.{name} = {value!r} does not suit {model.name}: {error.errors()[0]['msg']}."
            ) from None
    return values


def given_sizes(flavor: Mapping[str, Any], model: ModelConfig) -> set[str]:
    """The keys that the flavor or the config sets, as opposed to those that are derived."""
    return {*flavor, *(name for name, value in model if value is not None)}


def derives_ffn(shape: Shape, flavor: Mapping[str, Any], model: ModelConfig) -> bool:
    """Whether the model has an FFN whose size is derived. `flavor` is empty if config.json gives the sizes."""
    given = given_sizes(flavor, model)
    return bool(flavor) and "ffn_hidden_dim" not in given and shape.uses_ffn_hidden_dim(given)


def derived_ffn_hidden_dim(dim: int) -> int:
    exact = 8 * dim // 3
    return exact + -exact % _FFN_MULTIPLE


def rounded_sizes(shape: Shape, flavor: Mapping[str, Any], model: ModelConfig) -> Iterator[str]:
    """A line for the log about each size that was derived and then rounded."""
    exact = 8 * shape.dim // 3
    if derives_ffn(shape, flavor, model) and shape.ffn_hidden_dim != exact:
        yield (
            f"FFN: 8/3 × dim = {exact} is rounded up to {shape.ffn_hidden_dim}, as it is derived in multiples of "
            f"{_FFN_MULTIPLE}. model.ffn_hidden_dim sets it exactly."
        )
