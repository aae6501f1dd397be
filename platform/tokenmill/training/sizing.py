"""The size dial: a shape from one number, and a budget, batch and rates from a shape."""

import math
import sys
from typing import Any, NamedTuple

from tokenmill.model.config import ModelConfig
from tokenmill.training.config import ON_POLICY, ModelSection, TrainSection

TOKENS_PER_PARAMETER = 20
_TUNING_RATES = {"sft": 0.06, "reward": 0.03, "dpo": 0.006, "ppo": 0.006, "grpo": 0.006}
_LORA_FACTOR = 10
_LONGEST_EXAMPLE = 8192  # so that one stray document does not size every micro-batch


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


class Examples(NamedTuple):
    """What sizing needs to know of chats, pairs or prompts."""

    number: int
    longest: int  # tokens, with any reply that is drawn
    tokens: float  # of one on average, with all its answers


def derive_tuning(
    train: TrainSection, model: ModelConfig, examples: Examples, lora: bool
) -> TrainSection:
    """Rates fall with width, from about 1e-4 for SFT at 135M parameters to 1.5e-5 at 7B."""
    objective = train.objective
    batch_size = train.batch_size or (
        8 if objective == "grpo" else 32 if objective == "ppo" else 16
    )
    epochs = train.epochs or (2 if objective == "sft" else 1)
    steps = train.steps or math.ceil(epochs * examples.number / batch_size)
    usual = _TUNING_RATES[objective] * (_LORA_FACTOR if lora else 1) / model.width
    muon = train.optimizer == "muon" and "optimizer" in train.model_fields_set
    rate = train.learning_rate or (1e-3 if muon else usual)
    return train.with_defaults(
        sequence_length=min(
            examples.longest,
            model.context,
            sys.maxsize if objective in ON_POLICY else _LONGEST_EXAMPLE,
        ),
        batch_size=batch_size,
        steps=steps,
        optimizer="adamw",
        learning_rate=rate,
        embedding_rate=usual if muon else rate,
        head_rate=usual if muon else rate,
        warmup_steps=min(steps // 10, 20),
        group_size=8 if objective == "grpo" else 1,
        passes=2 if objective == "ppo" else 1,
        spike_factor=1e6,  # small batches and sparse rewards make norms swing, and clipping copes
        sample_prompts=[],
    )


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
