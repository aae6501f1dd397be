import pytest

from tests.helpers import GPT2, SMOL, load_stock, sentences, worst_greedy_gap
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.loading import load_engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_stock_greedy_tokens_alone_and_in_a_starved_batch(name):
    model, stock = ModelFolder.open(name), load_stock(name)
    engine = load_engine(model, EngineOptions(kv_tokens=384, step_tokens=24))
    prompts = [model.tokenizer.encode_prompt(text) for text in sentences(16)]
    greedy = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
    alone, together = engine.generate(prompts[:1], greedy), engine.generate(prompts, greedy)
    assert engine.scheduler.preemptions > 0
    assert alone[0] == together[0]
    for prompt, continuation in zip(prompts, together, strict=True):
        assert worst_greedy_gap(stock, prompt, continuation) < 1e-3
