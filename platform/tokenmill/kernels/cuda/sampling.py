"""Draws tokens without sorting: top-k and top-p are each a floor, found by bisection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.interface import NOISE_FACTORS, NOISE_SCALE, Draws

_FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, NOISE_FACTORS)
_NOISE_SCALE = tl.constexpr(NOISE_SCALE)
_ABOVE_ONE = tl.constexpr(0x3F800001)  # the bits of the first float that no weight reaches


def sample(logits: Tensor, vocabulary: int, draws: Draws) -> Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    weights = logits.new_empty(len(logits), vocabulary, dtype=torch.float32)
    span = min(triton.next_power_of_2(vocabulary), 8192)
    _sample[(len(logits),)](
        tokens, logits, logits.stride(0), weights, *draws, vocabulary, span, num_warps=16
    )
    return tokens


@triton.jit
def _sample(
    tokens: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    weights: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    keys: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, weights = logits + row * stride, weights + row * SIZE
    peak, token = _largest(logits, SIZE, SPAN)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        for start in range(0, SIZE, SPAN):
            at = start + tl.arange(0, SPAN)
            gaps = tl.load(logits + at, at < SIZE, -float("inf")).to(tl.float32) - peak
            tl.store(weights + at, tl.exp(gaps / temperature), at < SIZE)
        tl.debug_barrier()
        floor, top_k, top_p = tl.zeros((), tl.float32), tl.load(top_ks + row), tl.load(top_ps + row)
        if (top_k > 0) & (top_k < SIZE):
            floor = _highest_floor(weights, floor, top_k.to(tl.float32), True, SIZE, SPAN)
        if top_p < 1:
            wanted = top_p * _kept(weights, floor, False, SIZE, SPAN)
            floor = _highest_floor(weights, floor, wanted, False, SIZE, SPAN)
        _race(weights, tl.maximum(floor, tl.load(min_ps + row)), tl.load(keys + row), SIZE, SPAN)
        tl.debug_barrier()
        peak, token = _largest(weights, SIZE, SPAN)
    tl.store(tokens + row, token)


@triton.jit
def _largest(x: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    peak, place = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.int32)
    for start in range(0, SIZE, SPAN):
        at = start + tl.arange(0, SPAN)
        part = tl.load(x + at, at < SIZE, -float("inf")).to(tl.float32)
        best, index = tl.max(part, 0, return_indices=True)
        place, peak = tl.where(best > peak, start + index, place), tl.maximum(best, peak)
    return peak, place


@triton.jit
def _kept(
    weights: tl.tensor,
    floor: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The number, or else the sum, of the weights that reach `floor`."""
    sums = tl.zeros((SPAN,), tl.float32)
    for start in range(0, SIZE, SPAN):
        at = start + tl.arange(0, SPAN)
        part = tl.load(weights + at, at < SIZE, -1.0)
        sums += tl.where(part >= floor, 1.0 if COUNT else part, 0.0)
    return tl.sum(sums)


@triton.jit
def _highest_floor(
    weights: tl.tensor,
    floor: tl.tensor,
    wanted: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The highest floor that still keeps `wanted`. Positive floats order as their bits do."""
    low, high = floor.to(tl.int32, bitcast=True), tl.full((), _ABOVE_ONE, tl.int32)
    while high - low > 1:
        middle = (low + high) // 2
        enough = _kept(weights, middle.to(tl.float32, bitcast=True), COUNT, SIZE, SPAN) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _race(
    weights: tl.tensor, floor: tl.tensor, key: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr
) -> None:
    """Replaces each weight with its token's speed."""
    for start in range(0, SIZE, SPAN):
        at = start + tl.arange(0, SPAN)
        bits = _mix(_mix(at.to(tl.uint32) + key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
        noise = (bits.to(tl.float32) + 0.5) * _NOISE_SCALE
        # log1p, which only libdevice has: 1 - noise would lose the small values that win.
        series = noise * (1 + noise * (1 / 2 + noise * (1 / 3 + noise / 4)))
        time = tl.where(noise < 0.03, series, -tl.log(1 - noise))
        part = tl.load(weights + at, at < SIZE, 0.0)
        tl.store(weights + at, tl.where(part >= floor, part / time, 0.0), at < SIZE)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_FACTOR
    return (bits ^ (bits >> 16)) * _SECOND_FACTOR
