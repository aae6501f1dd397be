import json

import numpy as np
import pyarrow as pa
import pytest
import tokenizers

from tests.helpers import build, sentences, stored_rows, with_backend, write_jsonl
from tokenmill.data import pieces, shards, text_readers
from tokenmill.data.build import build_shards, run_here
from tokenmill.data.inspection import decoded_rows, row_lengths
from tokenmill.data.loader import Loader
from tokenmill.data.mixture import Mixture
from tokenmill.data.options import BuildOptions
from tokenmill.data.packing import NO_LABEL
from tokenmill.data.rows import TokenRows
from tokenmill.data.shards import DataManifest, Shard, ShardWriter
from tokenmill.data.sources import find_sources
from tokenmill.errors import InUse, UserError
from tokenmill.storage import Location


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in sentences(50)])


def test_every_document_is_kept_and_copies_share_a_split(tmp_path, tokenizer):
    texts = sentences(300) * 2
    corpus = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in [*texts, " ", ""]])
    manifest = build([corpus], tokenizer, tmp_path / "out", 0.1)
    train, held = (
        [*map(tokenizer.decode, stored_rows(tmp_path / "out", s))] for s in ("train", "validation")
    )
    assert sorted(train + held) == sorted(texts)
    assert 30 < len(held) < 100
    assert not set(train) & set(held)
    assert (manifest.documents, manifest.empty_documents) == (600, 2)


def test_a_book_gives_its_end_to_validation(tmp_path, tokenizer):
    (tmp_path / "book.txt").write_text(book := "\n".join(sentences(1000)))
    build([tmp_path / "book.txt"], tokenizer, tmp_path / "out", 0.1)
    (head,), (tail,) = (stored_rows(tmp_path / "out", split) for split in ("train", "validation"))
    assert tokenizer.decode(head + tail) == book
    assert len(tail) == round(0.1 * len(head + tail))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_tiny_corpus_still_has_both_splits(tmp_path, tokenizer, count):
    corpus = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in sentences(count)])
    manifest = build([corpus], tokenizer, tmp_path / "out", 0.01)
    assert [shard.split for shard in manifest.shards] == ["train", "validation"]


def test_chats_keep_their_loss_mask(tmp_path, tokenizer):
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Here."}]
    corpus = write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat}, {"text": "Plain."}])
    manifest, out = build([corpus], tokenizer, tmp_path / "out", 0), Location.of(tmp_path / "out")
    learned = [[s["text"] for s in row if s["learned"]] for row in decoded_rows(out, manifest)]
    assert learned == [["Here.<|im_end|>"], ["Plain.<|endoftext|>"]]
    labels = Loader(Mixture.read({str(out): 1}), "train", 64).rows([(0, 0)]).labels
    assert tokenizer.decode(labels[labels != NO_LABEL].tolist()) == "Here.lain."


def test_rebuilding(tmp_path, tokenizer, corpus):
    out = tmp_path / "out"
    first = build([corpus], tokenizer, out)
    written = {file: file.stat().st_mtime_ns for file in out.iterdir()}
    assert build([corpus], tokenizer, out) == first
    assert {file: file.stat().st_mtime_ns for file in out.iterdir()} == written

    (tmp_path / "bad.jsonl").write_text('{"text')
    with pytest.raises(UserError, match=r"bad\.jsonl, line 1"):
        build([corpus, tmp_path / "bad.jsonl"], tokenizer, out)
    assert DataManifest.read(Location.of(out)) == first

    write_jsonl(corpus, [{"text": text} for text in sentences(50, seed=9)])
    with pytest.raises(InUse):
        build_shards(
            find_sources([str(corpus)]), tokenizer, Location.of(out), BuildOptions(), in_use=True
        )
    assert {file.name for file in out.glob("*.arrow")} == {shard.file for shard in first.shards}
    second = build([corpus], tokenizer, out)
    assert second.fingerprint != first.fingerprint
    assert {file.name for file in out.glob("*.arrow")} == {shard.file for shard in second.shards}


def test_other_peoples_files_are_not_overwritten(tmp_path, tokenizer, corpus):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already holds other files"):
        build([corpus], tokenizer, tmp_path / "out")


def test_damaged_and_newer_shard_sets_are_refused(tmp_path, tokenizer, corpus):
    out = tmp_path / "out"
    (out / build([corpus], tokenizer, out).shards[0].file).write_bytes(b"ARROW1")
    with pytest.raises(UserError, match="cut short"):
        DataManifest.read(Location.of(out))
    manifest = json.loads((out / "tokenmill.json").read_text())
    (out / "tokenmill.json").write_text(json.dumps(manifest | {"format": 2}))
    with pytest.raises(UserError, match="upgrade tokenmill"):
        DataManifest.read(Location.of(out))


@pytest.mark.parametrize(("vocab_size", "dtype"), [(65_536, np.uint16), (65_537, np.uint32)])
def test_ids_are_mapped_not_copied(tmp_path, vocab_size, dtype):
    ids = np.full(100_000, vocab_size - 1, np.uint32)
    writer = ShardWriter(Location.of(tmp_path), "train", vocab_size)
    writer.add(TokenRows(ids, np.array([len(ids)])))
    (entry,), allocated = writer.finish(), pa.total_allocated_bytes()
    shard = Shard.of(Location.of(tmp_path / entry.file).map())
    assert pa.total_allocated_bytes() - allocated < 1000
    assert not shard.ids.flags.owndata
    assert shard.ids.dtype == dtype
    assert (shard.ids == ids).all()


