"""Lays weights out as panels of LANES outputs, in the order that the register tile reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.cpu.vector import LANES
from tokenmill.kernels.rounding import GROUP, Quantization, Rounded, round_weights


class Panels(NamedTuple):
    """Matrices with the same inputs, fused. A dense layer is one group; experts are several.

    A line of a panel is one of these:
    - floats: one input of each output;
    - int8: two neighbouring inputs of each output;
    - uint8, for int4: each output's step, then GROUP inputs, four to a 16-bit word.
    """

    weights: Tensor  # [groups, panels, lines, line]
    scales: Tensor  # [groups, panels, LANES]
    biases: Tensor  # [panels, LANES], or no rows


def pack(
    matrices: Sequence[Tensor], biases: Sequence[Tensor], quantize: Quantization | None
) -> Panels:
    """Each matrix is [outputs, inputs] or a stack of them, and begins a new panel."""
    padded = [F.pad(matrix, (0, 0, 0, -matrix.shape[-2] % LANES)) for matrix in matrices]
    fused = torch.cat(padded, -2) if len(padded) > 1 else padded[0]
    panels, rows = fused.shape[-2] // LANES, fused.flatten(0, -2)
    if quantize:
        rounded = round_weights(rows, quantize)
        lines, scales = _integer_lines(rounded), rounded.scales
    else:
        lines, scales = _side_by_side(rows), torch.ones(len(rows))
    offsets = [F.pad(bias.float(), (0, -len(bias) % LANES)) for bias in biases]
    return Panels(
        lines.unflatten(0, (-1, panels)),
        scales.view(-1, panels, LANES),
        torch.cat([torch.empty(0), *offsets]).view(-1, LANES),
    )


def _side_by_side(rows: Tensor) -> Tensor:
    """[outputs, lines] as [panels, lines, LANES]."""
    return rows.unflatten(0, (-1, LANES)).mT


def _integer_lines(rounded: Rounded) -> Tensor:
    levels, steps, _ = rounded
    if not steps.numel():
        return _side_by_side(levels.view(torch.int16)).contiguous().view(torch.int8)
    # Of eight inputs, the even ones fill one word and the odd ones its neighbour.
    a, b, c, d = (levels.unflatten(1, (-1, 4, 2)).short() & 15).unbind(2)
    word_pairs = (a << 12 | b << 8 | c << 4 | d).flatten(1).view(torch.int32)
    words = _side_by_side(word_pairs).contiguous().view(torch.int8).unflatten(1, (-1, GROUP // 8))
    return torch.cat([_side_by_side(steps), words.flatten(2)], 2).view(torch.uint8)


def destinations(widths: Sequence[int], rows: int) -> Tensor:
    """(start, stride, columns) of each panel, in a buffer that holds one output after another."""
    table, start = [], 0
    for width in widths:
        table += [(start + at, width, min(LANES, width - at)) for at in range(0, width, LANES)]
        start += rows * width
    return torch.tensor(table)
