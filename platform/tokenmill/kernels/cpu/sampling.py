"""Draws tokens without sorting: top-k and top-p are each a floor, found by bisection."""

import numpy as np

from tokenmill.kernels.cpu.program import Share, portion
from tokenmill.kernels.cpu.rowwise import exponentiate, row_max
from tokenmill.kernels.cpu.vector import (
    LANES,
    Array,
    if_at_least,
    kernel,
    largest,
    load,
    load_or,
    splat,
    total,
)


@kernel
def sample(
    share: Share,
    tokens: Array,
    logits: Array,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    uniform: Array,
    scratch: Array,
) -> None:
    """`scratch` is as wide as the vocabulary, which may be narrower than the logits."""
    weights = scratch[share.piece]
    for row in portion(share, share.rows):
        own = logits[row, : len(weights)]
        if temperature[row] == 0:
            tokens[row] = _argmax(own)
            continue
        exponentiate(weights, own, 1 / temperature[row])
        floor = np.float32(0)
        if 0 < top_k[row] < len(weights):
            floor = _highest_floor(weights, floor, top_k[row], True)
        if top_p[row] < 1:
            wanted = top_p[row] * _kept(weights, floor, False)
            floor = _highest_floor(weights, floor, wanted, False)
        tokens[row] = _draw(weights, floor, uniform[row])


@kernel
def _argmax(x: Array) -> int:
    peak = row_max(x)
    for start in range(0, len(x), LANES):
        if largest(load_or(x, start, -np.inf)) == peak:
            for token in range(start, min(start + LANES, len(x))):
                if x[token] == peak:
                    return token
    return 0


@kernel
def _kept(weights: Array, floor: float, count: bool) -> float:
    """The number, or else the sum, of the weights that reach `floor`."""
    sums = splat(0)
    for i in range(0, len(weights), LANES):
        chunk = load_or(weights, i, -1.0)
        sums += if_at_least(chunk, floor, splat(1) if count else chunk)
    return total(sums)


@kernel
def _highest_floor(weights: Array, floor: float, wanted: float, count: bool) -> np.float32:
    """The highest floor that still keeps `wanted`. Positive floats order as their bits do."""
    low, high = np.float32(floor).view(np.int32), np.float32(1).view(np.int32) + 1
    while high - low > 1:
        middle = (low + high) // 2
        if _kept(weights, np.int32(middle).view(np.float32), count) >= wanted:
            low = middle
        else:
            high = middle
    return np.int32(low).view(np.float32)


@kernel
def _draw(weights: Array, floor: float, uniform: float) -> int:
    before = remaining = np.float64(uniform) * _kept(weights, floor, False)
    chosen = 0
    for start in range(0, len(weights), LANES):
        chunk = load(weights, start)
        mass = total(if_at_least(chunk, floor, chunk))
        if mass > 0:
            chosen, before = start, remaining
            remaining -= mass
            if remaining < 0:
                break
    # If rounding carried the draw past the end, it lands on the last token kept.
    for token in range(chosen, min(chosen + LANES, len(weights))):
        if weights[token] >= floor and weights[token] > 0:
            chosen = token
            before -= weights[token]
            if before < 0:
                break
    return chosen
