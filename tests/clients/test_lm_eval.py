"""lm-eval's own back end for servers must score as its back end for transformers does."""

import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

from tests.helpers import sentences
from tests.serve.service import KEY


def instances(kind, arguments):
    return [Instance(kind, {}, each, number) for number, each in enumerate(arguments)]


def test_local_completions_agrees_with_hf(service, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    shared = {"batch_size": 3, "max_length": 256}
    url = f"http://127.0.0.1:{service.port}/v1/completions"
    ours = get_model("local-completions")(base_url=url, model="m", tokenizer=model.source, **shared)
    theirs = get_model("hf")(pretrained=model.source, device="cpu", dtype="float32", **shared)

    texts = sentences(6)
    pairs = instances("loglikelihood", [(text[:12], text[12:]) for text in texts * 2])
    for (a, greedy_a), (b, greedy_b) in zip(
        ours.loglikelihood(pairs), theirs.loglikelihood(pairs), strict=True
    ):
        assert (a, greedy_a) == (pytest.approx(b, rel=1e-4), greedy_b)
    whole = instances("loglikelihood_rolling", [(text,) for text in texts])
    assert ours.loglikelihood_rolling(whole) == pytest.approx(
        theirs.loglikelihood_rolling(whole), rel=1e-4
    )
    settings = {"until": ["\n"], "max_gen_toks": 12, "do_sample": False}
    asked = instances("generate_until", [(text, settings) for text in texts])
    assert ours.generate_until(asked) == theirs.generate_until(asked)
