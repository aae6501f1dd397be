"""Causal attention over packed rows, which stops at document boundaries."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.model.decoder import Attend
from tokenmill.training.execution import masks_whole_rows

_JOINED_TOKENS = 256


def document_attention(positions: Tensor, dtype: torch.dtype, flex: bool) -> Attend:
    """`positions` is [rows, length]: a token sees itself and that many tokens before it.

    With `flex`, masked blocks are skipped. That needs compiled blocks and a GPU.
    """
    rows, length = positions.shape
    if not (flex or masks_whole_rows(length, positions.is_cuda)):
        return lambda layer: partial(_span_attention, positions=positions.flatten())
    if flex:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        starts = torch.arange(length, device=positions.device) - positions

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (key >= starts[row, query.clamp(max=length - 1)])

        # Compiled, it never holds a full mask.
        create = torch.compile(create_block_mask) if positions.is_cuda else create_block_mask
        block_mask = create(sees, rows, None, length, length, positions.device)
        attention = partial(flex_attention, block_mask=block_mask, enable_gqa=True)
    else:
        attention = partial(_biased_attention, bias=_bias(positions, dtype))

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


@torch.compiler.disable  # the spans differ at each step
def _span_attention(queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    """A long document by itself, with no mask. Short ones go together, to save calls."""
    sizes: list[int] = []
    firsts = [*(positions == 0).nonzero()[:, 0].tolist(), len(positions)]
    for start, end in itertools.pairwise(firsts):
        if sizes and sizes[-1] + end - start <= _JOINED_TOKENS:
            sizes[-1] += end - start
        else:
            sizes.append(end - start)
    mixed = []
    for own, *spans in zip(
        *(x.split(sizes) for x in (positions, queries, keys, values)), strict=True
    ):
        q, k, v = (span.transpose(0, 1)[None] for span in spans)
        is_one = bool(own[-1] == len(own) - 1)
        bias = None if is_one else _bias(own[None], q.dtype)
        span = F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_one, enable_gqa=True)
        mixed.append(span[0].transpose(0, 1))
    return torch.cat(mixed)


def _bias(positions: Tensor, dtype: torch.dtype) -> Tensor:
    index = torch.arange(positions.shape[1], device=positions.device)
    visible = (index <= index[:, None]) & (index >= (index - positions)[:, None, :, None])
    return torch.where(visible, 0, -torch.inf).to(dtype)


def _biased_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    if queries.is_cuda:  # its fused kernel takes a mask or grouped heads, not both
        group = queries.shape[1] // keys.shape[1]
        keys, values = (x.repeat_interleave(group, dim=1) for x in (keys, values))
    return F.scaled_dot_product_attention(
        queries, keys, values, bias, enable_gqa=not queries.is_cuda
    )
