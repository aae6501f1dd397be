import collections
import itertools
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import build, sentences, write_jsonl
from tokenmill.data.build import build_shards
from tokenmill.data.inspection import decoded_rows
from tokenmill.data.order import WINDOW_SHARDS, SampleOrder
from tokenmill.data.packing import NO_LABEL, PackedText
from tokenmill.data.shards import DataManifest, Shard, TokenRow, write_shard
from tokenmill.data.sources import find_sources
from tokenmill.errors import InUse, UserError
from tokenmill.storage import Location


def stored(folder, split):
    """Read as any Arrow user would."""
    files = [folder / shard.file for shard in DataManifest.read(Location.of(folder)).split(split)]
    return [ids for f in files for ids in pa.ipc.open_file(f).read_all()["tokens"].to_pylist()]


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in sentences(50)])


def test_every_document_is_kept_and_copies_share_a_split(tmp_path, tokenizer):
    texts = sentences(300) * 2
    corpus = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in [*texts, " ", ""]])
    manifest = build([corpus], tokenizer, tmp_path / "out", 0.1)
    train, held = (
        [*map(tokenizer.decode, stored(tmp_path / "out", s))] for s in ("train", "validation")
    )
    assert sorted(train + held) == sorted(texts)
    assert 30 < len(held) < 100
    assert not set(train) & set(held)
    assert (manifest.documents, manifest.empty_documents) == (600, 2)


def test_a_book_gives_its_end_to_validation(tmp_path, tokenizer):
    (tmp_path / "book.txt").write_text(book := "\n".join(sentences(1000)))
    build([tmp_path / "book.txt"], tokenizer, tmp_path / "out", 0.1)
    (head,), (tail,) = (stored(tmp_path / "out", split) for split in ("train", "validation"))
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
    labels = PackedText(out, manifest.shards, 64).rows([(0, 0)]).labels
    assert tokenizer.decode(labels[labels != NO_LABEL].tolist()) == "Here.lain."


def test_rebuilding(tmp_path, tokenizer, corpus):
    out = tmp_path / "out"
    first = build([corpus], tokenizer, out)
    written = {file: file.stat().st_mtime_ns for file in out.iterdir()}
    assert build([corpus], tokenizer, out) == first
    assert {file: file.stat().st_mtime_ns for file in out.iterdir()} == written

    (tmp_path / "bad.jsonl").write_text("{")
    with pytest.raises(UserError, match=r"bad\.jsonl, line 1"):
        build([corpus, tmp_path / "bad.jsonl"], tokenizer, out)
    assert DataManifest.read(Location.of(out)) == first

    write_jsonl(corpus, [{"text": text} for text in sentences(50, seed=9)])
    with pytest.raises(InUse):
        build_shards(find_sources([str(corpus)]), tokenizer, Location.of(out), 0.05, in_use=True)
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
    entry = write_shard(Location.of(tmp_path), "train", [TokenRow(ids, None)], vocab_size)
    allocated = pa.total_allocated_bytes()
    shard = Shard.open(Location.of(tmp_path / entry.file))
    assert pa.total_allocated_bytes() - allocated < 1000
    assert not shard.ids.flags.owndata
    assert shard.ids.dtype == dtype
    assert (shard.ids == ids).all()


@given(st.lists(st.integers(2, 30), min_size=1, max_size=10), st.integers(2, 16))
def test_packing_labels_each_token_once_within_its_document(tmp_path, lengths, length):
    # Token 100 * d + i is the i-th of document d.
    documents = [100 * d + np.arange(count, dtype=np.uint32) for d, count in enumerate(lengths)]
    entry = write_shard(
        Location.of(tmp_path), "train", [TokenRow(d, None) for d in documents], 2000
    )
    text = PackedText(Location.of(tmp_path), [entry], length)
    rows = text.rows([(0, sample) for sample in range(text.samples_per_shard[0])])

    labelled = rows.labels != NO_LABEL
    assert rows.labels[labelled].tolist() == [token for d in documents for token in d[1:]]
    assert (rows.labels[labelled] == rows.tokens[labelled] + 1).all()
    expected = np.minimum(rows.tokens % 100, np.arange(length))
    assert (rows.positions == expected)[rows.present].all()


@given(st.lists(st.integers(1, 6), min_size=1, max_size=80), st.integers(0, 3))
def test_each_epoch_visits_each_sample_once_a_window_at_a_time(counts, epoch):
    order = SampleOrder(counts, seed=0, data_fingerprint="data")
    visits = [order[epoch * sum(counts) + place] for place in range(sum(counts))]
    assert sorted(visits) == [
        (shard, i) for shard, count in enumerate(counts) for i in range(count)
    ]
    left, begun = collections.Counter(dict(enumerate(counts))), set()
    for shard, _ in visits:
        left[shard] -= 1
        begun = {other for other in begun | {shard} if left[other]}
        assert len(begun) <= WINDOW_SHARDS


def test_order_depends_on_seed_data_and_epoch_alone():
    def epoch(seed, data, number, step=1):
        order = SampleOrder([40, 60], seed, data)
        return [order[100 * number + place] for place in range(100)[::step]][::step]

    assert epoch(0, "a", 1) == epoch(0, "a", 1, step=-1)
    variants = [epoch(0, "a", 0), epoch(1, "a", 0), epoch(0, "b", 0), epoch(0, "a", 1)]
    assert all(a != b for a, b in itertools.combinations(variants, 2))
