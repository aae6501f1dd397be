import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import build, stored_rows, write_jsonl
from tokenmill.data import text_readers
from tokenmill.data.minhash import near_repeats, sketch
from tokenmill.errors import UserError


def words(count, seed):
    chance = random.Random(seed)
    return [f"w{chance.randrange(10**6)}" for _ in range(count)]


def sketches(texts):
    return sketch(texts, np.arange(len(texts), dtype=np.uint64) << 20)


@pytest.fixture
def cleaned(tmp_path, tokenizer):
    def clean(texts, **options):
        corpus = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
        manifest = build([corpus], tokenizer, tmp_path / "out", 0, **options)
        return manifest, list(map(tokenizer.decode, stored_rows(tmp_path / "out")))

    return clean


def test_the_first_of_each_kind_is_kept(cleaned):
    own = words(300, 0)
    chinese = "".join(chr(0x4E00 + n * 37 % 9000) for n in range(300))
    distinct = [" ".join(own), chinese, " ".join(own[:150] + words(150, 1)), "yes", "no", "!", "?"]
    near = [", ".join([*own[:99], "new", *own[100:]]).upper(), chinese[:99] + chinese[100:]]
    texts = distinct + near + distinct[::-1]
    manifest, kept = cleaned(texts, dedup="exact")
    assert (kept, manifest.exact_duplicates) == (distinct + near, 7)
    manifest, kept = cleaned(texts, dedup="near")
    assert (kept, manifest.exact_duplicates, manifest.near_duplicates) == (distinct, 7, 2)
    assert cleaned(texts)[1] == texts


def test_chats_that_differ_only_in_who_speaks_are_not_exact_copies(tmp_path, tokenizer):
    rows = [{"prompt": "a\nb", "completion": "c"}, {"prompt": "a", "completion": "b\nc"}]
    rows.append(rows[0] | {"system": "s"})
    corpus = write_jsonl(tmp_path / "rows.jsonl", rows * 2)
    assert build([corpus], tokenizer, tmp_path / "out", dedup="exact").documents == 3


def test_tool_calls_tell_chats_apart(tmp_path, tokenizer):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome")]
    rows = [{"prompt": "Q", "completion": {"role": "assistant", "tool_calls": c}} for c in calls]
    corpus = write_jsonl(tmp_path / "rows.jsonl", rows)
    assert build([corpus], tokenizer, tmp_path / "out", dedup="near").documents == 2


def test_a_long_text_loses_only_the_passage_that_overlaps(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(text_readers, "PASSAGE_CHARACTERS", 500)
    (tmp_path / "a.txt").write_text(" ".join(words(300, 0)))
    (tmp_path / "eval.txt").write_text(" ".join(words(20, 0)))
    excluded = [str(tmp_path / "eval.txt")]
    manifest = build([tmp_path / "a.txt"], tokenizer, tmp_path / "out", exclude_overlap=excluded)
    assert (manifest.documents, manifest.removed_passages) == (1, 1)


@given(st.integers(0, 400), st.integers(0, 99))
def test_sketches_estimate_the_share_of_common_runs(shared, seed):
    a = words(400, seed)
    b = a[:shared] + words(400 - shared, seed + 100)
    runs = [{tuple(text[at : at + 5]) for at in range(396)} for text in (a, b)]
    first, second = sketches([" ".join(a), " ".join(b)])
    exact = len(runs[0] & runs[1]) / len(runs[0] | runs[1])
    assert (first == second).mean() == pytest.approx(exact, abs=0.15)  # over three deviations


def test_many_short_texts_are_not_taken_for_copies():
    assert not near_repeats(sketches([f"item {number}" for number in range(200_000)])).any()


def test_an_evaluation_table_may_have_any_columns(tmp_path, cleaned):
    quoted, other = " ".join(words(20, 0)), " ".join(words(20, 1))
    (tmp_path / "eval.csv").write_text(f"premise,label\n{quoted},1\n")
    assert cleaned([quoted, other], exclude_overlap=[str(tmp_path / "eval.csv")])[1] == [other]


def test_documents_that_quote_an_evaluation_file_are_removed(tmp_path, cleaned):
    long, short, filler = words(30, 0), words(9, 1), words(20, 2)
    rows = [{"q": " ".join(long), "choices": ["the end", " ".join(short)]}]
    questions = [str(write_jsonl(tmp_path / "eval.jsonl", rows))]
    clean = [" ".join(filler + long[:12]), " ".join(long[12:24]), " ".join(short[:7]), "the end"]
    quoting = [" ".join(filler + long[5:18] + filler).title(), ";\n".join(short[1:] + filler)]
    manifest, kept = cleaned(clean + quoting, exclude_overlap=questions)
    assert (kept, manifest.overlapping_documents) == (clean, 2)

    write_jsonl(tmp_path / "eval.jsonl", [{"q": "too short"}])
    with pytest.raises(UserError, match="no text of 8 words"):
        cleaned(clean + quoting, exclude_overlap=questions)
