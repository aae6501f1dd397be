"""Linear layers and embeddings, over weights packed into panels."""

from tokenmill.kernels.cpu.program import Share, portion
from tokenmill.kernels.cpu.rowwise import magnitudes
from tokenmill.kernels.cpu.tile import TILE_ROWS, multiply
from tokenmill.kernels.cpu.vector import LANES, Array, as_float, kernel, load, splat, store, total

_ROW_BLOCK = 128  # the inputs that stay in cache while the panels pass
_PREFETCH_BYTES = 4096


@kernel
def quantize(share: Share, out: Array, scales: Array, x: Array, largest_weight: int) -> None:
    """Each row as int16, as finely as an int32 sum of its products with the weights allows."""
    width = out.shape[1]
    sum_limit = 2**31 // largest_weight - width  # rounding adds up to half a step to each input
    for row in portion(share, share.rows):
        peak, sum_ = magnitudes(x[row])
        step = max(1.001 * sum_ / sum_limit, peak / 32767, 1e-30)
        scales[row] = step
        for i in range(0, width, LANES):
            store(out[row], i, load(x[row], i) * (1 / step))


@kernel
def look_up(share: Share, out: Array, ids: Array, weights: Array, scales: Array) -> None:
    """Rows of a matrix of floats or int8, so that a tied head and embedding are held once."""
    per_line = weights.shape[3] // LANES
    for row in portion(share, share.rows):
        panel, column = divmod(ids[row], LANES)
        for i in range(out.shape[1]):
            line, within = (i, 0) if per_line == 1 else (i >> 1, i & 1)
            stored = weights[0, panel, line, column * per_line + within]
            out[row, i] = as_float(stored) * scales[0, panel, column]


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
                scale = load(scales[group, panel], 0)
                bias = load(biases[panel], 0) if len(biases) else splat(0)
                for first in range(block, min(block + _ROW_BLOCK, end), TILE_ROWS):
                    last = min(first + TILE_ROWS, end)
                    multiply(tile, x[first:last], weights[group, panel], False, _PREFETCH_BYTES)
                    for row in range(first, last):
                        at = start + row * stride
                        result = load(tile[row - first], 0) * x_scales[row] * scale + bias
                        store(out[at : at + columns], 0, result)


@kernel
def add_low_rank(share: Share, y: Array, x: Array, downs: Array, ups: Array, slots: Array) -> None:
    """Each row pays only for its own adapter."""
    for row in portion(share, share.rows):
        own = slots[row] - 1
        for rank in range(downs.shape[1] if own >= 0 else 0):
            down, up, sums = downs[own, rank], ups[own, rank], splat(0)
            for i in range(0, x.shape[1], LANES):
                sums += load(x[row], i) * load(down, i)
            inner = total(sums)
            for i in range(0, y.shape[1], LANES):
                store(y[row], i, load(y[row], i) + load(up, i) * inner)
