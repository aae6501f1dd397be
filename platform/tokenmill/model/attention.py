"""Grouped-query attention. Which keys a query sees is the caller's business."""

from collections.abc import Callable

from torch import Tensor, nn

from tokenmill.kernels.interface import Kernels
from tokenmill.model.config import ModelConfig

# Queries [T, heads, head_dim], keys and values [T, kv_heads, head_dim] -> the queries' shape.
LayerAttend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels
        width, head_dim, bias = config.width, config.head_dim, config.attention_bias
        self.query = nn.Linear(width, config.heads * head_dim, bias)
        self.key = nn.Linear(width, config.kv_heads * head_dim, bias)
        self.value = nn.Linear(width, config.kv_heads * head_dim, bias)
        self.output = nn.Linear(config.heads * head_dim, width, bias and config.output_bias)
        if config.qk_norm:
            self.query_norm = nn.RMSNorm(head_dim, config.norm_eps)
            self.key_norm = nn.RMSNorm(head_dim, config.norm_eps)

    def forward(self, x: Tensor, rotation: Tensor | None, attend: LayerAttend) -> Tensor:
        kernels = self.kernels
        queries, keys, values = (
            projected.unflatten(1, (-1, self.config.head_dim))
            for projected in kernels.project(x, self.query, self.key, self.value)
        )
        if self.config.qk_norm:
            queries = kernels.normalize(queries, self.query_norm)
            keys = kernels.normalize(keys, self.key_norm)
        if rotation is not None:
            queries, keys = kernels.rotate(queries, rotation), kernels.rotate(keys, rotation)
        return kernels.project(attend(queries, keys, values).flatten(1), self.output)[0]
