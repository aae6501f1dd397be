"""Products with rounded weights, and with stacks of experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.rounding import GROUP, Quantization, round_weights


class Matrices(NamedTuple):
    """Matrices with the same inputs, fused. A dense layer is one group; experts are several."""

    weights: Tensor  # [groups, outputs, inputs]; with int4, two neighbouring inputs to a byte
    steps: Tensor | None  # for int4
    scales: Tensor | None  # [groups, outputs], unless the weights are floats


def pack(
    matrices: Sequence[Tensor], quantize: Quantization | None, device: torch.device
) -> Matrices:
    fused = torch.cat(list(matrices), -2)
    fused = fused.view(-1, *fused.shape[-2:])
    if quantize is None:
        return Matrices(fused.to(device), None, None)
    levels, steps, scales = (
        part.unflatten(0, fused.shape[:2])
        for part in round_weights(fused.flatten(0, 1), quantize, device)
    )
    if quantize == "int8":
        return Matrices(levels, None, scales)
    return Matrices(levels[..., 1::2] << 4 | levels[..., ::2] & 15, steps, scales)


def linear(x: Tensor, matrices: Matrices, ends: Tensor | None = None) -> Tensor:
    """The rows of `x` up to ends[g] are multiplied by group g."""
    weights, (rows, inputs) = matrices.weights, x.shape
    groups, outputs, stored = weights.shape
    if ends is None and weights.is_floating_point():
        return F.linear(x, weights[0].to(x.dtype))
    out = x.new_empty(rows, outputs)
    # With few rows the weights' traffic is all that counts, and narrow tiles spread it widely.
    height, width, depth = (16, 32, 256) if rows <= 16 * groups else (64, 128, 64)
    tiles = min(triton.cdiv(rows, height) + groups - 1, rows)
    shape = outputs, inputs, stored, groups, triton.next_power_of_2(groups), GROUP
    _product[tiles, triton.cdiv(outputs, width)](
        out, x.contiguous(), *matrices, ends, rows, *shape, height, width, depth * 2 // x.itemsize
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _product(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    steps: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STORED: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_PADDED: tl.constexpr,
    STEP_INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    if ends is None:
        group, first, end = 0, tile * HEIGHT, rows
    else:
        group, first, end = _find_tile(tile, ends, GROUPS, GROUPS_PADDED, HEIGHT)
    if first >= end:
        return
    row = (first + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    channel = (group * OUTPUTS + tl.minimum(column, OUTPUTS - 1)).to(tl.int64)

    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        at = start + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x + row * INPUTS + at, (row < end) & (at < INPUTS), 0.0)
        if steps is None:
            factors = tl.load(weights + channel[:, None] * STORED + at, at < STORED, 0)
        else:
            factors = _unpack(weights, steps, channel, start, STORED, STEP_INPUTS, WIDTH, DEPTH)
        sums = tl.dot(inputs, tl.trans(factors.to(inputs.dtype)), sums, input_precision="ieee")
    if scales is not None:
        sums *= tl.load(scales + channel)[None, :]
    live = (row < end) & (column < OUTPUTS)[None, :]
    tl.store(out + row * OUTPUTS + column[None, :], sums, live)


@triton.jit
def _find_tile(
    tile: tl.tensor,
    ends: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tl.tuple:
    """Its group, first row and the group's end. All are 0 for a tile that no group needs."""
    group = tl.arange(0, PADDED)
    end = tl.load(ends + group, group < GROUPS, 0)
    start = tl.load(ends + group - 1, (group > 0) & (group < GROUPS), 0)
    tiles = tl.cdiv(end - start, HEIGHT)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(mine * group), tl.sum(mine * (start + within * HEIGHT)), tl.sum(mine * end)


@triton.jit
def _unpack(
    weights: tl.tensor,
    steps: tl.tensor,
    channel: tl.tensor,
    start: tl.tensor,
    STORED: tl.constexpr,
    STEP_INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    byte = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
    pairs = tl.load(weights + channel[:, None] * STORED + byte, byte < STORED, 0).to(tl.int32)
    levels = tl.interleave(((pairs & 15) ^ 8) - 8, pairs >> 4)
    count = 2 * STORED // STEP_INPUTS
    index = start // STEP_INPUTS + tl.arange(0, DEPTH // STEP_INPUTS)[None, :]
    step = tl.load(steps + channel[:, None] * count + index, index < count, 0).to(tl.int32)
    grouped = tl.reshape(levels, (WIDTH, DEPTH // STEP_INPUTS, STEP_INPUTS))
    return tl.reshape(grouped * step[:, :, None], (WIDTH, DEPTH))
