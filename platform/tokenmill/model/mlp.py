"""The dense feed-forward layer: SwiGLU, or GELU without a gate."""

from torch import Tensor, nn

from tokenmill.kernels.interface import Kernels
from tokenmill.model.config import ModelConfig


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        width, inner, bias = config.width, config.mlp_width, config.mlp_bias
        self.gate = nn.Linear(width, inner, bias) if config.gated_mlp else None
        self.up = nn.Linear(width, inner, bias)
        self.down = nn.Linear(inner, width, bias)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        """Returns no routing, in the place where a mixture of experts returns its own."""
        kernels = self.kernels
        if self.gate is None:
            inner = kernels.gelu(*kernels.project(x, self.up))
        else:
            inner = kernels.swiglu(*kernels.project(x, self.gate, self.up))
        return kernels.project(inner, self.down)[0], None
