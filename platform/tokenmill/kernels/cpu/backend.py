"""The kernel interface on the CPU. Weights keep their dtype, or are rounded; the rest is fp32."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tokenmill.kernels.cpu import attention, experts, linear, rowwise, sampling
from tokenmill.kernels.cpu.memory import Slabs, huge_empty
from tokenmill.kernels.cpu.panels import Panels, destinations, pack
from tokenmill.kernels.cpu.program import Argument
from tokenmill.kernels.cpu.recorder import Recorder
from tokenmill.kernels.cpu.tile import TILE_ROWS
from tokenmill.kernels.cpu.vector import LANES
from tokenmill.kernels.interface import BLOCK_TOKENS, Draws, KvPages, PageMap, Routing
from tokenmill.kernels.rounding import GROUP, LARGEST_INTEGER, Quantization, table_quantization

_PIECES_PER_THREAD = 2


def _whole_vectors(width: int) -> int:
    return width + -width % LANES


class CpuKernels:
    """Weights are packed when a call is made, so make each once, inside `capture`."""

    def __init__(self, threads: int, quantize: Quantization | None = None) -> None:
        self._quantize = quantize
        self._recorder = Recorder(threads)
        self._buffer, self._call = self._recorder.buffer, self._recorder.call
        self._pieces = threads * _PIECES_PER_THREAD
        # Weights are always copied: they may be a map of a file that is later overwritten.
        self.weights = Slabs()
        self._tables = WeakIdKeyDictionary()

    def embed(self, ids: Tensor, table: nn.Embedding) -> Tensor:
        weights, scales, _ = self._table(table.weight)
        return self._map(linear.look_up, (len(ids), table.embedding_dim), ids, weights, scales)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._map(rowwise.add, a.shape, a, b)

    def normalize(self, x: Tensor, norm: nn.RMSNorm | nn.LayerNorm) -> Tensor:
        rows, weight = x.flatten(0, -2), self.weights.copy(norm.weight.float())
        center = isinstance(norm, nn.LayerNorm)
        bias = self.weights.copy(getattr(norm, "bias", weight[:0]).float())
        eps = float(norm.eps or 0)
        return self._map(rowwise.normalize, rows.shape, rows, weight, bias, eps, center).view_as(x)

    def project(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        biases = [layer.bias for layer in layers if layer.bias is not None]
        panels = self._pack([layer.weight for layer in layers], self._quantize, biases)
        return self._linear(x, panels, [layer.out_features for layer in layers])

    def add_low_rank(
        self, y: Tensor, x: Tensor, downs: Tensor, ups: Tensor, slots: Tensor
    ) -> Tensor:
        self._call(linear.add_low_rank, y, x, downs, ups, slots, rows=len(y))
        return y

    def unembed(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return self._linear(hidden, self._table(weight), [len(weight)])[0]

    def rotation(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        shape = len(positions), 2, len(frequencies)
        return self._map(rowwise.rotation, shape, positions, frequencies, float(gain))

    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        halves = x.unflatten(-1, (2, -1))
        return self._map(rowwise.rotate, halves.shape, halves, rotation).view_as(x)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._map(rowwise.swiglu, gate.shape, gate, up)

    def gelu(self, x: Tensor) -> Tensor:
        return self._map(rowwise.gelu, x.shape, x)

    def route(self, x: Tensor, router: nn.Linear, top_k: int, normalize: bool) -> Routing:
        # Never quantized: a small error here swaps whole experts.
        (logits,) = self._linear(x, self._pack([router.weight], None), [router.out_features])
        choices = self._buffer(len(x), top_k, dtype=torch.int64)
        weights, scratch = self._buffer(len(x), top_k), self._buffer(*logits.shape)
        self._call(experts.route, choices, weights, scratch, logits, normalize, rows=len(x))
        return Routing(logits, choices, weights)

    def mix_experts(
        self, x: Tensor, routing: Routing, gate: Tensor, up: Tensor, down: Tensor
    ) -> Tensor:
        choices = routing.choices
        sources, places, bounds = (
            self._buffer(*shape, dtype=torch.int64)
            for shape in ([choices.numel()], choices.shape, [len(gate) + 1])
        )
        self._call(experts.group_by_expert, sources, places, bounds, choices, rows=len(x), pieces=1)
        grouped = self._map(rowwise.gather, (len(sources), x.shape[1]), x, sources)
        first, second = self._pack([gate, up], self._quantize), self._pack([down], self._quantize)
        inner = self.swiglu(*self._linear(grouped, first, [gate.shape[1]] * 2, bounds))
        (outputs,) = self._linear(inner, second, [x.shape[1]], bounds)
        return self._map(experts.combine, x.shape, outputs, places, routing.weights)

    def activations(self, weight: Tensor) -> Tensor:
        return torch.empty(0)

    def kv_pages(self, blocks: int, kv_heads: int, head_dim: int, like: Tensor) -> KvPages:
        return KvPages(
            huge_empty(blocks, kv_heads, head_dim, BLOCK_TOKENS, dtype=like.dtype),
            huge_empty(blocks, kv_heads, BLOCK_TOKENS, _whole_vectors(head_dim), dtype=like.dtype),
            torch.empty(0 if like.is_floating_point() else blocks, kv_heads, 2, BLOCK_TOKENS),
        )

    def paged_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, pages: KvPages, page_map: PageMap
    ) -> Tensor:
        rows, kv_heads, head_dim = keys.shape
        self._call(attention.write_pages, *pages, keys, values, *page_map, rows=rows)
        out, pieces = self._buffer(*queries.shape), 4 * self._pieces
        tiles = self._buffer(pieces, TILE_ROWS, _whole_vectors(head_dim))
        scores = self._buffer(pieces, TILE_ROWS, page_map.tables.shape[1] * BLOCK_TOKENS + LANES)
        arguments = out, queries, *pages, *page_map, tiles, scores
        self._call(attention.attend, *arguments, rows=rows, pieces=pieces, pieces_per_row=kv_heads)
        return out

    def forbid(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        self._call(sampling.forbid, logits, rows, allowed, rows=len(rows))

    def sample(self, logits: Tensor, vocabulary: int, draws: Draws) -> Tensor:
        tokens = self._buffer(len(logits), dtype=torch.int64)
        scratch = self._buffer(self._recorder.team.threads, vocabulary)
        self._call(sampling.sample, tokens, logits, *draws, scratch, rows=len(logits))
        return tokens

    def in_place(self, x: Tensor, change: Callable[[Tensor], object]) -> None:
        self._recorder.in_place(x, change)

    def capture(self, function: Callable[..., Tensor], *inputs: Tensor) -> Callable[[int], Tensor]:
        return self._recorder.record(function, *inputs)

    def _map(self, kernel: Any, shape: Sequence[int], *arguments: Argument) -> Tensor:
        out = self._buffer(*shape)
        self._call(kernel, out, *arguments, rows=len(out))
        return out

    def _pack(
        self, matrices: list[Tensor], quantize: Quantization | None, biases: Sequence[Tensor] = ()
    ) -> Panels:
        return Panels(*map(self.weights.copy, pack(matrices, biases, quantize)))

    def _table(self, weight: Tensor) -> Panels:
        """An embedding or head, which may be both."""
        if weight not in self._tables:
            self._tables[weight] = self._pack([weight], table_quantization(self._quantize))
        return self._tables[weight]

    def _linear(
        self, x: Tensor, panels: Panels, widths: list[int], bounds: Tensor | None = None
    ) -> list[Tensor]:
        rows, inputs = x.shape
        if panels.weights.is_floating_point():
            scales = torch.ones(rows)
        else:
            largest = LARGEST_INTEGER["int8" if panels.weights.dtype == torch.int8 else "int4"]
            quantized = self._buffer(rows, inputs + -inputs % GROUP, dtype=torch.int16)
            scales = self._buffer(rows)
            self._call(linear.quantize, quantized, scales, x, largest, rows=rows)
            x = quantized
        out, places = self._buffer(rows * sum(widths)), destinations(widths, rows)
        pieces = min(self._pieces, len(places))
        self._call(
            linear.linear,
            out,
            places,
            x,
            scales,
            torch.tensor([0, rows]) if bounds is None else bounds,
            *panels,
            self._buffer(pieces, TILE_ROWS, LANES),
            rows=rows,
            pieces=pieces,
            pieces_per_row=pieces,
        )
        return [part.view(rows, -1) for part in out.split([rows * width for width in widths])]
