"""Runs the decoder on a batch of chunks, through buffers that never move."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenmill.engine.scheduler import Chunk
from tokenmill.kernels.interface import BLOCK_TOKENS, PageMap
from tokenmill.model.attention import LayerAttend
from tokenmill.model.decoder import Decoder


class Runner:
    def __init__(self, decoder: Decoder, blocks: int, step_tokens: int, max_sequences: int) -> None:
        config, kernels, weight = decoder.config, decoder.kernels, decoder.head_weight
        pages = [
            kernels.kv_pages(blocks, config.kv_heads, config.head_dim, weight)
            for _ in range(config.layers)
        ]
        table_width = min(-(-config.context // BLOCK_TOKENS), blocks)
        self._inputs = np.zeros((3, step_tokens), np.int64)  # tokens, positions, owners
        self._tables = np.zeros((max_sequences, table_width), np.int64)
        inputs, tables = torch.from_numpy(self._inputs), torch.from_numpy(self._tables)
        device = weight.device

        def decode(tokens: Tensor, positions: Tensor, owners: Tensor) -> Tensor:
            page_map = PageMap(positions.to(device), owners.to(device), tables.to(device))

            def attend(layer: int) -> LayerAttend:
                return partial(kernels.paged_attention, pages=pages[layer], page_map=page_map)

            return decoder(tokens.to(device), page_map.positions, attend).hidden

        self._decode = kernels.capture(decode, *inputs)
        self._last_hidden = torch.zeros(max_sequences, config.width, device=device)
        self._head = kernels.capture(decoder.logits, self._last_hidden)

    def forward(self, batch: Sequence[Chunk]) -> Tensor:
        """The logits after each chunk that samples."""
        tokens, positions, owners = self._inputs
        row, last_rows = 0, []
        for owner, chunk in enumerate(batch):
            request, start, end = chunk
            rows = slice(row, row + end - start)
            tokens[rows], positions[rows] = request.tokens[start:end], range(start, end)
            owners[rows], self._tables[owner, : len(request.blocks)] = owner, request.blocks
            row = rows.stop
            if chunk.samples:
                last_rows.append(row - 1)
        hidden = self._decode(row)
        self._last_hidden[: len(last_rows)] = hidden[last_rows]
        return self._head(len(last_rows))
