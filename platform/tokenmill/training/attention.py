"""Causal attention over packed rows, which stops at document boundaries."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.model.decoder import Attend


def document_attention(positions: Tensor, dtype: torch.dtype, flex: bool) -> Attend:
    """`positions` is [rows, length]: a token sees itself and that many tokens before it.

    With `flex`, masked blocks are skipped. That needs compiled blocks and a GPU.
    """
    rows, length = positions.shape
    index = torch.arange(length, device=positions.device)
    starts = index - positions
    if flex:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (key >= starts[row, query.clamp(max=length - 1)])

        # Compiled, it never holds a full mask.
        create = torch.compile(create_block_mask) if positions.is_cuda else create_block_mask
        block_mask = create(sees, rows, None, length, length, positions.device)
        attention = partial(flex_attention, block_mask=block_mask, enable_gqa=True)
    else:
        visible = (index <= index[:, None]) & (index >= starts[:, None, :, None])
        bias = torch.where(visible, 0, -torch.inf).to(dtype)
        attention = partial(_biased_attention, bias=bias)

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        by_row = (x.unflatten(0, (rows, length)).transpose(1, 2) for x in (queries, keys, values))
        return attention(*by_row).transpose(1, 2).flatten(0, 1)

    return lambda layer: attend


def path_attention(paths: Tensor, places: Tensor) -> Attend:
    """For woven sequences. Only here are they spread out and padded, and they need no mask."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        spread = (x.index_select(0, paths.flatten()) for x in (queries, keys, values))
        q, k, v = (x.unflatten(0, paths.shape).transpose(1, 2) for x in spread)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(0, 1).index_select(0, places)

    return lambda layer: attend


def _biased_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    if queries.is_cuda:  # its fused kernel takes a mask or grouped heads, not both
        group = queries.shape[1] // keys.shape[1]
        keys, values = (x.repeat_interleave(group, dim=1) for x in (keys, values))
    return F.scaled_dot_product_attention(
        queries, keys, values, bias, enable_gqa=not queries.is_cuda
    )
