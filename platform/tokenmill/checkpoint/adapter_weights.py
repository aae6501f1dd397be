"""Translates between our low-rank factors and the tensors that PEFT stores."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tokenmill.checkpoint.adapters import AdapterFolder
from tokenmill.checkpoint.load import StoredTensors
from tokenmill.errors import UserError
from tokenmill.model.config import ModelConfig
from tokenmill.model.families import family_of
from tokenmill.model.lora import LowRank, layer_shapes
from tokenmill.model.weight_names import stored_layer

STEM = "adapter_model"


def _names(module: str) -> list[str]:
    return [f"base_model.model.{module}.lora_{side}.weight" for side in "AB"]


def read_factors(adapter: AdapterFolder, config: ModelConfig) -> dict[str, LowRank]:
    """By layer, with the adapter's scale taken into `up`."""
    stored, factors = StoredTensors(adapter.location, STEM), {}
    unused = set(stored.files)
    for layer, (outputs, inputs) in layer_shapes(config).items():
        module, part, parts = stored_layer(config, layer)
        if (names := _names(module))[0] in stored.files:
            unused -= set(names)
            down, up = (stored[name].to(torch.float32, copy=True) for name in names)
            if (down.shape[1:], up.shape) != ((inputs,), (parts * outputs, len(down))):
                raise UserError(f"{adapter.source} is an adapter of a model with another shape")
            scale = _scale(adapter.settings, module, len(down))
            factors[layer] = LowRank(down, up.chunk(parts)[part] * scale)
    if unused or not factors:
        raise UserError(
            f"{adapter.source} has {min(unused, default='no tensors')}, and only a block's "
            "attention and dense MLP can be adapted. Check that it is an adapter of this model"
        )
    return factors


def _scale(settings: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(own, settings.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def as_peft(
    config: ModelConfig, factors: Mapping[str, LowRank], alpha: float, base: str
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Tensors and settings. Layers that a family stores joined become one of a higher rank."""
    rank, shapes = len(next(iter(factors.values())).down), layer_shapes(config)
    joined: dict[str, list[LowRank]] = defaultdict(list)
    for layer, (outputs, inputs) in shapes.items():
        nothing = LowRank(torch.empty(0, inputs), torch.empty(outputs, 0))
        joined[stored_layer(config, layer)[0]].append(factors.get(layer, nothing))
    tensors: dict[str, Tensor] = {}
    ranks = {}
    for module, parts in joined.items():
        if len(down := torch.cat([part.down for part in parts])):
            up = torch.block_diag(*(part.up for part in parts))
            tensors.update(zip(_names(module), (down, up), strict=True))
            ranks[re.sub(r".*\.\d+\.", "", module)] = len(down)
    higher = {module: own for module, own in ranks.items() if own != rank}
    return tensors, {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": higher,
        "alpha_pattern": {module: alpha * own / rank for module, own in higher.items()},
        "fan_in_fan_out": family_of(config).transposed_blocks,
    }


def merged(
    weights: Iterable[tuple[str, Tensor]], factors: Mapping[str, LowRank], scale: float = 1
) -> Iterator[tuple[str, Tensor]]:
    """Those that change come in fp32."""
    for name, weight in weights:
        own = factors.get(name.removesuffix(".weight"))
        yield name, own.merged_into(weight, scale) if own else weight
