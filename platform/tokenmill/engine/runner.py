"""Runs the decoder on a batch of chunks, through buffers that never move."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import PENDING, Chunk, Request
from tokenmill.engine.sampler import Picks
from tokenmill.engine.transfer import overwrite
from tokenmill.kernels.interface import BLOCK_TOKENS, PageMap
from tokenmill.model.attention import LayerAttend
from tokenmill.model.decoder import Decoder


def kv_like(decoder: Decoder, options: EngineOptions) -> Tensor:
    """An empty tensor with the cache's device and dtype."""
    activations = decoder.kernels.activations(decoder.head_weight)
    if options.kv_dtype:
        return activations.to(getattr(torch, options.kv_dtype))
    # Beside rounded weights, 32 bits would double the traffic and gain nothing.
    return activations.half() if options.quantize and activations.itemsize > 2 else activations


class Runner:
    def __init__(self, decoder: Decoder, blocks: int, options: EngineOptions) -> None:
        config, kernels = decoder.config, decoder.kernels
        like = kv_like(decoder, options)
        self.device = like.device
        # Rows that a device pads a step with have owner 0, whose table names only a spare block.
        self._spare, table_width = blocks, min(-(-config.context // BLOCK_TOKENS), blocks)
        pages = [
            kernels.kv_pages(blocks + 1, config.kv_heads, config.head_dim, like)
            for _ in range(config.layers)
        ]
        sizes = [5 * options.step_tokens, (options.max_sequences + 1) * table_width]
        self._inputs = torch.zeros(sum(sizes), dtype=torch.int64, device=like.device)
        self._rows = self._inputs[: sizes[0]].view(5, -1)  # what `decode` takes, and rows to pick
        self._slots = {name: slot for slot, name in enumerate(["", *options.adapters])}
        tables = self._tables = self._inputs[sizes[0] :].view(-1, table_width)

        def decode(tokens: Tensor, positions: Tensor, owners: Tensor, slots: Tensor) -> Tensor:
            if bank := getattr(decoder, "adapter_bank", None):
                bank.slots = slots
            page_map = PageMap(positions, owners, tables)

            def attend(layer: int) -> LayerAttend:
                return partial(kernels.paged_attention, pages=pages[layer], page_map=page_map)

            return decoder(tokens, positions, attend).hidden

        # Takes the number of rows written, and returns their hidden states.
        self.decode: Callable[[int], Tensor] = kernels.capture(decode, *self._rows[:4])
        activations = kernels.activations(decoder.head_weight)
        self._picked = activations.new_empty(options.step_tokens, config.width)
        self._head = kernels.capture(decoder.logits, self._picked)

    def forward(self, batch: Sequence[Chunk], unread: Picks | None = None) -> Tensor:
        """The logits of each pick. Pending tokens are taken from `unread`, on the device."""
        if not batch:
            return self._picked[:0]
        rows, picks = self._write_inputs(batch, unread.last_rows() if unread else {})
        if unread and unread.on_device.numel():
            tokens = self._rows[0, :rows]
            tokens.copy_(tokens.where(tokens >= 0, unread.on_device[(~tokens).clamp(min=0)]))
        hidden = self.decode(rows)
        if not picks:
            return self._picked[:0]
        torch.index_select(hidden, 0, self._rows[4, :picks], out=self._picked[:picks])
        return self._head(picks)

    def inputs_of(self, rows: int) -> Tensor:
        """All that `decode(rows)` may read, in one piece."""
        return self._inputs[: self._rows.numel() + self._tables[: rows + 1].numel()]

    def _write_inputs(self, batch: Sequence[Chunk], sources: dict[Request, int]) -> tuple[int, int]:
        tokens: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        slots: list[int] = []
        picked: list[int] = []
        tables = np.zeros((len(batch) + 1, -(-max(c.end for c in batch) // BLOCK_TOKENS)), np.int64)
        tables[0, 0] = self._spare
        for owner, (request, start, own, picks) in enumerate(batch, start=1):
            tokens += [~sources[request]] if own[0] == PENDING else own
            positions += range(start, start + len(own))
            owners += [owner] * len(own)
            slots += [self._slots[request.params.adapter]] * len(own)
            picked += range(len(tokens) - picks, len(tokens))
            blocks = request.blocks[: tables.shape[1]]
            tables[owner, : len(blocks)] = blocks
        padding = [0] * (len(tokens) - len(picked))
        overwrite(self._rows, np.array([tokens, positions, owners, slots, picked + padding]))
        overwrite(self._tables, tables)
        return len(tokens), len(picked)
