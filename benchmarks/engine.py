"""The engine in process, without Ray, on random weights of a Llama shape. Meant for a GPU.

It reports one sequence's decoding as a share of the measured memory bandwidth, and the output
tokens/s of many beside transformers' continuous batching.
"""

import argparse
import json
import random
import statistics
import time

import torch
import transformers

from tokenmill.engine.engine import Engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams
from tokenmill.kernels.choice import kernels_for
from tokenmill.kernels.interface import BLOCK_TOKENS
from tokenmill.machine import available_cores
from tokenmill.model.config import ModelConfig
from tokenmill.model.config_json import write_config
from tokenmill.model.decoder import empty_decoder
from tokenmill.model.weight_names import import_parameter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = {  # vocabulary, context, width, layers, heads, KV heads, head size, feed-forward width
    "7b": (32_000, 1024, 4096, 32, 32, 8, 128, 14_336),
    "1b": (32_000, 1024, 2048, 16, 32, 8, 64, 8192),
    "trial": (512, 1024, 128, 2, 4, 2, 32, 256),
}


def timed(work):
    synchronize = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    synchronize()
    began = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - began


def read_bandwidth():
    data = torch.ones(1 << 28, device=DEVICE)
    return data.nbytes / min(timed(data.sum) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    config = ModelConfig(*SHAPES[arguments.shape], qk_norm=False)
    with torch.device(DEVICE):
        peer = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**write_config(config)), dtype=torch.bfloat16
        ).eval()
    decoder = empty_decoder(config, kernels_for(DEVICE, available_cores(), arguments.quantize))
    stored = peer.state_dict().__getitem__
    weights = {name: import_parameter(config, name, stored).cpu() for name in decoder.state_dict()}
    decoder.load_state_dict(weights, assign=True)
    blocks = arguments.requests * ((256 + arguments.tokens) // BLOCK_TOKENS + 1)
    options = EngineOptions(quantize=arguments.quantize, step_tokens=2048)
    engine = Engine(decoder.requires_grad_(False), blocks, options, config.vocab_size)
    chance = random.Random(0)

    def prompts(count):
        lengths = (chance.randint(32, 256) for _ in range(count))
        return [chance.choices(range(3, config.vocab_size), k=length) for length in lengths]

    def ours(batch, tokens=arguments.tokens):
        engine.generate(batch, SamplingParams(max_tokens=tokens, temperature=0))

    def theirs(batch):
        greedy = transformers.GenerationConfig(
            max_new_tokens=arguments.tokens, do_sample=False, eos_token_id=-1, pad_token_id=0
        )
        results = peer.generate_batch(batch, greedy, progress_bar=False, persistent_manager=True)
        assert [len(r.generated_tokens) for r in results.values()] == [arguments.tokens] * len(
            batch
        )

    def median_seconds(*sides):
        """The first round compiles kernels and records graphs."""
        rounds = []
        for _ in range(arguments.rounds + 1):
            batch = prompts(arguments.requests)
            rounds.append([timed(lambda side=side, batch=batch: side(batch)) for side in sides])
        return [statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True)]

    (alone,) = median_seconds(lambda _: ours([[1]]))
    bytes_per_weight = {None: 2, "int8": 1, "int4": 9 / 16}[arguments.quantize]
    traffic = config.active_matmul_parameters * bytes_per_weight * arguments.tokens / alone
    together = [arguments.requests * arguments.tokens / s for s in median_seconds(ours, theirs)]
    result = {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE,
        "tokens/s alone": round(arguments.tokens / alone, 1),
        "share of bandwidth": round(traffic / read_bandwidth(), 2),
        "tokens/s together": round(together[0]),
        "peer": round(together[1]),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
