"""Translates between the decoder's parameters and the tensors that a family stores."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.model.config import ModelConfig
from tokenmill.model.families import family_of


@dataclass(frozen=True)
class _Placement:
    names: list[str]  # one, or one for each expert
    stacked: bool
    part: int  # of the `parts` parameters that are joined in one stored tensor
    parts: int
    transposed: bool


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
    stacked = "{expert}" in stored
    names = [
        f"{stored.format(layer=layer, expert=expert)}.{leaf}"
        for expert in range(config.experts if stacked else 1)
    ]
    transposed = family.transposed_blocks and layer is not None
    return _Placement(names, stacked, joined.index(module), len(joined), transposed)


def import_parameter(config: ModelConfig, parameter: str, read: Callable[[str], Tensor]) -> Tensor:
    place = _place(config, parameter)
    if place.stacked:
        return torch.stack([read(name) for name in place.names])
    tensor = read(place.names[0])
    return (tensor.t() if place.transposed else tensor).chunk(place.parts)[place.part]


def export_parameters(
    config: ModelConfig, parameters: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Holds a parameter back only until the others of its stored tensor have come."""
    waiting: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for parameter, tensor in parameters:
        place = _place(config, parameter)
        if place.stacked:
            yield from zip(place.names, tensor.unbind(), strict=True)
            continue
        name = place.names[0]
        waiting[name][place.part] = tensor
        if len(waiting[name]) == place.parts:
            joined = torch.cat([part for _, part in sorted(waiting.pop(name).items())])
            yield name, joined.t() if place.transposed else joined
