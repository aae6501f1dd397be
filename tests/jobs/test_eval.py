"""`eval`, `compare` and the gate, on real engines and a real server."""

import json
import math
from pathlib import Path

import pytest
import torch

from tests.helpers import SMOL, build, save_stock, sentences, stock_model, write_jsonl
from tests.serve.service import ADMIN_KEY, KEY, running
from tokenmill.checkpoint.folder import ModelFolder

TEXTS = sentences(30, seed=5)


@pytest.fixture(scope="module")
def stock():
    return stock_model("qwen3", vocab_size=340, max_position_embeddings=512)


@pytest.fixture(scope="module")
def models(tmp_path_factory, stock, tokenizer):
    """The second is surer of its random answers, and so worse."""
    worse, folder = (
        stock_model("qwen3", vocab_size=340, max_position_embeddings=512),
        tmp_path_factory.mktemp("models"),
    )
    worse.lm_head.weight.data *= 3
    return save_stock(stock, tokenizer, folder / "good"), save_stock(
        worse, tokenizer, folder / "bad"
    )


@pytest.fixture
def files(tmp_path):
    cuts = [text.rpartition(" ") for text in TEXTS]
    cloze = [{"context": context, "continuation": word} for context, _, word in cuts]
    choice = [
        {"query": f"{context} ", "choices": ["old barn.", word, "old pond."], "gold": 1}
        for context, _, word in cuts
    ]
    tasks = {
        "cloze": cloze,
        "choice": choice,
        "text": [{"text": text} for text in TEXTS],
        "asked": [{"prompt": text, "answer": "x"} for text in TEXTS[:4]],
    }
    return {name: write_jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in tasks.items()}


@pytest.fixture
def evaluate(tokenmill):
    def evaluate(*arguments):
        status, out, err = tokenmill("eval", *arguments, "--json")
        assert status == 0, err
        report = json.loads(out)
        saved = {t: Path(report["results"], f"{t}.jsonl").read_text() for t in report["tasks"]}
        return report["tasks"], {t: [*map(json.loads, s.splitlines())] for t, s in saved.items()}

    return evaluate


@torch.no_grad()
def logprob(stock, ids, first):
    logprobs = stock(torch.tensor([ids])).logits[0, first - 1 : -1].log_softmax(-1)
    return float(logprobs[range(len(ids) - first), ids[first:]].sum())


def test_likelihoods_are_those_of_transformers(evaluate, models, stock, tokenizer, files):
    tasks, rows = evaluate(models[0], files["cloze"], files["choice"], "--limit", 9)
    encode = tokenizer.encode_prompt
    expected = [logprob(stock, encode(t), len(encode(t.rpartition(" ")[0]))) for t in TEXTS[:9]]
    assert [row["logprob"] for row in rows["cloze"]] == pytest.approx(expected, abs=1e-3)
    assert [row["logprobs"][1] for row in rows["choice"]] == pytest.approx(expected, abs=1e-3)
    assert tasks["cloze"]["perplexity"] == pytest.approx(math.exp(-sum(expected) / 9), rel=1e-3)


def test_each_token_of_a_long_text_is_scored_once(evaluate, models, stock, tokenizer):
    Path("book.txt").write_text(text := "\n".join(TEXTS) + " é")
    tasks, rows = evaluate(models[0], "book.txt", "--window", 100)
    ids = [tokenizer.eos_id, *tokenizer.encode_prompt(text)]
    ends = [*range(101, len(ids), 100), len(ids)]
    spans = zip([1, *ends], ends, strict=False)
    total = sum(logprob(stock, ids[end - 101 : end], 101 - end + start) for start, end in spans)
    assert len(rows["book"]) > 2
    assert tasks["book"]["perplexity"] == pytest.approx(math.exp(-total / (len(ids) - 1)), rel=1e-4)
    in_bits = -total / math.log(2) / len(text.encode())
    assert tasks["book"]["bits_per_byte"] == pytest.approx(in_bits, rel=1e-4)


def test_a_url_gives_what_the_engine_does(evaluate, models, files):
    needle = {"needle": "It is 7.", "prompt": "It is?", "answer": "7", "lengths": [300, 900]}
    tasks = [*files.values(), write_jsonl(Path("needle.jsonl"), [needle]), "--max-tokens", 8]
    summaries, here = evaluate(models[0], *tasks)
    with running(ModelFolder.open(models[0])) as service:
        _, there = evaluate(f"http://127.0.0.1:{service.port}/v1#m", *tasks, "--api-key", KEY)
    assert all(here[task] == there[task] for task in ("cloze", "choice", "asked"))
    assert [row["tokens"] for row in here["text"]] == [row["tokens"] for row in there["text"]]
    for rows in (here["needle"], there["needle"]):
        assert [row["too_long"] for row in rows] == [False] * 5 + [True] * 5
    assert Path(summaries["needle"]["heat_map"]).read_bytes().startswith(b"\x89PNG")


