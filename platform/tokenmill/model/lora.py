"""Low-rank adapters: a layer's output gains `up @ down @ x`."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenmill.model.config import ModelConfig
from tokenmill.model.decoder import Decoder, empty_decoder

DOWN, UP = "lora_down", "lora_up"  # the parameters that training adds to a layer


class LowRank(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]

    def merged_into(self, weight: Tensor, scale: float = 1) -> Tensor:
        down, up = (factor.to(weight.device, torch.float32) for factor in self)
        return torch.addmm(weight.float(), up, down, alpha=scale)


def factors_in(parameters: Mapping[str, Tensor]) -> dict[str, LowRank]:
    layers = (name.removesuffix(f".{DOWN}") for name in parameters if name.endswith(DOWN))
    return {n: LowRank(parameters[f"{n}.{DOWN}"], parameters[f"{n}.{UP}"]) for n in layers}


def adaptable_layers(decoder: Decoder) -> Iterator[tuple[str, nn.Linear]]:
    """Those of the blocks, but for routers. Experts are not layers."""
    for name, layer in decoder.blocks.named_modules(prefix="blocks"):
        if isinstance(layer, nn.Linear) and not name.endswith("router"):
            yield name, layer


def layer_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """(outputs, inputs) of each adaptable layer."""
    layers = adaptable_layers(empty_decoder(config))
    return {name: (layer.out_features, layer.in_features) for name, layer in layers}


def after_projections(decoder: Decoder, change: Callable[[Tensor, Tensor, Any], Tensor]) -> None:
    """From now on, each layer's output is `change(output, input, layer)`."""
    kernels: Any = decoder.kernels
    # Of a copy, or the kernels would refer to themselves, and keep their weights when dropped.
    project = copy.copy(kernels).project

    def changed(x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        return [change(y, x, layer) for y, layer in zip(project(x, *layers), layers, strict=True)]

    kernels.project = changed


@dataclass
class AdapterBank:
    """Several adapters over one decoder. Each token names its own, or 0 for none."""

    slots: Tensor | None = None  # [T], set before each call of the decoder

    def install(self, decoder: Decoder, adapters: Sequence[dict[str, LowRank]]) -> None:
        stacks = {
            layer: _stacked([adapter.get(name) for adapter in adapters], layer)
            for name, layer in adaptable_layers(decoder)
            if any(name in adapter for adapter in adapters)
        }
        add_low_rank = copy.copy(decoder.kernels).add_low_rank

        def adapt(y: Tensor, x: Tensor, layer: nn.Linear) -> Tensor:
            assert self.slots is not None
            return add_low_rank(y, x, *stacks[layer], self.slots) if layer in stacks else y

        after_projections(decoder, adapt)
        vars(decoder)["adapter_bank"] = self


def _stacked(factors: Sequence[LowRank | None], layer: nn.Linear) -> tuple[Tensor, Tensor]:
    """[adapters, rank, inputs] and [adapters, rank, outputs], with zeros up to the highest rank."""
    rank = max(len(own.down) for own in factors if own)
    downs, ups = (
        torch.zeros(len(factors), rank, n) for n in (layer.in_features, layer.out_features)
    )
    for number, own in enumerate(factors):
        if own:
            downs[number, : len(own.down)], ups[number, : len(own.down)] = own.down, own.up.T
    return downs, ups
