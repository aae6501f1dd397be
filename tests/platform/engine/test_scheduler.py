"""The scheduler with a stand-in for the model, whose next token depends on all that it cached."""

import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.engine.blocks import BlockPool
from tokenmill.engine.request import PENDING, Request, SamplingParams
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.speculation import Speculation

BLOCK = 4


def next_token(tokens):
    return hash(tuple(tokens)) % 50


def request_for(prompt, more, stop=frozenset(), salt=""):
    params = SamplingParams(cache_salt=salt)
    return Request(list(prompt), params, len(prompt) + more, stop, len(prompt))


def expected_outputs(request):
    tokens, outputs = list(request.tokens), []
    for position in range(request.next_output, request.max_length):
        outputs.append(next_token(tokens[:position]))
        tokens += outputs[-1:] if position == len(tokens) else []
        if tokens[position] in request.stop_tokens:
            break
    return outputs


class Model:
    """As a real layer does, it stores all of a step's tokens before it reads any."""

    def __init__(self):
        self.cache, self.latest = {}, {}

    def run(self, batch):
        def slot(request, position):
            return request.blocks[position // BLOCK], position % BLOCK

        for request, start, tokens, _ in batch:
            for position, token in enumerate(tokens, start):
                self.cache[slot(request, position)] = (
                    self.latest[request] if token == PENDING else token
                )
        picks = [
            (chunk.request, next_token(self.cache[slot(chunk.request, at)] for at in range(end)))
            for chunk in batch
            for end in chunk.picked
        ]
        self.latest = dict(picks)
        return batch, [token for _, token in picks], {}


class MostlyRight:
    cost = 0

    def __init__(self, chance):
        self.chance = chance

    def odds(self, request):
        return itertools.repeat(0.9)

    def draft(self, counts):
        drafts = {request: [] for request in counts}
        for request, draft in drafts.items():
            while len(draft) < counts[request]:
                draft.append(next_token(request.tokens + draft) + (self.chance.random() < 0.3))
        return drafts


def finish(scheduler, *requests):
    for request in requests:
        scheduler.add(request)
        while not scheduler.idle:
            batch = scheduler.schedule()
            scheduler.record(batch, [1] * sum(chunk.picks for chunk in batch), {})
    return [request.cached for request in requests]


@settings(max_examples=400)
@given(
    st.integers(),
    st.integers(8, 20),
    st.integers(1, 24),
    st.integers(1, 6),
    st.sampled_from(["plain", "overlapped", "speculating"]),
)
def test_arrivals_aborts_and_a_starved_pool(seed, blocks, budget, seats, mode):
    chance, model, unread = random.Random(seed), Model(), ([], [], {})
    scheduler, expected, received = Scheduler(BlockPool(blocks, BLOCK), budget, seats), {}, {}
    speculation = Speculation(MostlyRight(chance), scheduler, fixed_cost=30)

    def step():
        nonlocal unread
        batch = scheduler.schedule()
        batch = speculation.extend(batch) if mode == "speculating" else batch
        assert len(batch) <= seats
        assert sum(len(chunk.tokens) for chunk in batch) <= budget
        result = model.run(batch)
        if mode == "overlapped":
            result, unread = unread, result
        assert batch or result[0] or scheduler.idle
        for output in scheduler.record(*result):
            received[output.request].append(output.token)

    for _ in range(60):
        if chance.random() < 0.3:
            # Often it begins as an earlier request does, which may not have been computed yet.
            prompt = chance.choice([[], *(r.tokens for r in received)])[: chance.randint(0, 14)]
            prompt += [
                chance.randrange(50) for _ in range(chance.randint(not prompt, 16 - len(prompt)))
            ]
            request = request_for(prompt, chance.randint(1, 16), {0})
            if len(prompt) > 1 and chance.random() < 0.2:
                request = Request(prompt, request.params, len(prompt), set(), 1)
            expected[request], received[request] = expected_outputs(request), []
            scheduler.add(request)
        if expected and chance.random() < 0.05:
            aborted = chance.choice(list(expected))
            scheduler.remove(aborted)
            del expected[aborted]
        step()
    while not scheduler.idle:
        step()
    assert {request: received[request] for request in expected} == expected
    whole = request_for([99] * blocks * BLOCK, 0)
    assert scheduler.pool.admit(whole)
    assert sorted(whole.blocks) == list(range(blocks))


def test_a_long_prompt_does_not_stall_running_requests():
    scheduler, model = Scheduler(BlockPool(99, BLOCK), 8, 4), Model()
    short, long = request_for([1] * 2, 100), request_for([2] * 100, 100)
    scheduler.add(short)
    scheduler.add(long)
    for _ in range(10):
        scheduler.record(*model.run(scheduler.schedule()))
    assert (len(short.tokens), long.computed) == (12, 69)


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    scheduler = Scheduler(BlockPool(6, BLOCK), 99, 4)
    a, b, c = ([token] * 9 for token in (1, 2, 3))
    assert finish(scheduler, *(request_for(p, 1) for p in (a, b, a, c, a, b))) == [0, 0, 8, 0, 8, 4]


def test_a_prefix_is_shared_only_within_a_salt_and_a_version():
    scheduler, prompt = Scheduler(BlockPool(30, BLOCK), 99, 4), range(9)
    salted = (request_for(prompt, 1, salt=salt) for salt in ("", "a", "b", "a", ""))
    assert finish(scheduler, *salted) == [0, 0, 0, 8, 8]
    assert finish(scheduler, request_for([7, 7, 7, 7, *range(4, 9)], 1)) == [0]
    scheduler.pool.version = "new weights"
    assert finish(scheduler, request_for(prompt, 1), request_for(prompt, 1)) == [0, 8]
