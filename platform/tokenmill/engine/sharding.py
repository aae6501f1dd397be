"""One rank's share of a model: some of the heads, and some of each feed-forward layer's width.

Embeddings, norms and routers are whole on every rank. Shares may differ in size by one.
"""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tokenmill.checkpoint.adapter_weights import read_factors
from tokenmill.checkpoint.adapters import AdapterFolder
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.shard_group import ShardGroup
from tokenmill.engine.weights import load_for_packing
from tokenmill.errors import UserError
from tokenmill.kernels.interface import Kernels
from tokenmill.model.config import ModelConfig
from tokenmill.model.decoder import Decoder
from tokenmill.model.lora import AdapterBank, LowRank

_SPLIT = re.compile(r"\.(query|key|value|output|gate|up|down)(\.weight|\.bias|)$")


def check_shardable(config: ModelConfig, ranks: int) -> None:
    if ranks > config.kv_heads:
        raise UserError(
            f"--tensor-parallel {ranks}: give at most {config.kv_heads}, the model's KV heads"
        )


def load_shard(
    model: ModelFolder, kernels: Kernels, group: ShardGroup, adapters: Iterable[str] = ()
) -> Decoder:
    whole = model.config
    kv_heads, inner = (_share(count, group) for count in (whole.kv_heads, whole.mlp_width))
    heads = len(kv_heads) * whole.heads // whole.kv_heads
    config = dataclasses.replace(whole, heads=heads, kv_heads=len(kv_heads), mlp_width=len(inner))

    def cut(name: str, tensor: Tensor) -> Tensor:
        if not (match := _SPLIT.search(name)):
            return tensor
        layer, is_bias = match[1], match[2] == ".bias"
        is_last = layer in ("output", "down")  # its inputs are split, so ranks hold partial sums
        if is_last and is_bias:
            return tensor if group.rank == 0 else torch.zeros_like(tensor)
        axis = -1 if is_last or is_bias else -2
        share, count = (inner, whole.mlp_width) if ".mlp." in name else (kv_heads, whole.kv_heads)
        unit = tensor.shape[axis] // count
        return tensor.narrow(axis, share.start * unit, len(share) * unit)

    def add_up(module: Any, inputs: Any, output: Any) -> None:
        kernels.in_place(output[0] if isinstance(output, tuple) else output, group.add_up)

    def cut_factors(layer: str, factors: LowRank) -> LowRank:
        side = "down" if layer.endswith(("output", "down")) else "up"
        return factors._replace(**{side: cut(f"{layer}.weight", getattr(factors, side))})

    decoder = load_for_packing(model, config, kernels, cut)
    if factors := [read_factors(AdapterFolder.open(name), whole) for name in adapters]:
        AdapterBank().install(
            decoder, [{n: cut_factors(n, f) for n, f in own.items()} for own in factors]
        )
    for name, module in decoder.named_modules():
        if group.size > 1 and name.endswith((".attention", ".mlp")):
            module.register_forward_hook(add_up)
    return decoder


def _share(count: int, group: ShardGroup) -> range:
    """Rounded up, so that no rank has more than the first, by which the cache is sized."""
    return range(*(-(-count * rank // group.size) for rank in (group.rank, group.rank + 1)))
