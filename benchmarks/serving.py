"""Output tokens/s of `tokenmill serve`, over HTTP, against transformers' batched `generate`.

Both answer the same requests greedily, to their full length. The sides alternate, and the medians
are reported. The peer runs in this process, in both fp32 and bf16, and the faster one counts.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

import openai
import torch
import transformers

from tokenmill.machine import free_port


def mixed_requests(text, count, seed):
    """(prompt of 30 to 160 words, 32 to 128 tokens to generate)."""
    words, chance = text.split(), random.Random(seed)
    starts = (chance.randrange(len(words) - 160) for _ in range(count))
    return [
        (" ".join(words[start : start + chance.randint(30, 160)]), chance.randint(32, 128))
        for start in starts
    ]


@contextlib.contextmanager
def tokenmill_server(model, *options):
    port = free_port()
    command = [sys.executable, "-m", "tokenmill_jobs", "serve", model, f"--port={port}", *options]
    with subprocess.Popen(command) as server:
        try:
            while not is_healthy(port):
                if server.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def is_healthy(port):
    with contextlib.suppress(OSError):
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200


async def stream_all(url, requests, concurrency):
    waiting = iter(requests)

    async def user(client):
        for prompt, length in waiting:
            stream = await client.completions.create(
                model="",
                prompt=prompt,
                max_tokens=length,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"ignore_eos": True},
            )
            chunks = [chunk async for chunk in stream]
            assert chunks[-1].usage.completion_tokens == length

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        await asyncio.gather(*(user(client) for _ in range(concurrency)))


def generate_all(model, tokenizer, requests, concurrency):
    for start in range(0, len(requests), concurrency):
        prompts, lengths = zip(*requests[start : start + concurrency], strict=True)
        batch = tokenizer(list(prompts), padding=True, return_tensors="pt").to(model.device)
        longest = max(lengths)
        output = model.generate(
            **batch, do_sample=False, min_new_tokens=longest, max_new_tokens=longest
        )
        tokenizer.batch_decode(output[:, -longest:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file to take prompts from")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["int8", "none"], default="int8")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    text = arguments.text.read_text("utf-8-sig")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    device = "cuda" if torch.cuda.is_available() else "cpu"
    peers = {
        f"transformers {dtype}": transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=dtype
        ).to(device)
        for dtype in ("float32", "bfloat16")
    }
    options = [] if arguments.quantize == "none" else ["--quantize", arguments.quantize]

    with tokenmill_server(arguments.model, *options) as url:

        def rate(side, requests, concurrency):
            began = time.perf_counter()
            if side == "tokenmill":
                asyncio.run(stream_all(url, requests, concurrency))
            else:
                generate_all(peers[side], tokenizer, requests, concurrency)
            return sum(length for _, length in requests) / (time.perf_counter() - began)

        warm = {side: rate(side, [(text[:400], 8)] * 2, 2) for side in ("tokenmill", *peers)}
        # Without bf16 units, that peer would take most of an hour to lose.
        sides = [side for side in warm if warm[side] > warm["transformers float32"] / 3]
        for concurrency in arguments.concurrency:
            rates = defaultdict(list)
            for seed in range(arguments.rounds):
                requests = mixed_requests(text, max(2 * concurrency, 3), seed)
                for side in sides:
                    rates[side].append(round(rate(side, requests, concurrency), 1))
            medians = {side: statistics.median(values) for side, values in rates.items()}
            ratio = medians["tokenmill"] / max(medians.get(side, 0) for side in peers)
            result = {
                "concurrency": concurrency,
                **medians,
                "ratio": round(ratio, 2),
                "rounds": rates,
            }
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
