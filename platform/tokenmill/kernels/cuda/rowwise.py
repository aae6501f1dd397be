"""What torch would run as several launches. Inputs may be columns of a fused projection."""

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = tl.constexpr(1024)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    out, (rows, heads, head_dim) = x.new_empty(x.shape), x.shape
    padded = map(triton.next_power_of_2, (heads, head_dim // 2))
    _rotate[(rows,)](out, x, x.stride(0), rotation, heads, head_dim // 2, *padded)
    return out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out, (rows, width) = gate.new_empty(gate.shape), gate.shape
    grid = rows, triton.cdiv(width, _COLUMNS.value)
    _swiglu[grid](out, gate, up, gate.stride(0), up.stride(0), width)
    return out


@triton.jit
def _rotate(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    turns: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    PAIRS_PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    head, pair = tl.arange(0, HEADS_PADDED)[:, None], tl.arange(0, PAIRS_PADDED)[None, :]
    at, live = head * 2 * PAIRS + pair, (head < HEADS) & (pair < PAIRS)
    cos = tl.load(turns + 2 * row * PAIRS + pair, pair < PAIRS)
    sin = tl.load(turns + (2 * row + 1) * PAIRS + pair, pair < PAIRS)
    source, target = x + row * stride + at, out + row * HEADS * 2 * PAIRS + at
    low, high = tl.load(source, live), tl.load(source + PAIRS, live)
    tl.store(target, low * cos - high * sin, live)
    tl.store(target + PAIRS, high * cos + low * sin, live)


@triton.jit
def _swiglu(
    out: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    x = tl.load(gate + row * gate_stride + column, column < WIDTH).to(tl.float32)
    gated = x * tl.sigmoid(x) * tl.load(up + row * up_stride + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, gated, column < WIDTH)
