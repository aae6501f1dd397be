"""Paged attention, laid out so that both of its products are register tiles.

Keys are [blocks, kv_heads, head_dim, BLOCK_TOKENS]. Values are [blocks, kv_heads, BLOCK_TOKENS,
head_dim], with head_dim padded to whole vectors.
"""

import math

from tokenmill.kernels.cpu.program import Share, portion
from tokenmill.kernels.cpu.rowwise import exponentiate
from tokenmill.kernels.cpu.tile import TILE_ROWS, multiply
from tokenmill.kernels.cpu.vector import LANES, Array, kernel, load, store
from tokenmill.kernels.interface import BLOCK_TOKENS


@kernel
def write_pages(
    share: Share,
    key_pages: Array,
    value_pages: Array,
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
            for channel in range(keys.shape[2]):
                key_pages[block, head, channel, slot] = keys[row, head, channel]
            for i in range(0, keys.shape[2], LANES):
                store(value_pages[block, head, slot], i, load(values[row, head], i))


@kernel
def attend(
    share: Share,
    out: Array,
    queries: Array,
    key_pages: Array,
    value_pages: Array,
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
    for at in range(0, length, LANES):
        keys = key_pages[table[at // BLOCK_TOKENS], head]
        multiply(scores[:, at:], tile, keys[:, at % BLOCK_TOKENS :], False)

    for row in range(height):
        visible = positions[(first + row) // group] + 1
        seen = scores[row, :visible]
        scores[row, -1] = exponentiate(seen, seen, 1 / math.sqrt(head_dim))
        for hidden in range(visible, length):
            scores[row, hidden] = 0

    for at in range(0, length, BLOCK_TOKENS):
        values = value_pages[table[at // BLOCK_TOKENS], head, : min(BLOCK_TOKENS, length - at)]
        for i in range(0, head_dim, LANES):
            multiply(tile[:, i:], scores[:height, at:], values[:, i:], at > 0)
    for row in range(height):
        token, member = divmod(first + row, group)
        for i in range(0, head_dim, LANES):
            store(out[token, head * group + member], i, load(tile[row], i) / scores[row, -1])
