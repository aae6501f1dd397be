"""Kernels that treat each row alone. Outputs come first."""

import math

import numpy as np

from tokenmill.kernels.cpu.program import Share, portion
from tokenmill.kernels.cpu.vector import (
    LANES,
    Array,
    exp,
    kernel,
    largest,
    load,
    load_or,
    maximum,
    splat,
    store,
    total,
)


@kernel
def gather(share: Share, out: Array, table: Array, ids: Array) -> None:
    for row in portion(share, share.rows):
        for i in range(0, out.shape[1], LANES):
            store(out[row], i, load(table[ids[row]], i))


@kernel
def add(share: Share, out: Array, a: Array, b: Array) -> None:
    for row in portion(share, share.rows):
        for i in range(0, out.shape[1], LANES):
            store(out[row], i, load(a[row], i) + load(b[row], i))


@kernel
def row_sum(x: Array) -> float:
    sums = splat(0)
    for i in range(0, len(x), LANES):
        sums += load(x, i)
    return total(sums)


@kernel
def row_max(x: Array) -> float:
    peaks = splat(-np.inf)
    for i in range(0, len(x), LANES):
        peaks = maximum(load_or(x, i, -np.inf), peaks)
    return largest(peaks)


@kernel
def magnitudes(x: Array) -> tuple[float, float]:
    """The largest absolute value, and the sum of them all."""
    peaks, sums = splat(0), splat(0)
    for i in range(0, len(x), LANES):
        size = maximum(load(x, i), 0 - load(x, i))
        peaks, sums = maximum(peaks, size), sums + size
    return largest(peaks), total(sums)


@kernel
def exponentiate(out: Array, x: Array, scale: float) -> float:
    """Softmax of `x * scale` before its division. Returns the divisor."""
    peak, sums = row_max(x), splat(0)
    for i in range(0, len(x), LANES):
        weights = exp((load_or(x, i, -np.inf) - peak) * scale)
        store(out, i, weights)
        sums += weights
    return total(sums)


@kernel
def normalize(
    share: Share, out: Array, x: Array, weight: Array, bias: Array, eps: float, center: int
) -> None:
    """RMSNorm, or LayerNorm when told to `center`."""
    width = x.shape[1]
    for row in portion(share, share.rows):
        mean = row_sum(x[row]) / width if center else 0.0
        squares = splat(0)
        for i in range(0, width, LANES):
            deviation = load_or(x[row], i, mean) - mean
            squares += deviation * deviation
        scale = 1 / math.sqrt(total(squares) / width + eps)
        for i in range(0, width, LANES):
            scaled = (load(x[row], i) - mean) * scale * load(weight, i)
            store(out[row], i, scaled + load(bias, i) if center else scaled)


@kernel
def rotation(share: Share, out: Array, positions: Array, frequencies: Array, gain: float) -> None:
    for row in portion(share, share.rows):
        for pair in range(len(frequencies)):
            angle = np.float32(positions[row]) * frequencies[pair]
            out[row, 0, pair], out[row, 1, pair] = math.cos(angle) * gain, math.sin(angle) * gain


@kernel
def rotate(share: Share, out: Array, x: Array, turns: Array) -> None:
    """`x` and `out` are [T, heads, 2, head_dim / 2]."""
    for row in portion(share, share.rows):
        for i in range(0, x.shape[3], LANES):
            cos, sin = load(turns[row, 0], i), load(turns[row, 1], i)
            for head in range(x.shape[1]):
                low, high = load(x[row, head, 0], i), load(x[row, head, 1], i)
                store(out[row, head, 0], i, low * cos - high * sin)
                store(out[row, head, 1], i, high * cos + low * sin)


@kernel
def swiglu(share: Share, out: Array, gate: Array, up: Array) -> None:
    for row in portion(share, share.rows):
        for i in range(0, out.shape[1], LANES):
            x = load(gate[row], i)
            store(out[row], i, x / (1 + exp(0 - x)) * load(up[row], i))


@kernel
def gelu(share: Share, out: Array, inputs: Array) -> None:
    for row in portion(share, share.rows):
        for i in range(0, out.shape[1], LANES):
            x = load(inputs[row], i)
            # (1 + tanh(z)) / 2 is the logistic function of 2z.
            z = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
            store(out[row], i, x / (1 + exp(-2 * z)))
