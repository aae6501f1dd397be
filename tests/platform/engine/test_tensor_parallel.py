"""Two real processes over gloo."""

import gc

import psutil
import pytest

from tests.helpers import save_stock, stock_model, worst_greedy_gap
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.loading import load_engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams
from tokenmill.errors import JobFailed, UserError

GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
TWO = EngineOptions(tensor_parallel=2, device="cpu", kv_tokens=96, step_tokens=24)
PROMPTS = [list(range(40)), [7], [8, 9]]


def load_with_follower(folder):
    before = psutil.Process().children()
    engine = load_engine(ModelFolder.open(folder), TWO)
    (follower,) = set(psutil.Process().children()) - set(before)
    return engine, follower


def check_greedy(engine, stock):
    for prompt, continuation in zip(PROMPTS, engine.generate(PROMPTS, GREEDY), strict=True):
        assert len(continuation) == 20
        assert worst_greedy_gap(stock, prompt, continuation, 340) < 1e-4


def test_uneven_shares_of_experts_and_heads_and_a_clean_end(tmp_path, tokenizer):
    stock = stock_model("qwen3_moe", num_attention_heads=6, num_key_value_heads=3)
    engine, follower = load_with_follower(save_stock(stock, tokenizer, tmp_path))
    check_greedy(engine, stock)
    assert {c.laddr.ip for c in follower.net_connections()} == {"127.0.0.1"}
    del engine
    gc.collect()
    assert not follower.is_running()


def test_biases_count_once_and_a_lost_rank_is_an_error(tmp_path, tokenizer):
    stock = stock_model("gpt2")
    engine, follower = load_with_follower(save_stock(stock, tokenizer, tmp_path))
    check_greedy(engine, stock)
    follower.kill()
    with pytest.raises((RuntimeError, BrokenPipeError)):
        engine.generate(PROMPTS, GREEDY)
    with pytest.raises(JobFailed, match="load the model again"):
        engine.generate(PROMPTS, GREEDY)


def test_more_ranks_than_kv_heads_are_refused(model):
    with pytest.raises(UserError, match="at most 2"):
        load_engine(model, EngineOptions(tensor_parallel=3))
