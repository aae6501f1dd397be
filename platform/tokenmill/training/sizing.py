"""The size dial: a shape from one number, and a budget, batch and rates from a shape."""

import math
from typing import Any

from tokenmill.model.config import ModelConfig
from tokenmill.training.config import ModelSection, TrainSection

TOKENS_PER_PARAMETER = 20


def _power_of_two(near: float, least: int, most: int) -> int:
    return min(max(2 ** round(math.log2(near)), least), most)


def default_sequence_length(width: int) -> int:
    return _power_of_two(width, 256, 4096)


def derive_shape(model: ModelSection, vocab_size: int, context: int | None) -> ModelConfig:
    width = model.width or 64 * model.size
    head_dim = model.head_dim or (128 if width >= 1024 else 64)
    if model.heads and not model.head_dim:
        head_dim = max(width // model.heads // 2 * 2, 2)
    heads = model.heads or max(width // head_dim, 1)
    kv_heads = model.kv_heads or heads // math.gcd(heads, 4 if heads >= 16 else 2)
    top_k = model.experts_per_token if model.experts else 0
    return ModelConfig(
        vocab_size=vocab_size,
        context=context or default_sequence_length(width),
        width=width,
        layers=model.layers or model.size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        # A token's experts together cost what the dense layer would.
        mlp_width=model.mlp_width or 32 * math.ceil(3 * width / (top_k or 1) / 32),
        tie_head=model.tie_head,
        qk_norm=model.qk_norm,
        rope_theta=model.rope_theta,
        rope_scaling=model.rope_scaling,
        experts=model.experts,
        experts_per_token=top_k,
        # With one expert a normalised weight is always 1, and the router would learn nothing.
        normalize_routing=top_k > 1,
    )


def derive_training(train: TrainSection, model: ModelConfig, pretrained: bool) -> TrainSection:
    budget = TOKENS_PER_PARAMETER * model.active_matmul_parameters
    length = train.sequence_length or min(default_sequence_length(model.width), model.context)
    batch_tokens = _power_of_two(math.sqrt(budget), 2048, 1 << 22)
    batch_size = train.batch_size or max(batch_tokens // length, 1)
    train = train.with_defaults(
        sequence_length=length,
        batch_size=batch_size,
        steps=math.ceil(budget / (batch_size * length)),
        optimizer="adamw" if pretrained else "muon",
    )
    return train.with_defaults(**_rates(train, model.width, pretrained))


def _rates(train: TrainSection, width: int, pretrained: bool) -> dict[str, Any]:
    muon = train.optimizer == "muon"
    if pretrained:
        # The rates for fresh weights would wipe out trained ones, whose scale we did not choose.
        rate = train.learning_rate or (1e-3 if muon else 1e-4)
        others = 1e-4 if muon else rate
        return {
            "learning_rate": rate,
            "embedding_rate": others,
            "head_rate": others,
            "warmup_steps": 20,
        }
    return {
        # Muon's step has a fixed spectral norm, so its rate carries across widths. Adam's grows.
        "learning_rate": 0.03 if muon else 0.5 / width,
        "embedding_rate": 0.3 * math.sqrt(256 / width),
        "head_rate": 2 / width,
        "warmup_steps": 10 if muon else 20,
    }
