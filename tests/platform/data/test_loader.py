import collections
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import build, plan_for, sentences, write_jsonl
from tokenmill.data.cache import map_shard
from tokenmill.data.loader import Loader
from tokenmill.data.mixture import Mixture
from tokenmill.data.order import WINDOW_SHARDS, SampleOrder, counts_before, source_of
from tokenmill.data.packing import NO_LABEL, PackedText
from tokenmill.data.rows import TokenRows
from tokenmill.data.shards import ShardWriter
from tokenmill.errors import UserError
from tokenmill.storage import Location
from tokenmill.text.tokenizer_training import train_tokenizer
from tokenmill.training.config import Config
from tokenmill.training.plan import plan_run


def write_shard(folder, documents):
    writer = ShardWriter(folder, "train", 2000)
    writer.add(TokenRows(np.concatenate(documents), np.array(list(map(len, documents)))))
    return writer.finish()[0]


@given(st.lists(st.integers(2, 30), min_size=1, max_size=10), st.integers(2, 16))
def test_packing_labels_each_token_once_within_its_document(tmp_path, lengths, length):
    # Token 100 * d + i is the i-th of document d.
    documents = [100 * d + np.arange(count, dtype=np.uint32) for d, count in enumerate(lengths)]
    folder = Location.of(tmp_path)
    text = PackedText([(folder, write_shard(folder, documents))], length, 1, 0)
    rows = text.rows([(0, sample) for sample in range(text.samples_per_shard[0])], at_least=3)

    labelled = rows.labels != NO_LABEL
    assert rows.labels[labelled].tolist() == [token for d in documents for token in d[1:]]
    assert (rows.labels[labelled] == rows.tokens[labelled] + 1).all()
    expected = np.minimum(rows.tokens % 100, np.arange(length))
    assert (rows.positions == expected)[rows.present].all()
    assert not rows.positions[~rows.present].any()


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


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5), st.integers(0, 10**15))
def test_each_source_gives_its_share_of_any_stretch_and_skips_no_sample(weights, first):
    given = counts_before(weights, first)
    for number in range(first, first + 200):
        source, own_number = source_of(weights, number)
        assert own_number == given[source]
        given[source] += 1
        exact = [(number + 1) * weight // sum(weights) for weight in weights]
        assert all(abs(a - b) <= len(weights) for a, b in zip(given, exact, strict=True))


@pytest.fixture
def sets(tmp_path, tokenizer):
    for name, count in (("a", 600), ("b", 60)):
        rows = [{"text": f"{name * 9}{number}"} for number in range(count)]
        build([write_jsonl(tmp_path / f"{name}.jsonl", rows)], tokenizer, tmp_path / name, 0.2)
    return str(tmp_path / "a"), str(tmp_path / "b")


def test_a_mixture_draws_by_weight_and_counts_epochs(sets, tokenizer):
    mixture = Mixture.read(dict(zip(sets, (0.25, 0.75), strict=True)))
    train, held = Loader(mixture, "train", 16), Loader(mixture, "validation", 16)

    def from_a(loader, samples):
        return sum("a" in tokenizer.decode(row) for row in loader.rows(samples).tokens.tolist())

    assert from_a(train, [train[number] for number in range(400)]) == 100
    assert from_a(held, held.spread(8)) == 2
    for one, epochs in zip(mixture.sets, train.epochs(400), strict=True):
        rows = math.ceil((one.manifest.split("train")[0].tokens - 1) / 16)
        assert epochs == pytest.approx(400 * mixture.shares[str(one.folder)] / rows)
    assert mixture.fingerprint == Mixture.read({sets[1]: 3, sets[0]: 1}).fingerprint
    assert mixture.fingerprint != Mixture.read({sets[1]: 1, sets[0]: 3}).fingerprint


def test_training_refuses_another_tokenizer_and_pairs(tmp_path, sets, tokenizer):
    build([tmp_path / "b.jsonl"], train_tokenizer(sentences(9), 300), tmp_path / "c")
    with pytest.raises(UserError, match="another tokenizer"):
        plan_for(tmp_path / "run", {sets[0]: 1, str(tmp_path / "c"): 1}, {})
    named = {"data": {"path": sets[0]}, "tokenizer": {"path": str(tmp_path / "c/tokenizer")}}
    with pytest.raises(UserError, match=r"another tokenizer than tokenizer\.path"):
        plan_run(Config(run={"dir": str(tmp_path / "run")}, **named))
    tokenizer.save(Location.of(tmp_path / "c/tokenizer"))
    with pytest.raises(UserError, match="now beside them"):
        plan_for(tmp_path / "run", tmp_path / "c", {})
    pairs = write_jsonl(tmp_path / "p.jsonl", [{"prompt": "?", "chosen": "a", "rejected": "b"}])
    build([pairs], tokenizer, tmp_path / "pairs")
    with pytest.raises(UserError, match="preference pairs"):
        plan_for(tmp_path / "run", tmp_path / "pairs", {})


def test_remote_shards_pass_through_a_bounded_cache(tmp_path, bucket, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    entries = [write_shard(bucket, [np.full(5000, number)]) for number in range(4)]
    files, limit = [bucket / entry.file for entry in entries], 2.5 * entries[0].size / 1e9
    mapped = [map_shard(file, limit) for file in files[:3]]
    assert {f.name for f in (tmp_path / "tokenmill/shards").iterdir()} == {
        file.name for file in files[1:3]
    }
    assert mapped[0].to_pybytes() == files[0].read()  # evicted, and still readable

    files[2].delete()
    assert map_shard(files[2], limit).equals(mapped[2])
    files[3].write(files[0].read())
    with pytest.raises(UserError, match="damaged"):
        map_shard(files[3], limit)
