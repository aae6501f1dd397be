import pytest
import torch
import transformers

import tokenmill
from tests.helpers import save_stock, sentences, stock_model

SEEDED = {"max_tokens": 30, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    stock = stock_model("qwen3", vocab_size=tokenizer.vocab_size)
    return save_stock(stock, tokenizer, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    return tokenmill.load(folder, step_tokens=24)


def test_text_ids_and_chats_generate_as_one_batch(model, folder):
    stock = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "Hi"}]
    chat_ids = stock.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    results = model.generate(["At 3", stock("At 3").input_ids, chat, chat_ids], **SEEDED)
    assert results[0] == results[1] != results[2] == results[3]
    assert (len(results[0].tokens), results[0].finish_reason) == (30, "length")
    assert results[0].text == stock.decode(results[0].tokens, skip_special_tokens=True)
    assert "".join(piece.text for piece in model.stream("At 3", **SEEDED)) == results[0].text
    assert len(model.generate(["a", "b"], n=3, max_tokens=1)) == 6


def test_a_stop_string_ends_one_answer(model):
    first, second = model.generate(["At", "the"], **SEEDED)
    stopped, other = model.generate(["At", "the"], stop=first.text[10:16], **SEEDED)
    assert (stopped.text, stopped.finish_reason, other) == (first.text[:10], "stop", second)


@pytest.mark.parametrize(
    ("kv_dtype", "tolerance"), [(None, 1e-4), ("float16", 0.01), ("bfloat16", 0.1), ("int8", 0.1)]
)
def test_scores_are_those_of_transformers_up_to_a_full_context(folder, kv_dtype, tolerance):
    model = tokenmill.load(folder, kv_dtype=kv_dtype, step_tokens=24)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(" ".join(sentences(9))).input_ids[:128]
    with torch.no_grad():
        logits = stock_model("qwen3", vocab_size=340)(torch.tensor([ids])).logits[0, :-1]
    expected = logits.log_softmax(-1)[range(127), ids[1:]].tolist()
    for _ in ("cold", "cached"):
        scores = model.score(ids)
        assert [score.token for score in scores] == ids[1:]
        assert [score.logprob for score in scores] == pytest.approx(expected, abs=tolerance)
    assert model.score([5]) == []


def test_an_open_stream_holds_the_model_until_it_is_closed(model):
    next(stream := model.stream("At", **SEEDED))
    with pytest.raises(tokenmill.UserError, match="busy"):
        model.generate("At")
    stream.close()
    assert len(model.generate("At", **SEEDED)[0].tokens) == 30


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        (["a"], {"temprature": 1}, "temprature: unknown key"),
        (["a"], {"max_tokens": 999}, "the limit is 128"),
        ([1, 2], {}, "a list of prompts"),
        ([{"role": "user", "content": "Hi"}], {}, "a list of prompts"),
        ([[{"role": "user"}]], {}, "a role and a content"),
        ([[999]], {}, "token ids"),
        (["\ud800"], {}, "UTF-8"),
    ],
)
def test_mistakes_are_named(model, prompts, settings, message):
    with pytest.raises(tokenmill.UserError, match=message):
        model.generate(prompts, **settings)
