"""Linear layers: weights packed into panels of LANES outputs, as floats or as int8."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.cpu.program import Share, portion
from tokenmill.kernels.cpu.tile import TILE_ROWS, multiply
from tokenmill.kernels.cpu.vector import (
    LANES,
    Array,
    kernel,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
)

_ROW_BLOCK = 128  # the inputs that stay in cache while the panels pass


class Panels(NamedTuple):
    """Matrices with the same inputs, fused. A dense layer is one group; experts are several."""

    weights: Tensor  # [groups, panels, inputs, LANES], or int8 [.., inputs / 2, 2 * LANES]
    scales: Tensor  # [groups, panels, LANES]
    biases: Tensor  # [panels, LANES]


def pack(matrices: Sequence[Tensor], biases: Sequence[Tensor | None], int8: bool) -> Panels:
    """Each matrix is [groups, outputs, inputs], and begins a new panel."""
    fused = torch.cat(
        [F.pad(matrix, (0, 0, 0, -matrix.shape[1] % LANES)) for matrix in matrices], 1
    )
    groups, outputs, _ = fused.shape
    scales = torch.ones(groups, outputs)
    if int8:
        fused = F.pad(fused.float(), (0, fused.shape[2] % 2))
        scales = (fused.abs().amax(-1) / 127).clamp(min=1e-30)
        # Two neighbouring inputs move together, so they are transposed as one 16-bit word.
        fused = fused.div_(scales[..., None]).round_().to(torch.int8).view(torch.int16)
    weights = fused.unflatten(1, (-1, LANES)).transpose(2, 3).contiguous()
    offsets = [
        F.pad(torch.zeros(size) if bias is None else bias.float(), (0, -size % LANES))
        for bias, size in zip(biases, (matrix.shape[1] for matrix in matrices), strict=True)
    ]
    return Panels(
        weights.view(torch.int8) if int8 else weights,
        scales.view(groups, -1, LANES),
        torch.cat(offsets).view(-1, LANES),
    )


def destinations(widths: Sequence[int], rows: int) -> Tensor:
    """(start, stride, columns) of each panel, in a buffer that holds one output after another."""
    table, start = [], 0
    for width in widths:
        table += [(start + at, width, min(LANES, width - at)) for at in range(0, width, LANES)]
        start += rows * width
    return torch.tensor(table)


@kernel
def quantize(share: Share, out: Array, scales: Array, x: Array) -> None:
    """Each row as int16, as finely as an int32 sum of its products with int8 allows."""
    width = x.shape[1]
    sum_limit = 2**31 // 127 - width  # rounding adds up to half a step to each input
    for row in portion(share, share.rows):
        peaks, sums = splat(0), splat(0)
        for i in range(0, width, LANES):
            size = maximum(load(x[row], i), 0 - load(x[row], i))
            peaks, sums = maximum(peaks, size), sums + size
        step = max(1.001 * total(sums) / sum_limit, largest(peaks) / 32767, 1e-30)
        scales[row] = step
        for i in range(0, width, LANES):
            store(out[row], i, load(x[row], i) * (1 / step))


@kernel
def linear(
    share: Share,
    out: Array,
    places: Array,
    x: Array,
    x_scales: Array,
    bounds: Array,
    weights: Array,
    scales: Array,
    biases: Array,
    scratch: Array,
) -> None:
    """Rows bounds[g] to bounds[g + 1] of `x` are multiplied by the weights of group g."""
    tile = scratch[share.piece]
    for group in range(len(weights)):
        end = min(bounds[group + 1], share.rows)
        for block in range(bounds[group], end, _ROW_BLOCK):
            for panel in portion(share, len(places)):
                start, stride, columns = places[panel, 0], places[panel, 1], places[panel, 2]
                scale, bias = load(scales[group, panel], 0), load(biases[panel], 0)
                for first in range(block, min(block + _ROW_BLOCK, end), TILE_ROWS):
                    last = min(first + TILE_ROWS, end)
                    multiply(tile, x[first:last], weights[group, panel], False)
                    for row in range(first, last):
                        at = start + row * stride
                        result = load(tile[row - first], 0) * x_scales[row] * scale + bias
                        store(out[at : at + columns], 0, result)
