"""Which parameters a run has, which of them it trains, and how each starts."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmill.artifacts import fingerprint
from tokenmill.checkpoint.adapter_weights import merged
from tokenmill.checkpoint.load import read_parameters, read_value_head
from tokenmill.model.config import ModelConfig
from tokenmill.model.decoder import Decoder, empty_decoder
from tokenmill.model.lora import DOWN, UP, adaptable_layers, after_projections, factors_in
from tokenmill.training.plan import Plan

_ADDED = DOWN, UP, "value_head.weight"

Role = Literal["hidden", "embedding", "head"]


def role_of(name: str, ndim: int, model: ModelConfig) -> Role:
    """Routers, gains and biases go with the head. So does an embedding that is also the head."""
    if "embedding" in name and not model.tie_head:
        return "embedding"
    return "hidden" if name.startswith("blocks") and ndim > 1 and "router" not in name else "head"


def is_expert(name: str) -> bool:
    return name.endswith((".gate", ".up", ".down"))


def with_additions(decoder: Decoder, plan: Plan) -> Decoder:
    """Adds a run's adapters and value head, and freezes what it does not train."""
    device = decoder.final_norm.weight.device
    if lora := plan.lora:
        decoder.requires_grad_(False)
        for name, layer in adaptable_layers(decoder):
            if name.endswith(tuple(lora.targets)):
                shapes = (lora.rank, layer.in_features), (layer.out_features, lora.rank)
                for key, shape in zip((DOWN, UP), shapes, strict=True):
                    layer.register_parameter(key, nn.Parameter(torch.empty(shape, device=device)))

        def adapt(y: Tensor, x: Tensor, layer: Any) -> Tensor:
            if not hasattr(layer, DOWN):
                return y
            return y + F.linear(
                F.linear(x, layer.lora_down) * (lora.alpha / lora.rank), layer.lora_up
            )

        after_projections(decoder, adapt)
    if plan.train.objective in ("reward", "ppo"):
        decoder.value_head = nn.Linear(plan.model.width, 1, bias=False, device=device)
    if plan.train.objective == "reward" and not plan.model.tie_head:
        decoder.head.requires_grad_(False)
    return decoder


def planned_parameters(plan: Plan) -> dict[str, nn.Parameter]:
    """With their shapes and no memory."""
    return dict(with_additions(empty_decoder(plan.model), plan).named_parameters())


def starting_parameters(plan: Plan) -> Iterator[tuple[str, Tensor]]:
    """Seeded by name. New blocks and adapters start as the identity, and new heads at zero."""
    given = _given_parameters(plan)
    for name, parameter in planned_parameters(plan).items():
        if plan.init and not name.endswith(_ADDED):
            yield next(given)
        elif (
            name == "value_head.weight" and (head := read_value_head(plan.open_init())) is not None
        ):
            yield name, head
        elif parameter.ndim == 1:
            yield name, torch.ones(parameter.shape)
        elif re.search(rf"(\.output|\.down|head|{UP})(\.weight)?$", name):
            yield name, torch.zeros(parameter.shape)
        else:
            seed = int(fingerprint(plan.train.seed, name)[:8], 16)
            is_embedding = role_of(name, parameter.ndim, plan.model) == "embedding"
            deviation = 1 if is_embedding else parameter.shape[-1] ** -0.5
            noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed))
            yield name, noise.mul_(deviation)


def frozen_parameters(plan: Plan) -> Iterator[tuple[str, Tensor]]:
    frozen = {name for name, own in planned_parameters(plan).items() if not own.requires_grad}
    return (named for named in (_given_parameters(plan) if frozen else ()) if named[0] in frozen)


def whole_model(
    plan: Plan, trained: Iterable[tuple[str, Tensor]], beside: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """The stock model's parameters, with any adapter merged. Copies of ours alone go `beside`."""
    for name, tensor in trained:
        if name.endswith(_ADDED):
            beside[name] = tensor.to("cpu", copy=True)
        else:
            yield name, tensor
    scale = plan.lora.alpha / plan.lora.rank if plan.lora else 0
    yield from merged(frozen_parameters(plan), factors_in(beside), scale)


def _given_parameters(plan: Plan) -> Iterator[tuple[str, Tensor]]:
    yield from read_parameters(plan.open_init())
