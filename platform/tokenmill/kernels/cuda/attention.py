"""Paged attention over the reference's layout, for any mix of prompts and single tokens.

The launch depends only on the number of rows, so it can be replayed as a CUDA graph. There is a
program for each token. The first token of each tile of a sequence does the tile's work, and the
others return at once. With few rows, each context is split among programs and merged afterwards.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.interface import BLOCK_TOKENS, KvPages, PageMap

_PROGRAMS_WANTED, _MOST_SPLITS = 256, 16
_BLOCK = tl.constexpr(BLOCK_TOKENS)
_SPAN = tl.constexpr(64)  # the keys read at a time
_UNSEEN = tl.constexpr(-1e30)


def paged_attention(
    queries: Tensor, keys: Tensor, values: Tensor, pages: KvPages, page_map: PageMap
) -> Tensor:
    (rows, heads, head_dim), kv_heads = queries.shape, keys.shape[1]
    scales = pages.scales if len(pages.scales) else None
    cache = pages.keys, pages.values, scales, *page_map, page_map.tables.stride(0)
    shape = kv_heads, head_dim, max(triton.next_power_of_2(head_dim), 16)
    _write[rows, kv_heads](keys, values, keys.stride(0), values.stride(0), *cache, *shape)

    group = heads // kv_heads
    splits = min(
        triton.next_power_of_2(triton.cdiv(_PROGRAMS_WANTED, rows * kv_heads)), _MOST_SPLITS
    )
    lines = max(triton.next_power_of_2(group), 16 if rows <= 128 else 64)
    sums = queries.new_empty(rows * heads, splits, head_dim, dtype=torch.float32)
    weights = sums.new_empty(rows * heads, splits, 2)  # each part's peak and divisor
    _attend[rows, kv_heads, splits](
        sums,
        weights,
        queries.contiguous(),
        rows,
        head_dim**-0.5,
        *cache,
        *shape,
        group,
        lines,
        splits,
    )
    out = queries.new_empty(queries.shape)
    _merge[(rows * heads,)](out, sums, weights, *shape[1:], splits)
    return out


@triton.jit
def _write(
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    position, table = tl.load(positions + row), tables + tl.load(owners + row) * table_stride
    slot = (tl.load(table + position // _BLOCK) * _BLOCK + position % _BLOCK) * KV_HEADS + head
    key, value = keys + row * key_stride, values + row * value_stride
    _store(key + head * HEAD_DIM, key_pages, scales, slot, 0, HEAD_DIM, PADDED_DIM)
    _store(value + head * HEAD_DIM, value_pages, scales, slot, 1, HEAD_DIM, PADDED_DIM)


@triton.jit
def _store(
    source: tl.tensor,
    pages: tl.tensor,
    scales: tl.tensor,
    slot: tl.tensor,
    SIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    channel = tl.arange(0, PADDED_DIM)
    x = tl.load(source + channel, channel < HEAD_DIM, 0.0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x)) / 127, 1e-30)
        tl.store(scales + 2 * slot + SIDE, scale)
        x = tl.floor(x / scale + 0.5)
    elif pages.dtype.element_ty == tl.float16:
        x = tl.clamp(x, -65504.0, 65504.0)
    tl.store(pages + slot * HEAD_DIM + channel, x, channel < HEAD_DIM)


@triton.jit
def _read(
    pages: tl.tensor,
    scales: tl.tensor,
    slot: tl.tensor,
    cached: tl.tensor,
    SIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    channel = tl.arange(0, PADDED_DIM)[None, :]
    x = tl.load(
        pages + slot[:, None] * HEAD_DIM + channel, cached[:, None] & (channel < HEAD_DIM), 0
    )
    if scales is not None:
        x = x.to(tl.float32) * tl.load(scales + 2 * slot + SIDE, cached, 0.0)[:, None]
    return x


@triton.jit(do_not_specialize=["rows"])
def _attend(
    sums: tl.tensor,
    weights: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    gain: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    LINES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A line is one query head of one token."""
    first, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position, owner = tl.load(positions + first), tl.load(owners + first)
    into_tile = position % (LINES // GROUP)
    if (into_tile > 0) & (tl.load(owners + first - 1, first > 0, -1) == owner):
        return
    line, channel = tl.arange(0, LINES), tl.arange(0, PADDED_DIM)[None, :]
    ahead = line // GROUP
    mine = (into_tile + ahead < LINES // GROUP) & (first + ahead < rows)
    mine &= tl.load(owners + first + ahead, mine, -1) == owner
    mine &= tl.load(positions + first + ahead, mine, -1) == position + ahead  # padding repeats 0
    length = (position + tl.max(tl.where(mine, ahead, 0)) + 1).to(tl.int32)
    index = ((first + ahead) * KV_HEADS + head) * GROUP + line % GROUP
    live = mine[:, None] & (channel < HEAD_DIM)
    query = tl.load(queries + index[:, None] * HEAD_DIM + channel, live, 0.0)

    peak, divisor = tl.full((LINES,), _UNSEEN, tl.float32), tl.zeros((LINES,), tl.float32)
    mixed = tl.zeros((LINES, PADDED_DIM), tl.float32)
    for start in range(split * _SPAN, length, SPLITS * _SPAN):
        at = start + tl.arange(0, _SPAN)
        block = tl.load(tables + owner * table_stride + at // _BLOCK, at < length, 0)
        slot = (block * _BLOCK + at % _BLOCK) * KV_HEADS + head
        keys = _read(key_pages, scales, slot, at < length, 0, HEAD_DIM, PADDED_DIM)
        scores = tl.dot(query, tl.trans(keys.to(query.dtype)), input_precision="ieee") * gain
        visible = at[None, :] <= (position + ahead)[:, None]
        higher = tl.maximum(peak, tl.max(tl.where(visible, scores, _UNSEEN), 1))
        shares = tl.exp(tl.where(visible, scores - higher[:, None], _UNSEEN))
        fade, peak = tl.exp(peak - higher), higher
        divisor = divisor * fade + tl.sum(shares, 1)
        values = _read(value_pages, scales, slot, at < length, 1, HEAD_DIM, PADDED_DIM)
        mixed = tl.dot(
            shares.to(query.dtype), values.to(query.dtype), mixed * fade[:, None], "ieee"
        )
    part = index * SPLITS + split
    tl.store(sums + part[:, None] * HEAD_DIM + channel, mixed, live)
    tl.store(weights + 2 * part, peak, mine)
    tl.store(weights + 2 * part + 1, divisor, mine)


@triton.jit
def _merge(
    out: tl.tensor,
    sums: tl.tensor,
    weights: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    index, channel = tl.program_id(0), tl.arange(0, PADDED_DIM)
    part = index * SPLITS + tl.arange(0, SPLITS)
    peaks = tl.load(weights + 2 * part)
    fade = tl.exp(peaks - tl.max(peaks))
    parts = tl.load(sums + part[:, None] * HEAD_DIM + channel[None, :], channel[None, :] < HEAD_DIM)
    mixed = tl.sum(parts * fade[:, None], 0) / tl.sum(tl.load(weights + 2 * part + 1) * fade)
    tl.store(out + index * HEAD_DIM + channel, mixed, channel < HEAD_DIM)
