"""The one engine behind `generate` and the server."""

from collections.abc import Sequence

import torch

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import load_decoder
from tokenmill.engine.blocks import BlockPool
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import Output, Request, SamplingParams
from tokenmill.engine.runner import Runner
from tokenmill.engine.sampler import Sampler
from tokenmill.engine.scheduler import Scheduler
from tokenmill.errors import UserError
from tokenmill.kernels.interface import BLOCK_TOKENS
from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.machine import available_cores, available_memory
from tokenmill.model.decoder import Decoder

_LEAST_KV_TOKENS = 1024


class Engine:
    def __init__(
        self, decoder: Decoder, options: EngineOptions, vocabulary: int, stop_tokens: frozenset[int]
    ) -> None:
        kv_tokens = options.kv_tokens or _affordable_kv_tokens(decoder, options)
        pool = BlockPool(-(-kv_tokens // BLOCK_TOKENS), BLOCK_TOKENS)
        limits = options.step_tokens, options.max_sequences
        self.scheduler = Scheduler(pool, *limits)
        self.runner = Runner(decoder, len(pool.free), *limits)
        self.sampler = Sampler(decoder.kernels, vocabulary)
        self.max_length = min(decoder.config.context, pool.capacity)
        self._vocabulary, self._stop_tokens = vocabulary, stop_tokens

    @staticmethod
    def load(model: ModelFolder, options: EngineOptions | None = None) -> "Engine":
        options = options or EngineOptions()
        if options.uses_gpu(torch.cuda.is_available()):
            decoder = load_decoder(model, ReferenceKernels()).cuda()
        else:
            from tokenmill.kernels.cpu.backend import CpuKernels

            kernels = CpuKernels(options.threads or available_cores(), options.quantize == "int8")
            decoder = load_decoder(model, kernels)
        return Engine(decoder, options, model.vocabulary, model.stop_tokens)

    def request(self, prompt: Sequence[int], params: SamplingParams) -> Request:
        """Checks a prompt. Give the result to `scheduler.add`."""
        length = len(prompt) + (params.max_tokens or 1)
        if length > self.max_length:
            raise UserError(
                f"the prompt has {len(prompt)} tokens and asks for {length - len(prompt)} more, "
                f"but the limit is {self.max_length} in all: shorten it or lower max_tokens"
            )
        if not prompt or min(prompt) < 0 or max(prompt) >= self._vocabulary:
            raise UserError(f"a prompt needs token ids from 0 to {self._vocabulary - 1}")
        stop_tokens = frozenset() if params.ignore_eos else self._stop_tokens
        return Request(
            list(prompt), params, length if params.max_tokens else self.max_length, stop_tokens
        )

    def step(self) -> list[Output]:
        batch = self.scheduler.schedule()
        tokens = self.sampler.sample(self.runner.forward(batch), batch)
        return self.scheduler.record(batch, tokens)

    def generate(self, prompts: Sequence[Sequence[int]], params: SamplingParams) -> list[list[int]]:
        """The continuation of each prompt, with the stop token if one ended it."""
        requests = [self.request(prompt, params) for prompt in prompts]
        for request in requests:
            self.scheduler.add(request)
        while not self.scheduler.idle:
            self.step()
        return [r.tokens[len(prompt) :] for r, prompt in zip(requests, prompts, strict=True)]


def _affordable_kv_tokens(decoder: Decoder, options: EngineOptions) -> int:
    config, weight = decoder.config, decoder.head_weight
    if weight.is_cuda:
        budget, itemsize = 0.8 * torch.cuda.mem_get_info(weight.device)[0], weight.itemsize
    else:
        weights = sum(parameter.nbytes for parameter in decoder.parameters())
        budget, itemsize = 0.4 * (options.memory_share * available_memory() - weights), 4
    per_token = 2 * config.layers * config.kv_heads * config.head_dim * itemsize
    tokens = int(budget / per_token)
    if tokens < min(config.context, _LEAST_KV_TOKENS):
        raise UserError("too little memory is left for a KV cache: free some, or set --kv-tokens")
    return min(tokens, options.max_sequences * config.context)
