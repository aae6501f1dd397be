import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.helpers import build, sentences, stored_rows, write_jsonl
from tokenmill.data.options import ReadOptions
from tokenmill.data.sources import find_sources
from tokenmill.data.tally import Tally
from tokenmill.data.vocabulary import build_tokenizer, sample
from tokenmill.errors import UserError
from tokenmill.storage import Location


def test_folders_globs_and_files_name_each_file_once(tmp_path, caplog):
    ours = ("run/metrics.jsonl", "tok/tokenmill.json", "tok/tokenizer.json")
    for name in ("b.txt", "sub/a.MD", "code.py", ".git/x.txt", "[1].txt", *ours):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / "tub").symlink_to("sub")
    assert len(find_sources([f"{tmp_path}/[bs]*"])) == 2
    inputs = [str(tmp_path), f"{tmp_path}/*.py", f"{tmp_path}/[1].txt"]
    found = find_sources(inputs, exclude=Location.of(tmp_path / "run"))
    assert [source.location.name for source in found] == ["[1].txt", "b.txt", "code.py", "a.MD"]
    assert "code.py" in caplog.text
    with pytest.raises(UserError, match="found no file"):
        find_sources([f"{tmp_path}/*.rst"])


def as_parquet(texts):
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table({"text": texts}), sink)
    return sink.getvalue().to_pybytes()


def test_files_in_a_bucket(tmp_path, tokenizer, bucket):
    (bucket / "raw/a.parquet").write(as_parquet(["one"]))
    (bucket / "raw/more/b.csv.gz").write(pa.compress(b"text\ntwo\n", "gzip", True))
    for name in ("raw", "raw/**/*.*"):
        build([bucket / name], tokenizer, tmp_path / "out", 0)
        assert list(map(tokenizer.decode, stored_rows(tmp_path / "out"))) == ["one", "two"]


class Hub(BaseHTTPRequestHandler):
    """The routes that huggingface_hub uses to list and read the data set lab/tales."""

    def do_GET(self):
        path, commits = unquote(urlsplit(self.path).path), self.server.commits
        head, *parts = path.partition("lab/tales")[2].split("/")
        status, body = 200, {"id": "lab/tales", "sha": [*commits][-1]}
        if "lab/tales" not in path or head:
            status = 404
        elif parts[:1] == ["tree"]:
            body = self.tree(commits.get(parts[1], commits[body["sha"]]), parts[2:])
            status, body = (200, body) if body else (404, {})
        elif parts[:1] == ["resolve"]:
            body = commits[parts[1]]["/".join(parts[2:])]
            if wanted := self.headers["Range"]:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                status, body = 206, body[first : last + 1]
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound" if parts[1:] else "RepoNotFound")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def tree(self, files, folder):
        entries = [{"type": "directory", "path": "data", "oid": "0"}]
        entries += [
            {"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in files.items()
        ]
        depth = None if "recursive=true" in self.path.lower() else len(folder) + 1
        return [
            entry
            for entry in entries
            if (steps := entry["path"].split("/"))[: len(folder)] == folder != steps
            and depth in (None, len(steps))
        ]

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield server.commits
        server.shutdown()


def test_a_hub_data_set_is_read_at_its_newest_commit(tmp_path, tokenizer, hub):
    def texts(name):
        build([f"hf://datasets/{name}"], tokenizer, tmp_path / "out", 0)
        return list(map(tokenizer.decode, stored_rows(tmp_path / "out")))

    hub["a" * 40] = {"README.md": b"A card", "data/train-0.parquet": as_parquet(["one"])}
    assert texts("lab/tales") == ["one"]
    hub["b" * 40] = hub["a" * 40] | {"data/train-0.parquet": as_parquet(["two"])}
    assert texts("lab/tales") == ["two"]
    hub["c" * 40] = hub["b" * 40] | {"data/test.jsonl.gz": pa.compress(b'"three"', "gzip", True)}
    with pytest.raises(UserError, match=r"splits test, train.*\*\*/\*train\*"):
        texts("lab/tales")
    assert texts("lab/tales/**/*train*") == ["two"]
    assert texts("lab/tales/data/test.jsonl.gz") == ["three"]
    with pytest.raises(UserError, match="cannot be read from the Hub"):
        texts("lab/other")


@pytest.mark.parametrize("layout", ["lines", "array", "files"])
def test_a_tokenizers_sample_is_bounded_and_spread(tmp_path, layout):
    texts = [f"{number:04}" * 25 for number in range(3000)]
    if layout == "files":
        for number, text in enumerate(texts):
            (tmp_path / f"{number:04}.txt").write_text(text)
    elif layout == "lines":
        write_jsonl(tmp_path / "a.jsonl", texts)
    else:
        (tmp_path / "a.json").write_text(json.dumps(texts))
    taken = list(sample(find_sources([str(tmp_path)]), ReadOptions(), 30_000, Tally(False)))
    assert 27_000 < sum(map(len, taken)) <= 30_000
    if layout != "array":  # which can only be read from its start
        assert {int(text[:4]) // 300 for text in taken if text[3:]} == set(range(10))


def test_bytes_per_token_is_reported_by_source(tmp_path):
    texts = {"prose.txt": " ".join(sentences(200)), "digits.txt": "1234567890"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    out = Location.of(tmp_path / "tokenizer")
    manifest = build_tokenizer(find_sources([str(tmp_path)]), 340, out, ReadOptions())
    assert manifest.bytes_per_token[str(tmp_path / "digits.txt")] == 1
    assert manifest.bytes_per_token[str(tmp_path / "prose.txt")] > 2.5
