"""Makes an engine from a model folder: picks the kernels, and sizes the cache to what is left."""

import gc
import math
import sys
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tokenmill.checkpoint.adapter_weights import read_factors
from tokenmill.checkpoint.adapters import AdapterFolder, with_adapters
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import check_weights
from tokenmill.engine.draft_model import DraftModel
from tokenmill.engine.engine import Engine
from tokenmill.engine.lookup import PromptLookup
from tokenmill.engine.options import CPU_KV_SHARE, GPU_KV_SHARE, GPU_WORKSPACE, EngineOptions
from tokenmill.engine.runner import kv_like
from tokenmill.engine.shard_group import ShardGroup
from tokenmill.engine.sharding import check_shardable, load_shard
from tokenmill.engine.speculation import Drafter
from tokenmill.engine.tensor_parallel import lead
from tokenmill.errors import TooLittleMemory, UserError
from tokenmill.kernels.choice import kernels_for
from tokenmill.kernels.interface import BLOCK_TOKENS
from tokenmill.machine import available_cores, available_memory
from tokenmill.model.config import ModelConfig
from tokenmill.model.decoder import Decoder, empty_decoder
from tokenmill.model.lora import AdapterBank, LowRank

_LEAST_KV_TOKENS = 1024
_BYTES_PER_WEIGHT = {"int8": 1, "int4": 9 / 16}


def check_loadable(model: ModelFolder, options: EngineOptions) -> ModelFolder | None:
    """Raises what loading would, so that it need not be dug out of a failed replica.

    Returns the draft model, if there is one.
    """
    check_weights(model)
    check_shardable(model.config, options.tensor_parallel)
    for adapter in map(AdapterFolder.open, options.adapters.values()):
        adapter.check_base(model)
        read_factors(adapter, model.config)
    if options.draft is None:
        return None
    try:
        draft = ModelFolder.open(options.draft)
    except UserError as error:
        raise UserError(f"--speculate takes lookup, off or a draft model: {error}") from None
    if not draft.tokenizer.same_ids_as(model.tokenizer) or draft.vocabulary != model.vocabulary:
        raise UserError(f"{options.draft} has another tokenizer: choose a draft that shares it")
    check_weights(draft)
    return draft


def free_memory(options: EngineOptions) -> float:
    """The bytes that one rank of an engine may take now."""
    if options.uses_gpu(torch.cuda.device_count()):
        return torch.cuda.mem_get_info()[0] - GPU_WORKSPACE
    return available_memory() * options.memory_share / options.tensor_parallel


def release_memory() -> None:
    """Of engines that are gone. torch would keep a GPU's, and it would not count as free."""
    gc.collect()
    torch.cuda.empty_cache()


def load_engine(
    model: ModelFolder,
    options: EngineOptions | None = None,
    memory: float | None = None,
    enough_tokens: int = sys.maxsize,
) -> Engine:
    """The cache is sized for `memory` bytes, by default those that are free."""
    options = options or EngineOptions()
    draft, ranks = check_loadable(model, options), options.tensor_parallel
    device = "cuda" if options.uses_gpu(torch.cuda.device_count()) else "cpu"
    threads = max((options.threads or available_cores()) // ranks, 1)
    options = options.model_copy(update={"device": device, "threads": threads})
    kernels, group = kernels_for(device, threads, options.quantize), ShardGroup(0, ranks)

    decoders = [load_shard(model, kernels, group, options.adapters.values())]
    decoders += [load_shard(draft, kernels, ShardGroup(0, 1))] if draft else []
    blocks = -(-min(_kv_tokens(decoders, options, memory), enough_tokens) // BLOCK_TOKENS)

    drafter: Drafter | None = None
    if draft:
        cost = draft.config.active_matmul_parameters / model.config.active_matmul_parameters
        drafter = DraftModel(decoders[1], blocks, options, model.vocabulary, cost)
    elif options.speculate == "lookup" or (options.speculate is None and device == "cpu"):
        drafter = PromptLookup()
    version = model.weights_fingerprint()
    engine = Engine(
        decoders[0], blocks, options, model.vocabulary, model.stop_tokens, drafter, version
    )
    for name, adapted in with_adapters(model, options.adapters).items():
        engine.stop_tokens[name] = adapted.stop_tokens
    if ranks > 1:
        lead(engine.runner, group, model, blocks, options)
    (score,) = engine.score([0, 0])  # which also packs and compiles what is left
    if not math.isfinite(score.logprob):
        raise UserError(f"{model.source} gives {score.logprob}: its weights have diverged")
    return engine


def engine_over(
    config: ModelConfig,
    weights: Mapping[str, Tensor],
    factors: dict[str, LowRank],
    options: EngineOptions,
    vocabulary: int,
    stop_tokens: frozenset[int],
) -> Engine:
    """For weights in memory, with the `factors` of the one adapter that `options` may name.

    `options` also give the device, the threads and the most KV tokens.
    """
    assert options.device and options.threads and options.kv_tokens
    torch.cuda.empty_cache()
    decoder = empty_decoder(config, kernels_for(options.device, options.threads, None))
    decoder.load_state_dict(weights, assign=True)
    if factors:
        AdapterBank().install(decoder, [factors])
    unbounded = options.model_copy(update={"kv_tokens": None})
    tokens = min(options.kv_tokens, _kv_tokens([decoder.requires_grad_(False)], unbounded, None))
    return Engine(decoder, -(-tokens // BLOCK_TOKENS), options, vocabulary, stop_tokens)


def _kv_tokens(decoders: Sequence[Decoder], options: EngineOptions, memory: float | None) -> int:
    like, context = kv_like(decoders[0], options), decoders[0].config.context
    weights = sum(_packed_bytes(decoder, options) for decoder in decoders)
    free, share = free_memory(options), GPU_KV_SHARE if like.is_cuda else CPU_KV_SHARE
    scale_bytes = 0 if like.is_floating_point() else 4
    per_token = sum(
        config.kv_values_per_token * (like.itemsize + scale_bytes / config.head_dim)
        for config in (decoder.config for decoder in decoders)
    )
    fitting = max(int((free - weights) / per_token), 0)
    if options.kv_tokens and options.kv_tokens > fitting:
        raise TooLittleMemory(
            f"kv_tokens: only {fitting:,} fit in the memory that the weights leave"
        )
    if options.kv_tokens:
        return options.kv_tokens
    tokens = min(
        int(share * ((memory or free) - weights) / per_token), options.max_sequences * context
    )
    if not min(context, _LEAST_KV_TOKENS) <= tokens <= fitting:
        raise TooLittleMemory(
            f"the weights take {weights / 1e9:.1f} GB, which leaves too little memory for a KV "
            "cache: free some, or use --quantize or --tensor-parallel"
        )
    return tokens


def _packed_bytes(decoder: Decoder, options: EngineOptions) -> float:
    if options.quantize is None:
        return sum(parameter.nbytes for parameter in decoder.parameters())
    in_blocks = sum(parameter.numel() for parameter in decoder.blocks.parameters())
    tables = sum(parameter.numel() for parameter in decoder.parameters()) - in_blocks
    return in_blocks * _BYTES_PER_WEIGHT[options.quantize] + tables
