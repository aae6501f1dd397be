import collections

import pytest
import torch

from tests.helpers import save_stock, stock_model, worst_greedy_gap
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import load_decoder
from tokenmill.engine.engine import Engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams
from tokenmill.errors import UserError
from tokenmill.kernels.cpu.backend import CpuKernels
from tokenmill.kernels.reference import ReferenceKernels

GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
STARVED = EngineOptions(kv_tokens=256, step_tokens=13)


def prompts(count):
    return [torch.randint(340, (1 + 7 * index,)).tolist() for index in range(count)]


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    return ModelFolder.open(
        save_stock(stock_model("qwen3"), tokenizer, tmp_path_factory.mktemp("m"))
    )


@pytest.mark.parametrize("kernels", [CpuKernels(2), ReferenceKernels()], ids=["cpu", "reference"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_moe", "gpt2"])
def test_stock_greedy_tokens_under_chunking_and_preemption(
    tmp_path, tokenizer, model_type, kernels
):
    stock = stock_model(model_type)
    decoder = load_decoder(ModelFolder.open(save_stock(stock, tokenizer, tmp_path)), kernels)
    engine, batch = Engine(decoder, STARVED, 384, frozenset()), prompts(10)
    for prompt, continuation in zip(batch, engine.generate(batch, GREEDY), strict=True):
        assert len(continuation) == 40
        assert worst_greedy_gap(stock, prompt, continuation) < 1e-4
    assert engine.scheduler.preemptions > 0


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_seeded_answer_ignores_its_neighbours(model, quantize):
    params = SamplingParams(max_tokens=40, top_p=0.9, top_k=50, seed=3)
    roomy = Engine.load(model, EngineOptions(quantize=quantize, threads=1))
    starved = Engine.load(model, STARVED.model_copy(update={"quantize": quantize}))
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

    engine = Engine.load(model)
    for seed in range(4000):
        params = SamplingParams(max_tokens=1, temperature=0.7, top_k=20, top_p=0.8, seed=seed)
        engine.scheduler.add(engine.request([5, 6], params))
    counts = collections.Counter()
    while not engine.scheduler.idle:
        counts.update(output.token for output in engine.step())
    assert sorted(counts) == expected.nonzero().flatten().tolist()
    assert max(abs(count / 4000 - expected[token]) for token, count in counts.items()) < 0.025


def test_tiny_temperatures_are_greedy_and_padding_is_never_drawn(model):
    engine, batch = Engine.load(model), prompts(4)
    for temperature in (1e-8, 1e-60):
        nearly = GREEDY.model_copy(update={"temperature": temperature})
        assert engine.generate(batch, nearly) == engine.generate(batch, GREEDY)
    wild = engine.generate(batch * 5, GREEDY.model_copy(update={"temperature": 100}))
    assert 330 < max(map(max, wild)) < model.tokenizer.vocab_size < model.config.vocab_size


def test_limits(model):
    engine = Engine.load(model)
    assert len(engine.generate([[1] * 64], SamplingParams(ignore_eos=True))[0]) == 64
    for prompt in ([1] * 89, [], [340], [-1]):
        with pytest.raises(UserError):
            engine.request(prompt, GREEDY)
