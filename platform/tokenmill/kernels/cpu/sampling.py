"""Draws tokens without sorting: top-k and top-p are each a floor, found by bisection."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from tokenmill.kernels.cpu.program import Share, portion
from tokenmill.kernels.cpu.rowwise import exponentiate, row_max
from tokenmill.kernels.cpu.vector import (
    FLOATS,
    I32,
    I64,
    LANES,
    VECTOR,
    Array,
    broadcast,
    if_at_least,
    indices,
    kernel,
    lane,
    largest,
    load,
    load_or,
    repeated,
    splat,
    total,
)
from tokenmill.kernels.interface import NOISE_FACTORS, NOISE_SCALE


@kernel
def forbid(share: Share, logits: Array, rows: Array, allowed: Array) -> None:
    for index in portion(share, share.rows):
        own = logits[rows[index]]
        for word in range(allowed.shape[1]):
            bits, part = allowed[index, word], own[32 * word : 32 * word + 32]
            if bits != -1:
                for token in range(len(part)):
                    part[token] = part[token] if bits >> token & 1 else -np.inf


@kernel
def sample(
    share: Share,
    tokens: Array,
    logits: Array,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    min_p: Array,
    key: Array,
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
        tokens[row] = _race(weights, max(floor, min_p[row]), key[row])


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


@intrinsic
def _hashes(typing: Any, key: Any, start: Any) -> Any:
    """The noise bits of LANES tokens, as floats."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def word(value: Any) -> Any:
            return broadcast(builder, builder.trunc(value, I32))

        bits = builder.add(word(arguments[1]), indices(range(LANES)))
        for half in (arguments[0], builder.lshr(arguments[0], I64(32))):
            bits = builder.add(bits, word(half))
            for factor in NOISE_FACTORS:
                mixed = builder.xor(bits, builder.lshr(bits, repeated(16)))
                bits = builder.mul(mixed, repeated(factor))
        return builder.uitofp(bits, FLOATS)

    return VECTOR(types.int64, types.int64), generate


@kernel
def _race(weights: Array, floor: float, key: int) -> int:
    winner, fastest = 0, 0.0
    for start in range(0, len(weights), LANES):
        chunk = load(weights, start)
        kept, noise = if_at_least(chunk, floor, chunk), (_hashes(key, start) + 0.5) * NOISE_SCALE
        # A time is never less than its noise, so few tokens need their logarithm taken.
        if largest(kept - noise * fastest) > 0:
            for index in range(LANES):
                speed = lane(kept, index) / -math.log1p(-lane(noise, index))
                if speed > fastest:
                    winner, fastest = start + index, speed
    return winner
