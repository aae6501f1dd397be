"""Translates between the decoder's parameters and the tensors that a family stores."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.model.config import ModelConfig
from tokenmill.model.families import family_of

Stack = Callable[[list[Tensor]], Tensor]


@dataclass(frozen=True)
class _Placement:
    name: str  # with "{expert}" in it, for a stack of experts
    part: int  # of the `parts` parameters that are joined in one stored tensor
    parts: int
    transposed: bool

    def expert_names(self, config: ModelConfig) -> list[str]:
        experts = range(config.experts if "{expert}" in self.name else 0)
        return [self.name.format(expert=expert) for expert in experts]


def _place(config: ModelConfig, parameter: str) -> _Placement:
    family = family_of(config)
    pieces = parameter.split(".")
    leaf = pieces.pop() if pieces[-1] in ("weight", "bias") else "weight"
    layer = None
    if pieces[0] == "blocks":
        layer, pieces[1] = pieces[1], "{layer}"
    module = ".".join(pieces)
    stored = family.modules[module]
    joined = [ours for ours, theirs in family.modules.items() if theirs == stored]
    name = f"{stored.replace('{layer}', str(layer))}.{leaf}"
    transposed = family.transposed_blocks and layer is not None
    return _Placement(name, joined.index(module), len(joined), transposed)


def stored_layer(config: ModelConfig, layer: str) -> tuple[str, int, int]:
    """The stored module that holds a layer, and which of how many parts of it that is."""
    place = _place(config, f"{layer}.weight")
    return place.name.removesuffix(".weight"), place.part, place.parts


def import_parameter(
    config: ModelConfig, parameter: str, read: Callable[[str], Tensor], stack: Stack = torch.stack
) -> Tensor:
    place = _place(config, parameter)
    if experts := place.expert_names(config):
        return stack([read(name) for name in experts])
    tensor = read(place.name)
    return (tensor.t() if place.transposed else tensor).chunk(place.parts)[place.part]


def export_parameters(
    config: ModelConfig, parameters: Iterable[tuple[str, Tensor]], as_stored: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """Holds a parameter back only until the others of its stored tensor have come.

    Unless `as_stored`, experts stay stacked and no matrix is transposed.
    """
    waiting: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for parameter, tensor in parameters:
        place = _place(config, parameter)
        if as_stored and (experts := place.expert_names(config)):
            yield from zip(experts, tensor.unbind(), strict=True)
            continue
        name = place.name
        waiting[name][place.part] = tensor
        if len(waiting[name]) == place.parts:
            joined = torch.cat([part for _, part in sorted(waiting.pop(name).items())])
            yield name, joined.t() if as_stored and place.transposed else joined
