"""The shape of a decoder, whatever family it came from."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import ConfigDict, PositiveFloat

from tokenmill.errors import UserError


@dataclass(frozen=True)
class RopeScaling:
    """Stretches rotary positions past the trained length. Fields follow `config.json`."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    rope_type: Literal["linear", "yarn", "llama3"]
    factor: PositiveFloat
    original_max_position_embeddings: int | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    attention_factor: float | None = None


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    context: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # of one expert, when there are experts
    tie_head: bool = False
    qk_norm: bool = True
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    gated_mlp: bool = True
    attention_bias: bool = False
    output_bias: bool = True  # whether `attention_bias` covers the output projection too
    mlp_bias: bool = False
    rope_theta: float | None = 10_000.0  # None: learned positions
    rope_scaling: RopeScaling | None = None
    experts: int = 0
    experts_per_token: int = 0
    normalize_routing: bool = False
    # Attention is always full, so a model with a window is run only within it, where that is exact.
    sliding_window: int | None = None
    family: str | None = field(default=None, compare=False)  # None: the first that has this shape

    def __post_init__(self) -> None:
        # The CPU kernels check no bounds.
        if min(self.width, self.layers, self.kv_heads, self.head_dim, self.context) < 1:
            raise UserError("the model's sizes must be positive")
        if self.heads % self.kv_heads:
            raise UserError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.experts and not 1 <= self.experts_per_token <= self.experts:
            raise UserError(f"experts_per_token must be from 1 to experts ({self.experts})")

    @property
    def parameters(self) -> int:
        return self._parameters(self.experts)

    @property
    def active_parameters(self) -> int:
        """Without the experts that a token passes by."""
        return self._parameters(self.experts_per_token)

    @property
    def expert_parameters(self) -> int:
        return self.layers * self.experts * 3 * self.width * self.mlp_width

    @property
    def table_parameters(self) -> int:
        """Of the embeddings and the head."""
        positions = self.context if self.rope_theta is None else 0
        return self.width * ((1 if self.tie_head else 2) * self.vocab_size + positions)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def flops_per_token(self, length: int) -> int:
        """Forward and backward, with attention counted in full, as MFU figures do."""
        attention = 12 * self.layers * self.heads * self.head_dim * length
        return 6 * self.active_matmul_parameters + attention

    def _parameters(self, experts: int) -> int:
        width, queries = self.width, self.heads * self.head_dim
        projected, matrices = queries + 2 * self.kv_heads * self.head_dim, 2 + self.gated_mlp
        attention = width * (projected + queries) + 2 * self.head_dim * self.qk_norm
        attention += self.attention_bias * (projected + width * self.output_bias)
        mlp = matrices * width * self.mlp_width
        mlp += self.mlp_bias * ((matrices - 1) * self.mlp_width + width)
        norm = width * (1 if self.norm == "rms" else 2)
        block = attention + max(experts, 1) * mlp + self.experts * width + 2 * norm
        return self.layers * block + norm + self.table_parameters

    @property
    def active_matmul_parameters(self) -> int:
        """The weights that each token is multiplied by."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        mlp = (3 if self.gated_mlp else 2) * self.mlp_width * (self.experts_per_token or 1)
        return self.width * (self.layers * (attention + mlp + self.experts) + self.vocab_size)
