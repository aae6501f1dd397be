"""The role of each parameter, which decides how it starts and how it is updated."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from tokenmill.artifacts import fingerprint
from tokenmill.model.config import ModelConfig
from tokenmill.model.decoder import empty_decoder

Role = Literal["hidden", "embedding", "head"]


def role_of(name: str, ndim: int, model: ModelConfig) -> Role:
    """Routers, gains and biases go with the head. So does an embedding that is also the head."""
    if "embedding" in name and not model.tie_head:
        return "embedding"
    return "hidden" if name.startswith("blocks") and ndim > 1 and "router" not in name else "head"


def is_expert(name: str) -> bool:
    return name.endswith((".gate", ".up", ".down"))


def initial_parameters(model: ModelConfig, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Seeded by name. Blocks start as the identity, and the head as a uniform guess."""
    for name, parameter in empty_decoder(model).named_parameters():
        if parameter.ndim == 1:
            yield name, torch.ones(parameter.shape)
        elif name.removesuffix(".weight").endswith(("output", "down", "head")):
            yield name, torch.zeros(parameter.shape)
        else:
            generator = torch.Generator().manual_seed(int(fingerprint(seed, name)[:8], 16))
            is_embedding = role_of(name, parameter.ndim, model) == "embedding"
            deviation = 1 if is_embedding else parameter.shape[-1] ** -0.5
            yield name, torch.randn(parameter.shape, generator=generator).mul_(deviation)
