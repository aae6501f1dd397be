"""Two checks of `tokenmill serve`: its memory over many mixed requests, and a grammar's cost."""

import argparse
import asyncio
import collections
import json
import random
import statistics
from pathlib import Path

import aiohttp

from benchmarks.servers import tokenmill_server
from tokenmill_jobs.bench_job import passages, request_body, send_all, summarize

TEXTS = {"type": "array", "items": {"type": "string"}, "minItems": 50}
TOOL = {
    "type": "function",
    "function": {"name": "note", "parameters": {"properties": {"texts": TEXTS}}},
}
MIX = [
    ("completions", {}),
    ("completions", {"n": 3, "stop": ["e "], "presence_penalty": 1}),
    ("completions", {"echo": True, "logprobs": 2}),
    ("completions", {"structured_outputs": {"json": TEXTS}}),
    ("completions", {"max_tokens": 10**6}),
    ("completions", {"max_tokens": 150, "ignore_eos": True, "stream": True}),  # hangs up
    ("chat/completions", {}),
    ("chat/completions", {"tools": [TOOL], "tool_choice": "none", "logprobs": True}),
    ("responses", {}),
]


async def mixed_requests(url, prompts, chance):
    statuses = collections.Counter()

    async def user(http):
        for prompt in prompts:
            route, settings = chance.choice(MIX)
            body = request_body(prompt, "chat" in route, max_tokens=chance.randint(1, 12))
            if route == "responses":
                body = {"input": prompt, "max_output_tokens": body["max_tokens"]}
            body |= {"stream": chance.random() < 0.5} | settings
            async with http.post(f"{url}/v1/{route}", json=body) as response:
                statuses[response.status] += 1
                if "ignore_eos" in body:
                    response.close()
                elif b'"error": {' in await response.read():
                    statuses["failed in a stream"] += 1

    async with aiohttp.ClientSession() as http:
        await asyncio.gather(*(user(http) for _ in range(32)))
    return statuses


def soak(server, text, requests):
    chance, statuses, megabytes = random.Random(0), collections.Counter(), []
    with server.awake() as url:
        for _ in range(10):
            prompts = iter(passages(text, requests // 10, (2, 30), chance))
            statuses += asyncio.run(mixed_requests(url, prompts, chance))
            megabytes.append(round(server.private_memory() / 1e6))
    return {"statuses": statuses, "MB after each tenth": megabytes}


def grammar_cost(server, text, rounds):
    """The schema cannot be met within the tokens, so both sides generate equally many."""
    sides = {"free": {"ignore_eos": True}, "held": {"structured_outputs": {"json": TEXTS}}}
    chance, rates = random.Random(0), collections.defaultdict(list)
    for users, count in [(1, 2), (16, 16)]:
        for _ in range(rounds):
            prompts = passages(text, count, (20, 30), chance)
            for side, settings in sides.items():
                settings = {"max_tokens": 96, "cache_salt": side, "top_p": 0.95} | settings
                with server.awake() as url:
                    answers = send_all(
                        url, [request_body(p, True, **settings) for p in prompts], users
                    )
                rates[f"{side}, {users}"].append(summarize(answers)["output_tokens_per_s"])
    return {name: statistics.median(values) for name, values in rates.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["soak", "grammar"])
    parser.add_argument("text", type=Path, help="a text file to take prompts from")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=10_000)
    arguments = parser.parse_args()

    text = arguments.text.read_text("utf-8-sig")
    options = ["--quantize=int8", "--speculate=off"] if arguments.check == "grammar" else []
    with tokenmill_server(arguments.model, *options) as server:
        if arguments.check == "soak":
            print(json.dumps(soak(server, text, arguments.requests)))
        else:
            print(json.dumps(grammar_cost(server, text, rounds=5)))


if __name__ == "__main__":
    main()
