import json

import pytest

from tokenmill.data.readers import read_documents
from tokenmill.data.sources import find_sources
from tokenmill.errors import UserError
from tokenmill.storage import Location

TEXT = "The café paid £5 for a naïve “résumé”.\n\nIt was worth every penny of it.\n"


def contents(path):
    return [document.content for document in read_documents(Location.of(path))]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    row = json.dumps({"text": TEXT, "id": 1}, ensure_ascii=False)
    (tmp_path / "a.jsonl").write_text(f"{row}\n\n{row}", encoding, newline=newline)
    assert contents(tmp_path / "a.txt") == [TEXT]
    assert contents(tmp_path / "a.jsonl") == [TEXT, TEXT]


def test_valid_utf8_is_never_taken_for_anything_else(tmp_path):
    for text in ("__all__ = {}  # §§ ||| — $$$ ^^^\n", "x=[[1,2],[3,4]];;;Erdős<>{}|~\n"):
        (tmp_path / "a.txt").write_text(text, "utf-8")
        assert contents(tmp_path / "a.txt") == [text]


def test_only_a_newline_ends_a_row(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "one\u2028two\u0085three"}\n')
    assert contents(tmp_path / "a.jsonl") == ["one\u2028two\u0085three"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "a.txt",
            ("Мой отец служил при графе и вышел в отставку. " * 9).encode("cp1251"),
            "save it as UTF-8",
        ),
        ("a.txt", bytes(range(256)) * 4, "save it as UTF-8"),
        ("a.csv", b"text\nhello\n", r"\.csv files cannot be read"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3: Invalid JSON"),
        ("a.jsonl", b'{"body": "a", "id": 1}', "line 1: .* has body, id"),
        ("a.jsonl", b'{"text": 7}', "line 1: text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1"),
        ("a.jsonl", b'{"messages": [{"role": "bot", "content": ""}]}', r"messages\.0\.role"),
        (
            "a.jsonl",
            b'{"messages": [{"role": "assistant", "content": "", "tool_calls": [1]}]}',
            "tool_calls",
        ),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=message):
        contents(tmp_path / name)


def test_folders_globs_and_files_name_each_file_once(tmp_path, caplog):
    for name in ("b.txt", "sub/a.MD", "code.py", ".git/x.txt", "run/metrics.jsonl", "[1].txt"):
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


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(UserError, match="1 GiB"):
        find_sources([str(tmp_path)])
