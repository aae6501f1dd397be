"""Adapters that PEFT wrote, served together over one base."""

import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from torch.testing import assert_close

import tokenmill as library
from tests.helpers import load_stock, save_stock, stock_model, worst_greedy_gap
from tests.serve.service import running
from tokenmill.checkpoint.adapters import AdapterManifest
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.loading import load_engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams
from tokenmill.errors import UserError
from tokenmill.kernels.cuda.backend import CudaKernels
from tokenmill.storage import Location

SETTINGS = {
    "wide": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "odd": {
        "r": 3,
        "use_rslora": True,
        "rank_pattern": {"v_proj": 5},
        "alpha_pattern": {"v_proj": 2},
    },
}
PROMPT = list(range(7, 41))  # a full block, which adapters must not share


def with_adapters(folder, family, tokenizer):
    """The base's folder, each adapter's, and each name's model in transformers."""
    import peft

    base = save_stock(stock_model(family, vocab_size=340), tokenizer, folder / "base")
    stocks = {"": load_stock(base)}
    for name, settings in SETTINGS.items():
        config = peft.LoraConfig(
            init_lora_weights=False, fan_in_fan_out=family == "gpt2", **settings
        )
        stocks[name] = peft.get_peft_model(load_stock(base), config).eval()
        stocks[name].save_pretrained(folder / name)
    return base, {name: str(folder / name) for name in SETTINGS}, stocks


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, tokenizer):
    return with_adapters(tmp_path_factory.mktemp("adapters"), "qwen2", tokenizer)


def check_one_batch(base, adapters, stocks, tokens=12, **options):
    engine = load_engine(
        ModelFolder.open(base), EngineOptions(adapters=adapters, kv_tokens=512, **options)
    )
    greedy = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    requests = [
        engine.requests(PROMPT, SamplingParams(adapter=name, **greedy))[0] for name in stocks
    ]
    list(engine.run(requests))
    answers = [request.tokens[len(PROMPT) :] for request in requests]
    assert len(set(map(tuple, answers))) == 3
    for stock, answer in zip(stocks.values(), answers, strict=True):
        assert worst_greedy_gap(stock, PROMPT, answer) < 1e-3


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_batch_gives_each_request_pefts_answer(qwen, ranks):
    check_one_batch(*qwen, tensor_parallel=ranks, device="cpu")


def test_a_dropped_engine_frees_its_weights_at_once(qwen):
    engine = load_engine(
        ModelFolder.open(qwen[0]), EngineOptions(adapters=qwen[1], speculate="off")
    )
    held = weakref.ref(engine.sampler._kernels)
    del engine
    assert held() is None


def test_layers_that_are_stored_joined(tmp_path, tokenizer):
    check_one_batch(*with_adapters(tmp_path, "gpt2", tokenizer))


def test_the_gpu_kernels_agree(qwen, monkeypatch):
    if not torch.cuda.is_available():  # under Triton's interpreter
        interpreted = CudaKernels(torch.device("cpu"))
        monkeypatch.setattr("tokenmill.engine.loading.kernels_for", lambda *_: interpreted)
    check_one_batch(*qwen, tokens=2)


def test_the_model_field_chooses_the_adapter_and_its_template(qwen, tokenizer):
    base, adapters, _ = qwen
    tokenizer.save(Location.of(adapters["odd"]))
    Path(adapters["odd"], "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    turns, greedy = [{"role": "user", "content": "At 3"}], {"temperature": 0, "max_tokens": 9}
    here = library.load(base, adapters=adapters)
    expected = [here.generate([turns], adapter=name, **greedy)[0].text for name in ("", "wide")]
    expected += [here.generate("Q: At 3", adapter="odd", **greedy)[0].text]
    service = {"engine": EngineOptions(adapters=adapters)}
    with running(ModelFolder.open(base), service, adapters=adapters, kv_tokens=512) as served:
        names = [model.id for model in served.client.models.list()]

        def ask(name):
            return served.client.chat.completions.create(model=name, messages=turns, **greedy)

        with ThreadPoolExecutor() as users:
            replies = list(users.map(ask, names))
        with pytest.raises(openai.NotFoundError, match="m, wide, odd"):
            ask("wdie")
    assert [reply.model for reply in replies] == ["m", "wide", "odd"]
    assert [reply.choices[0].message.content for reply in replies] == expected


def test_merge(qwen, tokenmill):
    _, adapters, stocks = qwen
    assert tokenmill("merge", adapters["odd"], "--out", "merged")[0] == 0
    tokens = torch.tensor([PROMPT])
    assert_close(
        load_stock("merged")(tokens).logits, stocks["odd"](tokens).logits, atol=1e-4, rtol=0
    )
    assert "already holds" in tokenmill("merge", adapters["odd"], "--out", "merged")[2]
    assert "is an adapter" in tokenmill("generate", adapters["odd"], "At")[2]


def test_an_adapter_that_would_give_wrong_answers_is_refused(tmp_path, tokenizer):
    base, adapters, _ = with_adapters(tmp_path, "llama", tokenizer)
    narrow = save_stock(stock_model("llama", hidden_size=32), tokenizer, tmp_path / "narrow")
    with pytest.raises(UserError, match="another shape"):
        library.load(narrow, adapters=adapters)
    AdapterManifest(base="other weights").write(Location.of(adapters["odd"]))
    with pytest.raises(UserError, match="is an adapter of"):
        library.load(base, adapters=adapters)
    file = Path(adapters["wide"], "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_dora": True}))
    with pytest.raises(UserError, match="use_dora"):
        library.load(base, adapters=adapters)
