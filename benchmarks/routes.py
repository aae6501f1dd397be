"""The service's part of `benchmarks.interfaces`: its start, routes and loads, beside llama.cpp."""

import contextlib
import http.client
import json
import random
import statistics
import time
import timeit

import torch

from benchmarks.servers import SAMPLED, gguf_file, llama_server, running
from benchmarks.workshop import CHAT
from tokenmill.kernels.cpu.memory import huge_empty
from tokenmill_jobs.bench_job import passages, request_body, send_all

_LOADS = {"64 users, 32 tokens each": (64, (10, 40), 32), "1 user, 64 tokens": (1, (30, 30), 64)}
_MODELS = {"SmolLM2": CHAT, "another shape": "wide", "MoE": "moe"}
_HELLO = [{"role": "user", "content": "Hello"}]
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_JSON = {"type": "json_schema", "json_schema": {"name": "place", "schema": _SCHEMA}}


def starts(bench):
    """One at a time: Ray takes seconds longer to start beside one that is suspended."""
    for name, model in _MODELS.items():
        times = []
        for launch in _launches(bench, model):
            began = time.perf_counter()
            with launch as server:
                ready = time.perf_counter() - began
                times.append(ready + _seconds(server, [{"prompt": "It", "max_tokens": 1}]))
        _row(bench, f"`serve`, {name}: the first token", times)


def measure(bench):
    text, chance = bench.arguments.text.read_text(), random.Random(0)

    def load(users, words, tokens):
        prompts = passages(text, users, words, chance)
        return [request_body(prompt, False, max_tokens=tokens, **SAMPLED) for prompt in prompts]

    for name, model in _MODELS.items():
        with contextlib.ExitStack() as stack:
            servers = [*map(stack.enter_context, _launches(bench, model))]
            for title, sizes in _LOADS.items():
                rounds = [load(*sizes) for _ in range(3)]
                times = [[_seconds(server, bodies) for server in servers] for bodies in rounds]
                medians = [*map(statistics.median, zip(*times, strict=True))]
                _row(bench, f"{name}, {title}", medians)
            if model == CHAT:
                bench.row(
                    "the same", medians[:-1], "reading the weights 64 times", _reading(64 * 270e6)
                )
                long = [_long(servers[0], text)]
                _row(bench, "8,000 tokens, and 32 more", [_seconds(s, long) for s in servers])
                _each_route(bench, servers, text)
                _adapters(bench, servers[:-1], load)
            elif model == "wide":
                _orders(bench, servers[:-1])


def _reading(size):
    """The seconds that all cores take over that many bytes, at their best."""
    weights = huge_empty(1 << 27, dtype=torch.float32).fill_(1)
    return min(timeit.repeat(weights.sum, number=1, repeat=9)) * size / weights.nbytes


def _row(bench, name, values):
    bench.row(name, values[:-1], "llama-server", values[-1])


def _launches(bench, model):
    """Each install's server, and then the peer's."""
    adapter = [f"--adapter=tuned={bench.folder / 'adapter'}"] * (model == CHAT)
    model = model if model == CHAT else str(bench.folder / model)
    (files := bench.folder / f"gguf-{len(model)}").mkdir(exist_ok=True)
    peer = bench.arguments.programs, gguf_file(bench.arguments.programs, model, "f16", files)
    sizes = "-np", 64, "-c", 8192, "--cache-ram", 0, "--kv-unified", "--metrics"
    options = "--speculate=off", *adapter
    launches = [
        running(own / "tokenmill", "serve", model, *options, f"--state={files}/{number}")
        for number, own in enumerate(bench.installs)
    ]
    return [*launches, llama_server(*peer, *sizes)]


def _seconds(server, bodies):
    with server.awake() as url:
        answers = send_all(url, bodies, len(bodies))
    return max(answer.arrivals[-1] for answer in answers) - min(answer.sent for answer in answers)


def _call(url, route, body=None):
    """The answer, and the median milliseconds of nine calls."""
    connection, times = http.client.HTTPConnection(url.removeprefix("http://")), []
    for _ in range(9):
        began = time.perf_counter()
        connection.request("POST" if body else "GET", route, body and json.dumps(body))
        response = connection.getresponse()
        answer = response.read()
        times.append(time.perf_counter() - began)
        assert response.status == 200, (route, answer)
    return answer, 1000 * statistics.median(times)


def _long(server, text):
    with server.awake() as url:
        ids = json.loads(_call(url, "/tokenize", {"prompt": text[:60_000]})[0])["tokens"]
    return {"prompt": ids[:8000], "max_tokens": 32, **SAMPLED}


def _each_route(bench, servers, text):
    def chat(**more):
        return {"model": CHAT, "messages": _HELLO, "max_tokens": 1} | more

    for route, title, body in (
        ("/health", "", None),
        ("/v1/models", "", None),
        ("/metrics", "", None),
        ("/tokenize", ", 30 kB", {"prompt": text[:30_000]}),
        ("/detokenize", ", 8,000 tokens", {"tokens": list(range(100, 8100))}),
        ("/v1/completions", ", one token", {"model": CHAT, "prompt": "It", "max_tokens": 1}),
        ("/v1/chat/completions", ", one token", chat()),
        ("/v1/chat/completions", ", with a schema", chat(response_format=_JSON)),
        ("/v1/responses", ", one token", {"model": CHAT, "input": "Hi", "max_output_tokens": 1}),
    ):
        times = []
        for server in servers:
            is_peers = server is servers[-1] and route == "/tokenize"
            with server.awake() as url:
                times.append(
                    _call(url, route, {"content": body["prompt"]} if is_peers else body)[1]
                )
        _row(bench, f"`{route}`{title}, in ms", times)


def _adapters(bench, servers, load):
    plain, mixed = load(16, (25, 25), 32), load(16, (25, 25), 32)
    mixed = [body | {"model": ("tuned", CHAT)[n % 2]} for n, body in enumerate(mixed)]
    times = [_seconds(server, mixed) for server in servers]
    bench.row("16 users, half on an adapter", times, "none on it", _seconds(servers[-1], plain))


def _orders(bench, servers):
    for name, words in {
        "`promote`": "promote moe --url",
        "`rollback`": "rollback --url",
        "`promote --gate`, 16 replies": "promote moe --gate few.jsonl --tolerance 1 --url",
        "`bench`, one request": "bench --concurrency 1 --requests 1 --max-tokens 2",
    }.items():
        times = []
        for own, server in zip(bench.installs, servers, strict=True):
            with server.awake() as url:
                times.append(bench.timed(own / "tokenmill", *words.split(), url)[0])
        bench.row(name, times)
