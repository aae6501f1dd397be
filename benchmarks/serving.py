"""`tokenmill serve` against llama-server over HTTP, and against our own engine without HTTP.

The sides take turns at the same requests, and the medians of the rounds are reported. Only the
rewriting workload has speculation on. The peer samples with its own defaults for top-k and min-p,
which are its fastest.
"""

import argparse
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks.servers import SAMPLED, gguf_file, llama_server, tokenmill_server
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.loading import load_engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams
from tokenmill_jobs.bench_job import passages, request_body, send_all, summarize

REWRITE = 'Fix the grammar in this text, changing as little as you can:\n\n"{}"'
PEER_LOOKUP = ["--spec-type=ngram-simple", "--spec-ngram-simple-size-n=3"]
PEER_LOOKUP += ["--spec-ngram-simple-size-m=12"]


@dataclass(frozen=True)
class Workload:
    users: int
    requests: int
    words: tuple[int, int]
    tokens: tuple[int, int]
    counted: str = "output_tokens_per_s"


WORKLOADS = {
    "concurrency-16": Workload(16, 24, (30, 160), (32, 128)),
    "prompts": Workload(1, 2, (700, 800), (1, 1), "prompt_tokens_per_s"),
    "concurrency-1": Workload(1, 3, (30, 160), (32, 128)),
}


class Bench:
    def __init__(self, arguments, file):
        self.arguments, self.file = arguments, file
        self.text, self.chance = arguments.text.read_text("utf-8-sig"), random.Random(0)
        self.model = ModelFolder.open(arguments.model)
        self.quantize = "int8" if arguments.int8 else None

    def ours(self, speculate):
        options = [f"--quantize={self.quantize}"] if self.quantize else []
        return tokenmill_server(self.arguments.model, f"--speculate={speculate}", *options)

    def peer(self, users, tokens, *options):
        # Without --cache-ram 0 it would also copy each finished request's cache aside.
        sizes = ["-np", users, "-c", tokens, "--cache-ram", 0, "--kv-unified"]
        options = [*options, *self.arguments.peer_option]
        words = [word for option in options for word in option.split("=")]
        return llama_server(self.arguments.programs, self.file, *sizes, *words)

    def bodies(self, load):
        return [
            request_body(prompt, False, max_tokens=self.chance.randint(*load.tokens), **SAMPLED)
            for prompt in passages(self.text, load.requests, load.words, self.chance)
        ]

    def warm_up(self, server):
        with server.awake() as url:
            send_all(url, self.bodies(Workload(2, 2, (20, 40), (4, 8))), 2)

    def plain(self, names):
        engine = load_engine(self.model, EngineOptions(quantize=self.quantize, speculate="off"))
        self.in_process(engine, self.bodies(Workload(2, 2, (20, 40), (4, 8))), 2)
        with self.ours("off") as ours:
            self.warm_up(ours)
            for name in names:
                load, rates = WORKLOADS[name], defaultdict(list)
                room = load.users * 2 * (load.words[1] + load.tokens[1])
                with self.peer(load.users, room) as peer:
                    self.warm_up(peer)
                    for _ in range(self.arguments.rounds):
                        bodies = self.bodies(load)
                        for side, server in (("peer", peer), ("ours", ours)):
                            with server.awake() as url:
                                result = summarize(send_all(url, bodies, load.users))
                            rates[side].append(result[load.counted])
                        seconds = self.in_process(engine, bodies, load.users)
                        rates["in process"].append(result[load.counted[:-6]] / seconds)
                self.report(name, rates)
            if self.model.config.context > 2100:
                self.cached_prefix(ours)

    def in_process(self, engine, bodies, users):
        """The seconds that the same users would take."""
        began, waiting, scheduler = time.perf_counter(), bodies[::-1], engine.scheduler
        while waiting or not scheduler.idle:
            while waiting and len(scheduler.running) + len(scheduler.waiting) < users:
                settings = dict(waiting.pop())
                prompt = self.model.tokenizer.encode_prompt(settings.pop("prompt"))
                scheduler.add(*engine.requests(prompt, SamplingParams(**settings)))
            engine.step()
        return time.perf_counter() - began

    def cached_prefix(self, server):
        """2,000 tokens, and then 20 that differ."""
        waits = defaultdict(list)
        for _ in range(self.arguments.rounds):
            (text,) = passages(self.text, 1, (2040, 2040), self.chance)
            tokens = self.model.tokenizer.encode_prompt(text)
            with server.awake() as url:
                for kind, tail in (("cold", tokens[2000:2020]), ("cached", tokens[2020:2040])):
                    body = request_body(tokens[:2000] + tail, False, max_tokens=1)
                    waits[kind].append(summarize(send_all(url, [body], 1))["first_token_ms"]["p50"])
        self.report("first token, ms", waits)

    def rewriting(self):
        """A passage counts unless some side's answer to it loops."""
        rates, looped = defaultdict(list), 0
        with contextlib.ExitStack() as stack:
            servers = {
                "ours": stack.enter_context(self.ours("lookup")),
                "peer": stack.enter_context(self.peer(1, 1024)),
                "peer with lookup": stack.enter_context(self.peer(1, 1024, *PEER_LOOKUP)),
            }
            for server in servers.values():
                self.warm_up(server)
            for passage in passages(self.text, 40, (80, 140), self.chance):
                body = request_body(REWRITE.format(passage), True, max_tokens=200, temperature=0)
                answers = {}
                for side, server in servers.items():
                    with server.awake() as url:
                        (answers[side],) = send_all(url, [body], 1)
                    if loops(answers[side].text):
                        looped += 1
                        break
                else:
                    for side, answer in answers.items():
                        rates[side].append(summarize([answer])["output_tokens_per_s"])
                    if len(rates["ours"]) == self.arguments.rounds + 2:
                        break
        self.report("rewriting", rates, looped=looped)

    def report(self, name, rates, **extra):
        medians = {side: round(statistics.median(values), 1) for side, values in rates.items()}
        if "peer" in medians:
            extra["ratio"] = round(medians["ours"] / medians["peer"], 2)
        rounds = {side: [round(value) for value in values] for side, values in rates.items()}
        row = {"workload": name, "quantize": self.quantize, **medians, **extra, "rounds": rounds}
        print(json.dumps(row), flush=True)


def loops(text):
    """Whether any eight words in a row come twice."""
    words = text.split()
    runs = [tuple(words[start : start + 8]) for start in range(len(words) - 7)]
    return len(set(runs)) < len(runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file to take prompts from")
    parser.add_argument("programs", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--int8", action="store_true", help="against Q8_0, instead of f16")
    parser.add_argument("--workloads", nargs="+", default=[*WORKLOADS, "rewriting"])
    parser.add_argument("--peer-option", action="append", default=[])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        kind = "Q8_0" if arguments.int8 else "f16"
        bench = Bench(arguments, gguf_file(arguments.programs, arguments.model, kind, folder))
        if plain := [name for name in arguments.workloads if name != "rewriting"]:
            bench.plain(plain)
        if "rewriting" in arguments.workloads:
            bench.rewriting()


if __name__ == "__main__":
    main()
