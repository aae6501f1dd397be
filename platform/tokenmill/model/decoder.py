"""The decoder that is trained, evaluated and served. T counts tokens, over all sequences."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokenmill.kernels.interface import Kernels, Routing
from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.model.attention import Attention, LayerAttend
from tokenmill.model.config import ModelConfig
from tokenmill.model.mlp import Mlp
from tokenmill.model.moe import MixtureOfExperts
from tokenmill.model.rope import rope_frequencies

# From a layer's index. Blocks never see the index, so they can share one compiled graph.
Attend = Callable[[int], LayerAttend]


class Decoded(NamedTuple):
    hidden: Tensor  # [T, width]
    routings: list[Routing]  # one for each layer of experts


def _norm(config: ModelConfig) -> nn.RMSNorm | nn.LayerNorm:
    return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(config.width, config.norm_eps)


def _embedding(rows: int, width: int) -> nn.Embedding:
    # Uninitialised: a random fill on the meta device imports torch's compiler, which takes seconds.
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.attention_norm = _norm(config)
        self.attention = Attention(config, kernels)
        self.mlp_norm = _norm(config)
        self.mlp = (MixtureOfExperts if config.experts else Mlp)(config, kernels)

    def forward(
        self, x: Tensor, rotation: Tensor | None, attend: LayerAttend
    ) -> tuple[Tensor, Routing | None]:
        add, normalize = self.kernels.add, self.kernels.normalize
        x = add(x, self.attention(normalize(x, self.attention_norm), rotation, attend))
        update, routing = self.mlp(normalize(x, self.mlp_norm))
        return add(x, update), routing


class Decoder(nn.Module):
    """All arithmetic goes through `kernels`, which may record it instead of running it."""

    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels
        self.embedding = _embedding(config.vocab_size, config.width)
        if config.rope_theta is None:
            self.position_embedding = _embedding(config.context, config.width)
        self.blocks = nn.ModuleList(Block(config, kernels) for _ in range(config.layers))
        self.final_norm = _norm(config)
        if not config.tie_head:
            self.head = nn.Linear(config.width, config.vocab_size, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Decoded:
        """`tokens` and `positions` are [T]."""
        kernels, rotation, routings = self.kernels, None, []
        x = kernels.embed(tokens, self.embedding)
        if self.config.rope_theta is None:
            x = kernels.add(x, kernels.embed(positions, self.position_embedding))
        else:
            rotation = kernels.rotation(positions, *rope_frequencies(self.config, x.device))
        for layer, block in enumerate(self.blocks):
            x, routing = block(x, rotation, attend(layer))
            if routing is not None:
                routings.append(routing)
        return Decoded(kernels.normalize(x, self.final_norm), routings)

    @property
    def head_weight(self) -> Tensor:
        return (self.embedding if self.config.tie_head else self.head).weight

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.unembed(hidden, self.head_weight)


def empty_decoder(config: ModelConfig, kernels: Kernels | None = None) -> Decoder:
    """Parameters with shapes and no memory."""
    with torch.device("meta"):
        return Decoder(config, kernels or ReferenceKernels())
