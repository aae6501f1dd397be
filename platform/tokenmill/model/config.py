"""The shape of a decoder, whatever family it came from."""

from dataclasses import dataclass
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
    mlp_bias: bool = False
    rope_theta: float | None = 10_000.0  # None: learned positions
    rope_scaling: RopeScaling | None = None
    experts: int = 0
    experts_per_token: int = 0
    normalize_routing: bool = False

    def __post_init__(self) -> None:
        # The CPU kernels check no bounds.
        if min(self.width, self.layers, self.kv_heads, self.head_dim, self.context) < 1:
            raise UserError("the model's sizes must be positive")
        if self.heads % self.kv_heads:
            raise UserError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.experts and not 1 <= self.experts_per_token <= self.experts:
            raise UserError(f"experts_per_token must be from 1 to experts ({self.experts})")

    @property
    def active_matmul_parameters(self) -> int:
        """The weights that each token is multiplied by."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        mlp = (3 if self.gated_mlp else 2) * self.mlp_width * (self.experts_per_token or 1)
        return self.width * (self.layers * (attention + mlp + self.experts) + self.vocab_size)
