"""The scheduler with a stand-in for the model, whose next token depends on all that it cached."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.engine.blocks import BlockPool
from tokenmill.engine.request import Request, SamplingParams
from tokenmill.engine.scheduler import Scheduler

BLOCK = 4


def next_token(tokens):
    return hash(tuple(tokens)) % 50


def expected_tokens(request):
    tokens = list(request.tokens)
    while True:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens or len(tokens) == request.max_length:
            return tokens


def step(scheduler, cache):
    batch, tokens = scheduler.schedule(), []
    for chunk in batch:
        request, start, end = chunk
        slots = [(request.blocks[at // BLOCK], at % BLOCK) for at in range(end)]
        cache.update(zip(slots[start:], request.tokens[start:end], strict=True))
        if chunk.samples:
            tokens.append(next_token([cache[slot] for slot in slots]))
    scheduler.record(batch, tokens)
    return batch


@settings(max_examples=200)
@given(st.integers(), st.integers(8, 20), st.integers(1, 24), st.integers(1, 6))
def test_arrivals_aborts_and_a_starved_pool(seed, blocks, budget, seats):
    chance, cache, expected = random.Random(seed), {}, {}
    scheduler = Scheduler(BlockPool(blocks, BLOCK), budget, seats)
    for _ in range(60):
        if chance.random() < 0.3:
            prompt = [chance.randrange(50) for _ in range(chance.randint(1, 16))]
            request = Request(prompt, SamplingParams(), len(prompt) + chance.randint(1, 16), {0})
            expected[request] = expected_tokens(request)
            scheduler.add(request)
        if expected and chance.random() < 0.05:
            aborted = chance.choice(list(expected))
            scheduler.remove(aborted)
            del expected[aborted]
        busy, batch = not scheduler.idle, step(scheduler, cache)
        assert bool(batch) == busy
        assert len(batch) <= seats
        assert sum(chunk.end - chunk.start for chunk in batch) <= budget
    while not scheduler.idle:
        assert step(scheduler, cache)
    assert {request: request.tokens for request in expected} == expected
    assert sorted(scheduler.pool.free) == list(range(blocks))


def test_a_long_prompt_does_not_stall_running_requests():
    scheduler, cache = Scheduler(BlockPool(99, BLOCK), 8, 4), {}
    short, long = (Request([1] * n, SamplingParams(), 200, frozenset()) for n in (2, 100))
    scheduler.add(short)
    scheduler.add(long)
    for _ in range(10):
        step(scheduler, cache)
    assert (len(short.tokens), long.computed) == (12, 69)