def test_a_url_with_a_short_context_is_given_what_fits(evaluate, tokenizer, files):
    model = save_stock(stock_model("qwen3", vocab_size=340), tokenizer, "short")
    Path("book.txt").write_text("\n".join(TEXTS))
    _, here = evaluate(model, files["asked"], "book.txt")
    with running(ModelFolder.open(model)) as service:
        url = f"http://127.0.0.1:{service.port}"
        _, there = evaluate(url, files["asked"], "book.txt", "--api-key", KEY)
    assert here["asked"] == there["asked"] and all(row["reply"] for row in there["asked"])
    counts = [sum(row["tokens"] for row in rows["book"]) for rows in (here, there)]
    assert counts[1] == pytest.approx(counts[0], rel=0.02)


def test_a_real_assistant_answers_stops_and_judges(evaluate):
    tasks = {
        "facts": {"question": "What is the capital of France?", "answers": ["Paris"]},
        "graded": {"prompt": "Say hello.", "rubric": "It greets."},
    }
    files = [write_jsonl(Path(f"{name}.jsonl"), [row]) for name, row in tasks.items()]
    tasks, _ = evaluate(SMOL, *files, "--judge", SMOL, "--max-tokens", 12)
    assert (tasks["facts"]["accuracy"], tasks["facts"]["stop_rate"]) == (1, 1)
    assert tasks["graded"]["judged_rate"] == 1


def test_rows_that_the_shards_quote_are_found(evaluate, models, tokenizer, tmp_path):
    leaked = "Seven tall ships left the grey harbour before dawn and were never heard of again"
    corpus = write_jsonl(Path("c.jsonl"), [{"text": t} for t in [*TEXTS, f"So: {leaked.upper()}!"]])
    build([corpus], tokenizer, tmp_path / "shards", validation_fraction=0)
    rows = [
        {"context": text, "continuation": "x"} for text in (leaked.replace("grey", "y"), leaked)
    ]
    tasks, rows = evaluate(models[0], write_jsonl(Path("t.jsonl"), rows), "--shards", "shards")
    assert [row["in_training_data"] for row in rows["t"]] == [False, True]
    overlap = tasks["t"]["overlap"]
    assert (overlap["rows"], overlap["share_scanned"]) == (1, 1)
    clean = math.exp(-rows["t"][0]["logprob"])
    assert overlap["scores_without_them"]["perplexity"] == pytest.approx(clean)


def test_compare_fails_only_on_a_regression(tokenmill, evaluate, models, files):
    good, bad = models
    evaluate(good, files["text"], "--out", "a")
    evaluate(bad, files["text"], "--out", "b")
    status, out, _ = tokenmill("compare", "a", "b", "--json")
    found = json.loads(out)["tasks"]["text"]["metrics"]["bits_per_byte"]
    assert (status, json.loads(out)["regressions"]) == (1, ["text"])
    assert 0 < found["interval"][0] < found["b"] - found["a"] < found["interval"][1]
    assert tokenmill("compare", "a", "b", "--tolerance", found["difference"])[0] == 0
    assert "better" in tokenmill("compare", bad, "a", files["text"])[1]
    assert "no clear change" in tokenmill("compare", "a", good, files["text"])[1]
    assert "other rows" in tokenmill("compare", "a", bad, files["text"], "--limit", 5)[2]
    assert "choose another --out" in tokenmill("eval", bad, files["text"], "--out", "a")[2]


def test_a_gate_keeps_a_worse_model_out_of_service(tokenmill, models, files):
    good, bad = models
    with running(ModelFolder.open(bad)) as service:
        url = f"http://127.0.0.1:{service.port}"
        gate = "--gate", files["text"], "--url", url, "--admin-key", ADMIN_KEY
        before = service.client.models.retrieve("m").version
        assert tokenmill("promote", good, *gate)[0] == 0
        assert tokenmill("promote", bad, *gate)[0] == 1
        stale = json.dumps({"model": bad, "replaces": before})
        assert service.send("POST", "/admin/promote", stale, ADMIN_KEY).getresponse().status == 400
        assert service.client.models.retrieve("m").version.startswith("good@")
