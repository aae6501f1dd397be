"""Rounds weights and cached keys to few bits. Each device lays the result out in its own way."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Quantization = Literal["int8", "int4"]

GROUP = 16  # the inputs that share a step
LARGEST_INTEGER = {"int8": 127, "int4": 8 * 127}
# Where a group's extreme value may land. Past 8 it is clipped, which buys the others finer steps.
_EXTREME_LEVELS = (7.0, 7.5, 8.0, 8.5)
_SLICE_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 24}


class Rounded(NamedTuple):
    """weight = level * step * scale. The first two are integers, so sums of products are exact."""

    levels: Tensor  # int8 [rows, inputs]; from -8 to 7 if there are steps
    steps: Tensor  # int8 [rows, inputs / GROUP] for int4, and [rows, 0] for int8
    scales: Tensor  # fp32 [rows]

    def restored(self) -> Tensor:
        steps = self.steps.repeat_interleave(GROUP, 1) if self.steps.numel() else 1
        return self.levels.float() * steps * self.scales[:, None]


def table_quantization(weights: Quantization | None) -> Quantization | None:
    """For embeddings and the head, where four bits would cost too much."""
    return "int8" if weights else None


def round_to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Levels, and a scale for each vector along the last axis."""
    x = x.float()
    scales = (x.abs().amax(-1) / 127).clamp(min=1e-30)
    return (x / scales[..., None]).round_().to(torch.int8), scales


def round_weights(
    matrix: Tensor, kind: Quantization, device: torch.device | None = None
) -> Rounded:
    """A slice at a time, on `device`. The inputs are padded with zeros to whole groups."""
    device = device or matrix.device
    rows = max(_SLICE_ELEMENTS[device.type] // matrix.shape[1], 1)
    parts = [_round_slice(part.to(device), kind) for part in matrix.split(rows)]
    return Rounded(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _round_slice(matrix: Tensor, kind: Quantization) -> Rounded:
    matrix = F.pad(matrix.float(), (0, -matrix.shape[1] % GROUP))
    if kind == "int8":
        levels, scales = round_to_int8(matrix)
        return Rounded(levels, levels[:, :0], scales)

    scales = (matrix.abs().amax(1) / (min(_EXTREME_LEVELS) * 127)).clamp(min=1e-30)
    # [rows, GROUP, groups]: torch reduces a short last axis slowly.
    groups = (matrix / scales[:, None]).unflatten(1, (-1, GROUP)).mT.contiguous()
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    extreme = high.where(high > -low, low)

    def levels_for(steps: Tensor) -> Tensor:
        return (groups / steps).round_().clamp_(-8, 7)

    best, least = torch.ones_like(extreme), torch.full_like(extreme, torch.inf)
    for level in _EXTREME_LEVELS:
        # The sign sends the extreme to the negative side, which has one level more.
        steps = (extreme.abs() / level).round_().clamp_(min=1).copysign_(-extreme)
        error = levels_for(steps).mul_(steps).sub_(groups).square_().sum(1, keepdim=True)
        best, least = steps.where(error < least, best), error.minimum(least)
    return Rounded(levels_for(best).to(torch.int8).mT.flatten(1), best[:, 0].to(torch.int8), scales)
