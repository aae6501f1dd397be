import pytest
import torch

from tests.helpers import load_decoder, save_stock, sentences, stock_model
from tokenmill.engine.draft_model import DraftModel
from tokenmill.engine.engine import Engine
from tokenmill.engine.loading import load_engine
from tokenmill.engine.lookup import PromptLookup
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import Request, SamplingParams
from tokenmill.errors import UserError
from tokenmill.kernels.cpu.backend import CpuKernels
from tokenmill.text.tokenizer_training import train_tokenizer

OFF = EngineOptions(speculate="off")
PROMPTS = [[5, 6, 7], list(range(40)), [9]]


def sampled(temperature, tokens=80):
    return SamplingParams(max_tokens=tokens, temperature=temperature, seed=2, ignore_eos=True)


def count_steps(engine, prompts, params):
    step, calls = engine.step, []
    engine.step = lambda: calls.append(1) or step()
    return engine.generate(prompts, params), len(calls)


def with_draft(model, draft_kernels, blocks, options):
    draft = DraftModel(load_decoder(model, draft_kernels), blocks, options, 340, cost=0.1)
    return Engine(load_decoder(model, CpuKernels(2)), blocks, options, 340, drafter=draft)


def test_lookup_gives_the_same_tokens_in_fewer_steps(model):
    plain = load_engine(model, OFF).generate(PROMPTS, sampled(0))
    guessed, steps = count_steps(load_engine(model), PROMPTS[:1], sampled(0))
    assert guessed == plain[:1]
    assert steps < 60
    assert load_engine(model).generate(PROMPTS, sampled(0)) == plain


def test_lookup_follows_the_longest_match():
    lookup, tokens = PromptLookup(), [1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3]
    request = Request(tokens, SamplingParams(), 99, frozenset(), len(tokens))
    assert len(list(lookup.odds(request))) == 8
    assert lookup.draft({request: 2}) == {request: [4, 5]}
    tokens.append(8)
    assert list(lookup.odds(request)) == []


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_draft_model_gives_the_same_tokens_in_fewer_steps(model, temperature):
    """The draft is the model itself in int4, so it is often right and often wrong."""
    plain = load_engine(model, OFF).generate(PROMPTS, sampled(temperature))
    engine = with_draft(model, CpuKernels(2, "int4"), 20, OFF)
    guessed, steps = count_steps(engine, PROMPTS, sampled(temperature))
    assert guessed == plain
    assert steps < 60
    starved = with_draft(model, CpuKernels(2, "int4"), 5, EngineOptions(step_tokens=9))
    assert starved.generate(PROMPTS, sampled(temperature)) == plain
    assert starved.scheduler.preemptions > 0


def test_an_exact_draft_is_always_right_even_after_a_cached_prefix(model):
    engine = with_draft(model, CpuKernels(2), 20, OFF)
    for _ in range(2):
        before = engine.speculation.drafted
        _, steps = count_steps(engine, PROMPTS[1:2], sampled(1))
        assert steps + engine.speculation.drafted - before == 80
        assert steps < 25


def test_guessing_backs_off_when_it_does_not_pay(model, tokenizer, tmp_path):
    stranger = stock_model("llama", num_hidden_layers=1, hidden_size=16, intermediate_size=8)
    options = EngineOptions(speculate=save_stock(stranger, tokenizer, tmp_path))
    engine, params = load_engine(model, options), sampled(0, 120)
    assert engine.generate([[5]], params) == load_engine(model, OFF).generate([[5]], params)
    assert 0 < engine.speculation.drafted < 40

    lookup = load_engine(model)
    lookup.generate([torch.randint(340, (60,)).tolist() for _ in range(16)], sampled(100, 60))
    assert lookup.speculation.drafted < 16


def test_a_draft_must_share_the_tokenizer(model, tmp_path):
    other = save_stock(stock_model("llama"), train_tokenizer(sentences(50), 300), tmp_path)
    with pytest.raises(UserError, match="another tokenizer"):
        load_engine(model, EngineOptions(speculate=other))
