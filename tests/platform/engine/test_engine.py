import collections
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import load_decoder, save_stock, stock_model, worst_greedy_gap
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.engine import Engine
from tokenmill.engine.loading import load_engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams
from tokenmill.engine.shard_group import ShardGroup
from tokenmill.engine.sharding import load_shard
from tokenmill.errors import UserError
from tokenmill.kernels.cpu.backend import CpuKernels
from tokenmill.kernels.reference import ReferenceKernels

GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
BRIEF = GREEDY.model_copy(update={"max_tokens": 2})
STARVED = EngineOptions(kv_tokens=256, step_tokens=13)


def prompts(count):
    return [torch.randint(340, (1 + 7 * index,)).tolist() for index in range(count)]


@pytest.mark.parametrize("kernels", [CpuKernels(2), ReferenceKernels()], ids=["cpu", "reference"])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gpt2"])
def test_stock_greedy_tokens_under_chunking_and_preemption(
    tmp_path, tokenizer, model_type, kernels
):
    stock = stock_model(model_type)
    decoder = load_decoder(ModelFolder.open(save_stock(stock, tokenizer, tmp_path)), kernels)
    engine, batch = Engine(decoder, 8, STARVED, 384), prompts(10)
    for prompt, continuation in zip(batch, engine.generate(batch, GREEDY), strict=True):
        assert len(continuation) == 40
        assert worst_greedy_gap(stock, prompt, continuation) < 1e-4
    assert engine.scheduler.preemptions > 0


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_seeded_answer_ignores_its_neighbours(model, quantize):
    params = SamplingParams(max_tokens=40, top_p=0.9, top_k=50, seed=3)
    roomy = load_engine(model, EngineOptions(quantize=quantize, threads=1))
    starved = load_engine(model, STARVED.model_copy(update={"quantize": quantize}))
    batch = prompts(10)
    alone = [roomy.generate([prompt], params)[0] for prompt in batch]
    assert starved.generate(batch, params) == alone
    assert starved.scheduler.preemptions > 0
    assert roomy.generate(batch, params.model_copy(update={"seed": -3})) != alone


def test_draws_follow_the_distribution_that_transformers_would_use(model):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = stock_model("qwen3")(torch.tensor([[5, 6]])).logits[:, -1, :340].detach()
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(20), TopPLogitsWarper(0.8)):
        logits = warper(None, logits)
    expected = logits.softmax(-1)[0]

    engine = load_engine(model)
    for seed in range(4000):
        params = SamplingParams(max_tokens=1, temperature=0.7, top_k=20, top_p=0.8, seed=seed)
        engine.scheduler.add(*engine.requests([5, 6], params))
    counts = collections.Counter()
    while not engine.scheduler.idle:
        counts.update(output.token for output in engine.step())
    assert sorted(counts) == expected.nonzero().flatten().tolist()
    assert max(abs(count / 4000 - expected[token]) for token, count in counts.items()) < 0.025


def test_tiny_temperatures_are_greedy_and_padding_is_never_drawn(model):
    engine, batch = load_engine(model), prompts(4)
    for temperature in (1e-8, 1e-60):
        nearly = GREEDY.model_copy(update={"temperature": temperature})
        assert engine.generate(batch, nearly) == engine.generate(batch, GREEDY)
    wild = engine.generate(batch * 5, GREEDY.model_copy(update={"temperature": 100}))
    assert 330 < max(map(max, wild)) < model.tokenizer.vocab_size < model.config.vocab_size


@pytest.fixture(scope="module")
def roomy(model):
    return load_engine(model, EngineOptions(speculate="off"))


@settings(max_examples=12)
@given(st.integers(), st.booleans())
def test_arrivals_and_aborts_in_a_starved_pool_change_no_answer(model, roomy, seed, overlaps):
    engine = load_engine(
        model, STARVED.model_copy(update={"speculate": "off" if overlaps else None})
    )
    engine.overlaps, chance, expected = overlaps, random.Random(seed), {}
    common = [chance.randrange(340) for _ in range(64)]
    for _ in range(100):
        if chance.random() < 0.15:
            prompt = common[: chance.choice([0, 32, 64])] + common[-chance.randint(1, 20) :]
            params = SamplingParams(max_tokens=40, temperature=chance.choice([0, 1]), seed=seed)
            (request,) = engine.requests(prompt, params)
            expected[request] = prompt + roomy.generate([prompt], params)[0]
            engine.scheduler.add(request)
        if expected and chance.random() < 0.03:
            engine.scheduler.remove(aborted := chance.choice(list(expected)))
            del expected[aborted]
        engine.step()
    while not engine.scheduler.idle:
        engine.step()
    assert {request: request.tokens for request in expected} == expected
    assert engine.scheduler.pool.free == engine.scheduler.pool.size


