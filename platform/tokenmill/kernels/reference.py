"""Plain torch: what training differentiates, and the oracle for each device's own kernels."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmill.kernels.interface import (
    BLOCK_TOKENS,
    NOISE_FACTORS,
    NOISE_SCALE,
    Draws,
    KvPages,
    PageMap,
    Routing,
)
from tokenmill.kernels.rounding import round_to_int8


class ReferenceKernels:
    def embed(self, ids: Tensor, table: nn.Embedding) -> Tensor:
        return table(ids)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def normalize(self, x: Tensor, norm: nn.RMSNorm | nn.LayerNorm) -> Tensor:
        return norm(x)

    def project(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        return [layer(x) for layer in layers]

    def add_low_rank(
        self, y: Tensor, x: Tensor, downs: Tensor, ups: Tensor, slots: Tensor
    ) -> Tensor:
        is_own = slots[:, None] == torch.arange(1, len(downs) + 1, device=slots.device)
        inner = F.linear(x, downs.flatten(0, 1)).unflatten(1, (len(downs), -1))
        return y + inner.where(is_own[..., None], 0).flatten(1) @ ups.flatten(0, 1)

    def unembed(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return F.linear(hidden.to(weight.dtype), weight)

    def rotation(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        angles = positions[:, None] * frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1) * gain

    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        cos, sin = rotation.chunk(2, dim=1)
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def route(self, x: Tensor, router: nn.Linear, top_k: int, normalize: bool) -> Routing:
        logits = router(x)
        weights, choices = logits.float().softmax(-1).topk(top_k)
        if normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return Routing(logits, choices, weights.to(x.dtype))

    def mix_experts(
        self, x: Tensor, routing: Routing, gate: Tensor, up: Tensor, down: Tensor
    ) -> Tensor:
        tokens, top_k = routing.choices.shape
        choices, order = routing.choices.flatten().sort(stable=True)
        grouped = x.index_select(0, order // top_k)
        outputs = self.run_experts(grouped, choices, gate, up, down).index_select(
            0, order.argsort()
        )
        return (outputs.view(tokens, top_k, -1) * routing.weights[..., None]).sum(1)

    def run_experts(
        self, rows: Tensor, choices: Tensor, gate: Tensor, up: Tensor, down: Tensor
    ) -> Tensor:
        """Each row through the expert it chose. `choices` is sorted."""
        experts = torch.arange(len(gate), device=rows.device)
        ends = torch.searchsorted(choices, experts, right=True, out_int32=True)
        inner = self.swiglu(*self.grouped_linear(rows, ends, gate, up))
        return self.grouped_linear(inner, ends, down)[0]

    def grouped_linear(self, x: Tensor, ends: Tensor, *stacks: Tensor) -> Sequence[Tensor]:
        """For each stack, the rows up to ends[e] multiplied by its matrix e."""
        return [F.grouped_mm(x, stack.transpose(1, 2), offs=ends) for stack in stacks]

    def activations(self, weight: Tensor) -> Tensor:
        return weight.new_empty(0)

    def kv_pages(self, blocks: int, kv_heads: int, head_dim: int, like: Tensor) -> KvPages:
        keys, values = like.new_empty(2, blocks, BLOCK_TOKENS, kv_heads, head_dim)
        scaled = 0 if like.is_floating_point() else blocks
        scales = torch.empty(scaled, BLOCK_TOKENS, kv_heads, 2, device=like.device)
        return KvPages(keys, values, scales)

    def paged_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, pages: KvPages, page_map: PageMap
    ) -> Tensor:
        positions, owners, tables = page_map
        blocks, slots = tables[owners, positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
        for side, (page, new) in enumerate([(pages.keys, keys), (pages.values, values)]):
            if len(pages.scales):
                new, pages.scales[blocks, slots, :, side] = round_to_int8(new)
            page[blocks, slots] = new.to(page.dtype)

        sequences, counts = owners.unique_consecutive(return_counts=True)
        lengths = positions[counts.cumsum(0) - 1] + 1
        outputs = []
        for table, length, own_queries, own_positions in zip(
            tables[sequences],
            lengths.tolist(),
            queries.split(counts.tolist()),
            positions.split(counts.tolist()),
            strict=True,
        ):
            used = table[: -(-length // BLOCK_TOKENS)]
            both = torch.stack([pages.keys[used], pages.values[used]], -2)
            if len(pages.scales):
                both = both * pages.scales[used, ..., None]
            cached = both.flatten(0, 1)[:length].to(queries.dtype).unbind(-2)
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in (own_queries, *cached))
            visible = torch.arange(length, device=q.device) <= own_positions[:, None]
            mixed = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
            outputs.append(mixed[0].transpose(0, 1))
        return torch.cat(outputs)

    def forbid(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        bits = (allowed[..., None] >> torch.arange(32, device=allowed.device) & 1).flatten(1)
        width = min(bits.shape[1], logits.shape[1])
        logits[rows, :width] = logits[rows, :width].where(bits[:, :width] > 0, -torch.inf)

    def sample(self, logits: Tensor, vocabulary: int, draws: Draws) -> Tensor:
        logits = logits[:, :vocabulary].float()
        temperature, top_k, top_p, min_p, key = (row[:, None] for row in draws)
        peak, greedy = logits.max(-1, keepdim=True)
        if not draws.temperature.any():
            return greedy[:, 0]
        weights = ((logits - peak) / temperature.where(temperature > 0, 1)).exp().double()
        ranked = weights.sort(descending=True).values
        floor = ranked.gather(1, top_k.where(top_k > 0, vocabulary).clamp(max=vocabulary) - 1)
        mass = (ranked * (ranked >= floor)).cumsum(-1)
        floor = ranked.gather(1, torch.searchsorted(mass, top_p * mass[:, -1:]))
        kept = weights * (weights >= floor.maximum(min_p))
        drawn = (kept / -(-_noise(key, vocabulary)).log1p()).argmax(-1, keepdim=True)
        return drawn.where(temperature > 0, greedy)[:, 0]

    def in_place(self, x: Tensor, change: Callable[[Tensor], object]) -> None:
        change(x)

    def capture(self, function: Callable[..., Tensor], *inputs: Tensor) -> Callable[[int], Tensor]:
        return lambda rows: function(*(tensor[:rows] for tensor in inputs))


def _noise(key: Tensor, vocabulary: int) -> Tensor:
    """Uniform in (0, 1), [rows, vocabulary]."""
    bits, word = torch.arange(vocabulary, device=key.device), 0xFFFFFFFF
    for half in (key & word, key >> 32):
        bits = (bits + half) & word
        for factor in NOISE_FACTORS:
            bits = ((bits ^ bits >> 16) * factor) & word
    return (bits.float() + 0.5) * NOISE_SCALE
