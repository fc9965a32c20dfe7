"""The sizes of a model with experts. Imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchtitan.config.schema import ModelConfig
from torchtitan.errors import nearest_values
from torchtitan.models.shape import Shape


@dataclass(frozen=True)
class SparseShape(Shape):
    rope_theta: float = 1_000_000.0
    rope_scaling: float = 1.0
    n_experts: int = 8
    n_active_experts: int = 2
    expert_hidden_dim: int = 0  # 0: ffn_hidden_dim
    dense_layers: tuple[int, ...] = ()  # these have one feed-forward of ffn_hidden_dim
    normalize_top_k: bool = True  # the chosen experts' weights add up to 1
    balance_loss: float = 0.01
    router_z_loss: float = 0.0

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

    def active_parameters(self, parameters: int) -> int:
        idle_experts = len(self.sparse_layers) * (self.n_experts - self.n_active_experts)
        return parameters - idle_experts * 3 * self.dim * self.expert_hidden_dim

    def describe_feed_forward(self) -> str:
        experts = f"{self.n_active_experts} of {self.n_experts} experts of width {self.expert_hidden_dim}"
        if not self.dense_layers:
            return experts
        return f"{experts} in {len(self.sparse_layers)} layers, {super().describe_feed_forward()} in the others"

    def notices(self, model: ModelConfig) -> Iterator[str]:
        if model.ffn_hidden_dim not in (None, self.expert_hidden_dim) and not self.dense_layers:
            yield "No effect without model.dense_layers: model.ffn_hidden_dim. The experts' is model.expert_hidden_dim."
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
        if outside := [layer for layer in self.dense_layers if not 0 <= layer < self.n_layers]:
            yield f"model.dense_layers has {outside[0]}, but the layers are 0 to {self.n_layers - 1}."
        if 4 * self.n_experts * self.expert_hidden_dim * self.dim >= 2**63:
            yield "The experts take more than the 2^63 bytes that a tensor can hold. Lower model.expert_hidden_dim."