@settings(max_examples=15)
@given(st.integers(0, 1000), st.booleans())
def test_endings_score_as_they_would_alone_and_spoil_no_cached_block(model, roomy, seed, overlaps):
    chance = random.Random(seed)

    def tokens(most):
        return chance.choices([5, 6], [9, 1], k=chance.randint(0, most))

    groups = [([7, *tokens(50)], [tokens(60) for _ in range(3)]) for _ in range(6)]
    engine = load_engine(model, STARVED.model_copy(update={"kv_tokens": 192, "speculate": "off"}))
    engine.overlaps = overlaps
    scored = dict(engine.score_endings(groups))
    for number, (context, endings) in enumerate(groups):
        for ending, scores in zip(endings, scored[number], strict=True):
            assert scores == roomy.score(context + ending)[len(context) - 1 :]
            assert engine.generate([context + ending], BRIEF) == roomy.generate(
                [context + ending], BRIEF
            )
    assert engine.scheduler.pool.free == engine.scheduler.pool.size


def test_what_endings_share_is_computed_once(model):
    engine, rows = load_engine(model), []
    decode = engine.runner.decode
    engine.runner.decode = lambda count: rows.append(count) or decode(count)
    dict(engine.score_endings([([1] * 10, [[2] * 7 + [3, 4], [9, 9], [2] * 7 + [5, 6]])]))
    assert sum(rows) == (10 + 8) + 2 + 2


def test_a_prompt_of_exactly_two_blocks_sent_twice(model):
    engine, prompt = load_engine(model), list(range(64))
    first, second = (engine.requests(prompt, GREEDY)[0] for _ in range(2))
    assert len([*engine.run([first]), *engine.run([second])]) == 80
    assert (first.cached, second.cached) == (0, 32)
    assert first.tokens == second.tokens
    assert worst_greedy_gap(stock_model("qwen3"), prompt, second.tokens[64:], 340) < 1e-4


def test_choices_share_their_prompt_from_the_first_step(model):
    engine, prompt = load_engine(model), list(range(70))
    params = SamplingParams(n=4, max_tokens=20, seed=1, ignore_eos=True)
    choices = engine.requests(prompt, params)
    next(outputs := engine.run(choices))
    assert engine.scheduler.pool.size - engine.scheduler.pool.free == 2 + 4
    collections.deque(outputs)
    together = [choice.tokens[70:] for choice in choices]
    assert len(set(map(tuple, together))) == 4
    assert load_engine(model, EngineOptions(max_sequences=1)).generate([prompt], params) == together


def test_an_interrupted_step_leaves_nothing_wrong_in_the_cache(model, roomy, monkeypatch):
    engine, batch = load_engine(model), [list(range(100, 170))]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine.runner, "decode", lambda rows: 1 / 0)
        engine.generate(batch, GREEDY)
    assert engine.generate(batch, GREEDY) == roomy.generate(batch, GREEDY)


def test_limits(model):
    engine = load_engine(model)
    assert len(engine.generate([[1] * 64], SamplingParams(ignore_eos=True))[0]) == 64
    for prompt in ([1] * 89, [], [340], [-1]):
        with pytest.raises(UserError):
            engine.requests(prompt, GREEDY)


def test_the_cache_is_sized_from_free_memory_and_its_type(model, monkeypatch):
    def blocks(free, **options):
        monkeypatch.setattr("tokenmill.engine.loading.available_memory", lambda: free)
        return load_engine(model, EngineOptions(device="cpu", **options)).scheduler.pool.size

    bytes_per_block = 32 * 2 * 2 * 2 * 16 * 4
    assert 0.3 * 4e6 < blocks(4e6) * bytes_per_block < 0.4 * 4e6
    assert blocks(4e6, kv_dtype="float16") == pytest.approx(2 * blocks(4e6), abs=1)
    with pytest.raises(UserError, match="too little memory"):
        blocks(1e5)
    with pytest.raises(UserError, match="kv_tokens: only"):
        blocks(4e6, kv_tokens=10_000)


def test_only_one_layer_of_experts_is_unpacked_at_a_time(tmp_path, tokenizer):
    stock = stock_model("qwen3_moe")
    folder = ModelFolder.open(save_stock(stock, tokenizer, tmp_path))
    decoder, held = load_shard(folder, CpuKernels(1), ShardGroup(0, 1)), []

    def note(*_):
        held.append([block.mlp.up.untyped_storage().nbytes() > 4 for block in decoder.blocks])

    for block in decoder.blocks:
        block.mlp.register_forward_pre_hook(note)
    engine = Engine(decoder, 4, STARVED, 384)
    note()
    assert held == [[True, False], [False, True], [False, False]]
    assert worst_greedy_gap(stock, [5], engine.generate([[5]], GREEDY)[0]) < 1e-4
