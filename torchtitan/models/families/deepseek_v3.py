"""DeepSeek-V3, which is also the architecture of Moonlight: its sizes and its Hugging Face format. Imports no torch."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torchtitan.errors import UserError, nearest_values
from torchtitan.models.families import Family
from torchtitan.models.hugging_face import CONTEXT_KEY, SparseFormat, read_positive_int
from torchtitan.models.shape import SparseShape, model_key

if TYPE_CHECKING:
    from torch import Tensor

_PUBLISHED_ATTENTION = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}

FLAVORS: dict[str, dict[str, Any]] = {
    "debugmodel": {"dim": 256, "n_layers": 6, "n_heads": 8, "expert_hidden_dim": 256, "dense_layers": (0,)},
    "16B-A3B": {  # Moonlight
        **_PUBLISHED_ATTENTION,
        "dim": 2048,
        "n_layers": 27,
        "n_heads": 16,
        "ffn_hidden_dim": 11_264,
        "vocab_size": 163_840,
        "norm_eps": 1e-5,
        "rope_theta": 50_000.0,
        "dense_layers": (0,),
        "n_experts": 64,
        "n_active_experts": 6,
        "expert_hidden_dim": 1408,
        "n_shared_experts": 2,
        "routed_scaling_factor": 2.446,
    },
    "671B": {
        **_PUBLISHED_ATTENTION,
        "dim": 7168,
        "n_layers": 61,
        "n_heads": 128,
        "ffn_hidden_dim": 18_432,
        "vocab_size": 129_280,
        "q_lora_rank": 1536,
        "dense_layers": (0, 1, 2),
        "n_experts": 256,
        "n_active_experts": 8,
        "expert_hidden_dim": 2048,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "rope_type": "yarn",
        "rope_scaling": 40.0,
        "rope_original_context": 4096,
        "yarn_mscale": 1.0,
        "yarn_mscale_all_dim": 1.0,
    },
}
_REFUSED_FLAVORS = {
    "16B": (
        "Upstream's 16B routes by softmax, which this family does not. The nearest flavor is 16B-A3B, which is "
        "Moonlight: it routes by sigmoid, so weights that were trained as upstream's 16B do not carry over."
    ),
}
_MAX_SIZE = 2**16  # of a head, of a latent vector, and of the number of shared experts


@dataclass(frozen=True)
class DeepSeekV3Shape(SparseShape):
    """The defaults are those of `debugmodel`. `head_dim` is derived: it is the size of a query or key head."""

    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    balance_loss: float = 0.0
    q_lora_rank: int = model_key(0, "The size of the queries' latent vector. 0: one projection.", ge=0, le=_MAX_SIZE)
    kv_lora_rank: int = model_key(64, "The size of the keys' and values' latent vector.", gt=0, le=_MAX_SIZE)
    qk_nope_head_dim: int = model_key(32, "The channels of a query or key head without RoPE.", gt=0, le=_MAX_SIZE)
    qk_rope_head_dim: int = model_key(16, "The channels of a query or key head with RoPE.", gt=0, le=_MAX_SIZE)
    v_head_dim: int = model_key(32, "The size of a value head.", gt=0, le=_MAX_SIZE)
    rope_interleave: bool = model_key(True, "RoPE pairs adjacent channels. If false, it pairs the two halves.")
    n_shared_experts: int = model_key(1, "The number of experts that every token goes through.", ge=0, le=_MAX_SIZE)
    n_group: int = model_key(1, "The number of groups that the experts are divided into.", change="adjustable", gt=0)
    topk_group: int = model_key(1, "The number of groups that a token's experts come from.", change="adjustable", gt=0)
    routed_scaling_factor: float = model_key(1.0, "Multiplies the routed experts' output.", change="adjustable", gt=0)
    router_bias_rate: float = model_key(
        0.001, "The step of the routing bias. 0 leaves the bias as it is.", change="training_only", ge=0, le=1
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "head_dim", self.head_dim or self.qk_nope_head_dim + self.qk_rope_head_dim)
        super().__post_init__()

    @property
    def rotated_channels(self) -> int:
        return self.qk_rope_head_dim

    @property
    def value_head_dim(self) -> int:
        return self.v_head_dim

    def describe_feed_forward(self) -> str:
        return f"{self.n_shared_experts} shared and {super().describe_feed_forward()}"

    def problems(self) -> Iterator[str]:
        if self.head_dim != self.qk_nope_head_dim + self.qk_rope_head_dim:
            yield "With latent attention, model.head_dim is qk_nope_head_dim + qk_rope_head_dim. Set those instead."
        elif self.qk_nope_head_dim % 2 or self.qk_rope_head_dim % 2:
            yield "model.qk_nope_head_dim and model.qk_rope_head_dim must be even."
        elif self.n_kv_heads != self.n_heads:
            yield f"Latent attention has one KV head for each head, so model.n_kv_heads must be {self.n_heads}."
        else:
            yield from super().problems()
        yield from self._group_problems()

    def _group_problems(self) -> Iterator[str]:
        group_size, remainder = divmod(self.n_experts, self.n_group)
        if remainder:
            yield (
                f"model.n_group = {self.n_group} must divide the {self.n_experts} experts. "
                + nearest_values(self.n_group, lambda groups: self.n_experts % groups == 0)
            )
        elif self.topk_group > self.n_group:
            yield f"model.topk_group = {self.topk_group} is more than model.n_group = {self.n_group}."
        elif group_size < 2:
            yield "A group is scored by its two best experts, so model.n_experts must be at least 2 × model.n_group."
        elif self.topk_group * group_size < self.n_active_experts <= self.n_experts:
            yield (
                f"model.n_active_experts = {self.n_active_experts} is more than the {self.topk_group * group_size} "
                f"experts in model.topk_group = {self.topk_group} groups."
            )


# The fields that have the same name in config.json, and are positive integers.
_SAME_KEYS = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "n_group", "topk_group")
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_ATTENTION_NAMES = {"wkv_a": "kv_a_proj_with_mqa", "kv_norm": "kv_a_layernorm", "wkv_b": "kv_b_proj"}
_LOW_RANK_QUERY_NAMES = {"wq_a": "q_a_proj", "q_norm": "q_a_layernorm", "wq_b": "q_b_proj"}
_EXPERT_BIAS = "moe.router.expert_bias"


class DeepSeekV3Format(SparseFormat):
    shape: DeepSeekV3Shape
    model_type = "deepseek_v3"
    class_name = "DeepseekV3ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        **_PUBLISHED_ATTENTION,
        CONTEXT_KEY: 4096,
        "q_lora_rank": 1536,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    # transformers ignores these, but the modeling code in DeepSeek's folders and inference servers obey them.
    _routing: ClassVar[dict[str, Any]] = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    fixed = SparseFormat.fixed | {"attention_bias": False} | _routing
    rotated = ()  # the model itself follows rope_interleave
    float32_names = (_EXPERT_BIAS,)
    module_name = "mlp"
    expert_names = _PROJECTIONS
    expert_count_keys = ("num_local_experts", "n_routed_experts")

    def names_in_block(self, layer: int) -> Mapping[str, str]:
        shape = self.shape
        names = {name: theirs for name, theirs in super().names_in_block(layer).items() if "attention." not in name}
        queries = _LOW_RANK_QUERY_NAMES if shape.q_lora_rank else {"wq": "q_proj"}
        for name, theirs in (queries | _ATTENTION_NAMES | {"wo": "o_proj"}).items():
            names[f"attention.{name}.weight"] = f"self_attn.{theirs}.weight"
        if layer in shape.dense_layers:
            return names
        if shape.n_shared_experts:
            for name, theirs in _PROJECTIONS.items():
                names[f"moe.shared_experts.{name}.weight"] = f"mlp.shared_experts.{theirs}.weight"
        return names | {_EXPERT_BIAS: "mlp.gate.e_score_correction_bias"}

    def export_weight(self, name: str, weight: "Tensor") -> dict[str, "Tensor"]:
        tensors = super().export_weight(name, weight)
        if name.endswith("moe.router.weight") and not self.shape.n_shared_experts:
            # transformers then has shared experts with a width of 0.
            for theirs in _PROJECTIONS.values():
                size = (self.shape.dim, 0) if theirs == "down_proj" else (0, self.shape.dim)
                tensors[self.names[name].replace(".gate.", f".shared_experts.{theirs}.")] = weight.new_empty(size)
        return tensors

    def is_ignored(self, hf_name: str) -> bool:
        """The multi-token-prediction layers are stored after the model's own. transformers ignores them too."""
        layer = re.match(r"model\.layers\.([0-9]{1,9})\.", hf_name)
        return layer is not None and int(layer[1]) >= self.shape.n_layers

    @classmethod
    def read_sizes(cls, stated: Mapping[str, Any], path: Path) -> dict[str, Any]:
        config = cls.with_defaults(stated)
        sizes = super().read_sizes(stated, path)
        sizes.pop("head_dim", None)  # in config.json, it is the size of a head's RoPE part
        sizes |= {key: read_positive_int(config, key, path, _MAX_SIZE) for key in _SAME_KEYS}
        factor = config.get("routed_scaling_factor")
        if not isinstance(factor, int | float) or not 0 < factor < 1e30:
            raise UserError(f"{path}: routed_scaling_factor must be a positive number, not {factor!r}.")

        def count(key: str) -> int:
            return read_positive_int(config, key, path, _MAX_SIZE) if config.get(key) else 0

        return sizes | {
            "q_lora_rank": count("q_lora_rank"),
            "rope_interleave": bool(config.get("rope_interleave")),
            "dense_layers": tuple(range(min(count("first_k_dense_replace"), sizes["n_layers"]))),
            "expert_hidden_dim": read_positive_int(config, "moe_intermediate_size", path),
            "n_shared_experts": count("n_shared_experts"),
            "normalize_top_k": bool(config.get("norm_topk_prob")),
            "routed_scaling_factor": float(factor),
        }

    def problems(self) -> Iterator[str]:
        shape = self.shape
        if shape.dense_layers != tuple(range(len(shape.dense_layers))):
            yield f"{self.class_name} needs model.dense_layers to be the first layers, with no gap."
        if shape.sliding_window:
            yield f"{self.class_name} has no model.sliding_window."

    def write_config(self, seq_len: int, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
        shape = self.shape
        config = super().write_config(seq_len, base) | ({} if base else self._routing)
        config.pop("head_dim", None)  # transformers derives it, as the size of a head's RoPE part
        if "qk_head_dim" in config:  # transformers derives this too, but prefers a stated value
            config["qk_head_dim"] = shape.head_dim
        config.pop("num_mtp_layers", None)  # another name for num_nextn_predict_layers
        config |= {key: getattr(shape, key) for key in (*_SAME_KEYS, "n_shared_experts", "routed_scaling_factor")}
        return config | {
            "q_lora_rank": shape.q_lora_rank or None,
            "rope_interleave": shape.rope_interleave,
            "first_k_dense_replace": len(shape.dense_layers),
            "n_routed_experts": shape.n_experts,
            "moe_intermediate_size": shape.expert_hidden_dim,
            "norm_topk_prob": shape.normalize_top_k,
            "num_nextn_predict_layers": 0,
        }


FAMILY = Family("torchtitan.models.deepseek:DeepSeekV3", FLAVORS, DeepSeekV3Shape, DeepSeekV3Format, _REFUSED_FLAVORS)
