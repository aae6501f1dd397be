"""Paged attention, laid out so that both of its products are register tiles.

Keys are [blocks, kv_heads, head_dim, BLOCK_TOKENS]. Values are [blocks, kv_heads, BLOCK_TOKENS,
head_dim], with head_dim padded to whole vectors. Scales are [blocks, kv_heads, 2, BLOCK_TOKENS].
"""

import math

import numpy as np

from tokenmill.kernels.cpu.program import Share, portion
from tokenmill.kernels.cpu.rowwise import exponentiate, magnitudes
from tokenmill.kernels.cpu.tile import TILE_ROWS, multiply
from tokenmill.kernels.cpu.vector import LANES, Array, kernel, load, store
from tokenmill.kernels.interface import BLOCK_TOKENS


@kernel
def write_pages(
    share: Share,
    key_pages: Array,
    value_pages: Array,
    scales: Array,
    keys: Array,
    values: Array,
    positions: Array,
    owners: Array,
    tables: Array,
) -> None:
    for row in portion(share, share.rows):
        block = tables[owners[row], positions[row] // BLOCK_TOKENS]
        slot = positions[row] % BLOCK_TOKENS
        for head in range(keys.shape[1]):
            # The key is rounded in the value's place, and moved from there to its column.
            place, scaled = value_pages[block, head, slot], len(scales) > 0
            key_scale = _write_rounded(place, keys[row, head], scaled)
            for channel in range(keys.shape[2]):
                key_pages[block, head, channel, slot] = place[channel]
            value_scale = _write_rounded(place, values[row, head], scaled)
            if scaled:
                scales[block, head, 0, slot], scales[block, head, 1, slot] = key_scale, value_scale


@kernel
def _write_rounded(out: Array, x: Array, scaled: bool) -> float:
    scale = max(magnitudes(x)[0] / 127, 1e-30) if scaled else 1.0
    for i in range(0, len(x), LANES):
        store(out, i, load(x, i) / scale)
    return scale


@kernel
def attend(
    share: Share,
    out: Array,
    queries: Array,
    key_pages: Array,
    value_pages: Array,
    scales: Array,
    positions: Array,
    owners: Array,
    tables: Array,
    tiles: Array,
    scores: Array,
) -> None:
    """The queries of a sequence that share a KV head are taken TILE_ROWS at a time."""
    kv_heads = key_pages.shape[1]
    group = queries.shape[1] // kv_heads
    start = task = 0
    for end in range(1, share.rows + 1):
        if end < share.rows and owners[end] == owners[start]:
            continue
        for head in range(kv_heads):
            for first in range(start * group, end * group, TILE_ROWS):
                if task % share.pieces == share.piece:
                    _attend_tile(
                        out,
                        queries,
                        key_pages,
                        value_pages,
                        scales,
                        positions,
                        tables[owners[start]],
                        head,
                        first,
                        tiles[share.piece, : min(TILE_ROWS, end * group - first)],
                        scores[share.piece],
                    )
                task += 1
        start = end


@kernel
def _attend_tile(
    out: Array,
    queries: Array,
    key_pages: Array,
    value_pages: Array,
    scales: Array,
    positions: Array,
    table: Array,
    head: int,
    first: int,
    tile: Array,
    scores: Array,
) -> None:
    """`tile` holds the queries, then their results. A row of `scores` ends with its divisor."""
    height, head_dim = len(tile), queries.shape[2]
    group = queries.shape[1] // key_pages.shape[1]
    length = positions[(first + height - 1) // group] + 1

    for row in range(height):
        token, member = divmod(first + row, group)
        for i in range(0, head_dim, LANES):
            store(tile[row], i, load(queries[token, head * group + member], i))
    last = (length - 1) // BLOCK_TOKENS
    for page in range(last + 1):
        at, block = page * BLOCK_TOKENS, table[page]
        keys = key_pages[block, head]
        upcoming = key_pages[table[page + 1], head] if page < last else value_pages[table[0], head]
        ahead = np.int64(upcoming.ctypes.data) - np.int64(keys.ctypes.data)
        for i in range(0, min(BLOCK_TOKENS, length - at), LANES):
            multiply(scores[:, at + i :], tile, keys[:, i:], False, ahead)
        if len(scales):
            _scale_columns(scores[:height], at, scales[block, head, 0])

    for row in range(height):
        visible = positions[(first + row) // group] + 1
        seen = scores[row, :visible]
        scores[row, -1] = exponentiate(seen, seen, 1 / math.sqrt(head_dim))
        for hidden in range(visible, length):
            scores[row, hidden] = 0

    for page in range(last + 1):
        at, block = page * BLOCK_TOKENS, table[page]
        ahead = (table[min(page + 1, last)] - block) * value_pages.strides[0]
        if len(scales):
            _scale_columns(scores[:height], at, scales[block, head, 1])
        values = value_pages[block, head, : min(BLOCK_TOKENS, length - at)]
        for i in range(0, head_dim, LANES):
            multiply(tile[:, i:], scores[:height, at:], values[:, i:], at > 0, ahead)
    for row in range(height):
        token, member = divmod(first + row, group)
        for i in range(0, head_dim, LANES):
            store(out[token, head * group + member], i, load(tile[row], i) / scores[row, -1])


@kernel
def _scale_columns(scores: Array, at: int, scales: Array) -> None:
    for row in range(len(scores)):
        for i in range(0, BLOCK_TOKENS, LANES):
            store(scores[row], at + i, load(scores[row], at + i) * load(scales, i))
