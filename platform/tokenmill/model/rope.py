"""Rotary position frequencies. They are not buffers, so casting a model never rounds them."""

import functools
import math

import torch
from torch import Tensor

from tokenmill.model.config import ModelConfig, RopeScaling


@functools.cache
def rope_frequencies(config: ModelConfig, device: torch.device) -> tuple[Tensor, float]:
    """Radians per position for each pair of a head's channels, and the rotation's gain."""
    frequencies, gain = unscaled_frequencies(config), 1.0
    if scaling := config.rope_scaling:
        kept = _share_kept(frequencies, scaling, config)
        frequencies = frequencies / scaling.factor * (1 - kept) + frequencies * kept
        if scaling.rope_type == "yarn":
            gain = scaling.attention_factor or 1 + 0.1 * math.log(max(scaling.factor, 1))
    return frequencies.to(device), gain


def unscaled_frequencies(config: ModelConfig) -> Tensor:
    assert config.rope_theta is not None
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    return 1.0 / config.rope_theta**exponents


def _share_kept(frequencies: Tensor, scaling: RopeScaling, config: ModelConfig) -> Tensor:
    """1 for pairs that turn often within the trained length, 0 for those to slow down fully."""
    trained = scaling.original_max_position_embeddings or config.context
    if scaling.rope_type == "llama3":
        low, high = scaling.low_freq_factor or 1.0, scaling.high_freq_factor or 4.0
        return ((frequencies * trained / math.tau - low) / (high - low)).clamp(0, 1)
    if scaling.rope_type == "yarn":
        pairs_per_nat = len(frequencies) / math.log(config.rope_theta or 0)
        fast, slow = (
            pairs_per_nat * math.log(trained / (turns * math.tau))
            for turns in (scaling.beta_fast or 32, scaling.beta_slow or 1)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), config.head_dim - 1)
        return 1 - ((torch.arange(len(frequencies)) - first) / max(last - first, 1e-3)).clamp(0, 1)
    return torch.zeros_like(frequencies)