def test_ids_above_65535_and_start_tokens(tmp_path, tokenizer):
    def change(backend):
        backend.add_tokens([f"w{number}w" for number in range(66_000)])
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )

    wide, texts = with_backend(tokenizer, change), ["the w65999w swims", "At 3", "w3w"]
    corpus = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    build([corpus], wide, tmp_path / "out", 0)
    rows = stored_rows(tmp_path / "out")
    assert rows == [[*wide.backend.encode(text).ids, 0] for text in texts]
    assert max(rows[0]) > 65_535


def test_documents_of_middling_size_are_held_out_whole(tmp_path, tokenizer):
    texts = [" ".join(sentences(130, seed)) for seed in range(24)]
    corpus = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    build([corpus], tokenizer, tmp_path / "out", 0.25)
    train, held = (stored_rows(tmp_path / "out", split) for split in ("train", "validation"))
    assert held
    assert min(map(len, train + held)) > 4096
    assert sorted(map(tokenizer.decode, train + held)) == sorted(texts)


def test_answers_to_one_prompt_share_a_split(tmp_path, tokenizer):
    rows = [{"prompt": f"At {n}?", "completion": a} for n in range(40) for a in sentences(3)]
    build([write_jsonl(tmp_path / "rows.jsonl", rows)], tokenizer, tmp_path / "out", 0.3)
    train, held = (
        {tokenizer.decode(row).partition("?")[0] for row in stored_rows(tmp_path / "out", split)}
        for split in ("train", "validation")
    )
    assert held
    assert len(train) + len(held) == 40


@pytest.fixture
def small_bundles(monkeypatch):
    monkeypatch.setattr(pieces, "MIN_BUNDLE_BYTES", 700)
    monkeypatch.setattr(text_readers, "PASSAGE_CHARACTERS", 300)
    monkeypatch.setattr(shards, "SHARD_TOKENS", 100)


def test_a_text_that_is_cut_into_passages_has_the_same_tokens(tmp_path, tokenizer, small_bundles):
    (tmp_path / "book.txt").write_text(book := "\n\n  ".join(sentences(200)) + "\n")
    manifest = build([tmp_path / "book.txt"], tokenizer, tmp_path / "out", 0)
    rows = stored_rows(tmp_path / "out")
    assert (manifest.documents, manifest.text_bytes) == (1, len(book))
    assert len(rows) > len(manifest.shards) > 10
    assert [token for row in rows for token in row] == [*tokenizer.encode_literal(book).ids, 0]


def test_the_passages_of_a_text_share_its_split(tmp_path, tokenizer, small_bundles):
    (tmp_path / "in").mkdir()
    for number, letter in enumerate("abcdefghijkl"):
        (tmp_path / f"in/{number}.txt").write_text(" ".join(f"{letter}{n}" for n in range(500)))
    build([tmp_path / "in"], tokenizer, tmp_path / "out", 0.3)
    train, held = (
        {tokenizer.decode(row).strip()[0] for row in stored_rows(tmp_path / "out", split)}
        for split in ("train", "validation")
    )
    assert held
    assert len(train) + len(held) == 12


@pytest.mark.parametrize("dedup", ["off", "near"])
def test_a_stopped_build_resumes_and_the_order_of_work_does_not_matter(
    tmp_path, tokenizer, small_bundles, dedup
):
    corpus = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in sentences(200) * 2])
    whole = build([corpus], tokenizer, tmp_path / "whole", 0.1, dedup=dedup)
    done = []

    def backwards_until_stopped(title, task, bundles):
        for bundle in run_here(title, task, bundles[::-1]):
            done.append((title, bundle.index))
            if len(done) % 7 == 0:
                raise KeyboardInterrupt
            yield bundle

    out, options = tmp_path / "out", BuildOptions(validation_fraction=0.1, dedup=dedup)
    arguments = find_sources([str(corpus)]), tokenizer, Location.of(out), options
    while not (out / "tokenmill.json").exists():
        try:
            resumed = build_shards(*arguments, backwards_until_stopped)
        except KeyboardInterrupt:
            (out / ".train-0.arrow.1.partial").write_text("cut short")
    assert resumed == whole
    assert len(done) == len(set(done)) > 14
    assert {file.name for file in out.iterdir()} == {f.name for f in (tmp_path / "whole").iterdir()}


def test_skipped_rows_are_counted_and_named(tmp_path, tokenizer, small_bundles):
    lines = [json.dumps({"text": text}) for text in sentences(100)]
    lines[60], lines[90] = '{"text": ', json.dumps({"messages": [{"role": "user", "content": "?"}]})
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    with pytest.raises(UserError, match=r"rows\.jsonl, line 61: .*--skip-bad-rows"):
        build([tmp_path / "rows.jsonl"], tokenizer, tmp_path / "out")
    build([tmp_path / "rows.jsonl"], tokenizer, tmp_path / "out", skip_bad_rows=True)
    manifest = DataManifest.read(Location.of(tmp_path / "out"))
    assert (manifest.documents, manifest.skipped_rows) == (98, 2)
    assert "line 61: invalid JSON" in manifest.first_skipped_rows[0]
    assert "line 91: it has no assistant text" in manifest.first_skipped_rows[1]


def test_truncation_is_counted(tmp_path, tokenizer):
    long = " ".join(sentences(20))
    rows = [{"text": long}, {"text": "At 3"}]
    rows += [{"prompt": "?", "completion": long}, {"prompt": long, "completion": "!"}]
    corpus, out = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    manifest = build([corpus], tokenizer, out, 0, max_tokens=32)
    assert (manifest.documents, manifest.truncated_documents, manifest.overlong_prompts) == (
        3,
        2,
        1,
    )
    assert list(map(len, stored_rows(out))) == [32, 4, 32]
    assert manifest.lengths == {4: 1, 32: 2}
    assert row_lengths(Location.of(out), manifest.model_copy(update={"lengths": {}})) == {
        4: 1,
        32: 2,
    }
