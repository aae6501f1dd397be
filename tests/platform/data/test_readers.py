import csv
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from tokenmill.data import text_readers
from tokenmill.data.entries import read_entries
from tokenmill.data.options import ReadOptions
from tokenmill.data.pieces import cut
from tokenmill.data.sources import find_sources
from tokenmill.data.tally import Tally
from tokenmill.errors import UserError

TEXT = "The café paid £5 for a naïve “résumé”.\n\nIt was worth every penny of it.\n"
TEXTS = [TEXT, 'She said, "no; never"\tand left.', "007", "=1+1", "NA"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def contents(path, piece_bytes=1 << 30, tally=None, **options):
    pieces = [piece for source in find_sources([str(path)]) for piece in cut(source, piece_bytes)]
    return [e.text for e in read_entries(pieces, ReadOptions(**options), tally or Tally(False))]


def table(delimiter=",", header=("id", "text"), rows=ROWS):
    written = io.StringIO()
    writer = csv.writer(written, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header, *(row.values() for row in rows)])
    return written.getvalue()


SAVED = {
    "a.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "lines.json": "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "a.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False),
    "strings.json": json.dumps(TEXTS, ensure_ascii=False),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "semicolons.CSV": table(";", (" ID", "TEXT ")) + "\n;\n",
    "spaced.csv": "id, text\n"
    + "\n".join(f'0, "{text}"' for text in (text.replace('"', '""') for text in TEXTS)),
    "titled.csv": "Our corpus, second draft\n\n" + table(),
    "excel.csv": "sep=;\n" + table(";"),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    for name, text in (SAVED | {"a.txt": TEXT}).items():
        (tmp_path / name).write_text(text, encoding, newline=newline)
        assert contents(tmp_path / name) == (TEXTS if name in SAVED else [TEXT]), name


@pytest.mark.parametrize("packing", ["", ".gz", ".zst"])
def test_every_layout_plain_or_compressed(tmp_path, packing):
    rows = pa.Table.from_pylist(ROWS)
    for name in ("a.parquet", "file.arrow", "stream.arrow", "a.json", "a.jsonl", "a.csv"):
        with pa.output_stream(tmp_path / f"{name}{packing}") as file:
            if name in SAVED:
                file.write(SAVED[name].encode())
            elif name == "a.parquet":
                parquet.write_table(rows, file, row_group_size=2)
            else:
                opener = pa.ipc.new_file if name == "file.arrow" else pa.ipc.new_stream
                with opener(file, rows.schema) as writer:
                    writer.write_table(rows, 2)
    assert contents(tmp_path) == contents(tmp_path, piece_bytes=50) == TEXTS * 6


lines = st.lists(st.text("ab é\t", max_size=12), min_size=1, max_size=30)


@given(lines, st.integers(1, 60), st.sampled_from(["\n", "\r\n"]))
def test_pieces_of_any_size_give_each_row_once(tmp_path, monkeypatch, lines, size, newline):
    (tmp_path / "a.txt").write_text(text := "\n".join(["a", *lines]), newline=newline)
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)), newline=newline)
    filled = [line for line in lines if line.strip()]
    paragraphs = "\n".join(line if line.strip() else "\0" for line in ["a", *lines]).split("\0")
    assert contents(tmp_path / "a.jsonl", size) == filled
    assert contents(tmp_path / "a.txt", size, split="line") == ["a", *filled]
    assert contents(tmp_path / "a.txt", size, split="paragraph") == [
        paragraph.strip("\n") for paragraph in paragraphs if paragraph.strip()
    ]
    with monkeypatch.context() as patch:
        patch.setattr(text_readers, "PASSAGE_CHARACTERS", 7)
        assert "".join(contents(tmp_path / "a.txt", size)) == text


def test_titles_and_repeated_headers_are_counted(tmp_path):
    (tmp_path / "a.csv").write_text("A title\n" + table() + table())
    assert contents(tmp_path / "a.csv", tally=(tally := Tally(False))) == TEXTS * 2
    assert tally.counts == {"title_lines": 2}


def test_a_quote_in_an_unquoted_tsv_file_is_text(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Stop, he said\n2\tand "she" did\n')
    assert contents(tmp_path / "a.tsv") == ['"Stop, he said', 'and "she" did']
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Stop, he said\n2\tshe did"\n')
    assert contents(tmp_path / "a.tsv") == ['"Stop, he said', 'she did"']
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Stop\n2\tat 5"\nshort\n')
    assert contents(tmp_path / "a.tsv", tally=Tally(skip_bad_rows=True)) == ['"Stop', 'at 5"']


def test_empty_and_null_texts_are_counted(tmp_path):
    (tmp_path / "a.csv").write_text('text\na\n""\n')
    table = pa.table({"id": [1, 2], "text": ["b", None], "meta": [{"source": "web"}] * 2})
    parquet.write_table(table, tmp_path / "b.parquet")
    assert contents(tmp_path, tally=(tally := Tally(False))) == ["a", "b"]
    assert tally.counts == {"empty_documents": 2}


def test_valid_utf8_is_never_taken_for_anything_else(tmp_path):
    for text in ("__all__ = {}  # §§ ||| — $$$ ^^^\n", "x=[[1,2],[3,4]];;;Erdős<>{}|~\n"):
        (tmp_path / "a.txt").write_text(text, "utf-8")
        assert contents(tmp_path / "a.txt") == [text]


def test_another_code_page_is_refused_until_it_is_named(tmp_path):
    (tmp_path / "a.txt").write_text(text := "Мой отец служил при графе. " * 9, "cp1251")
    with pytest.raises(UserError, match="--encoding"):
        contents(tmp_path / "a.txt")
    (tmp_path / "b.txt").write_text(text, "utf-8")
    (tmp_path / "c.txt").write_text(text, "utf-16")
    assert contents(tmp_path, encoding="cp1251") == [text] * 3


def test_a_guessed_encoding_is_reported(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "cp1252")
    contents(tmp_path, tally=(tally := Tally(False)))
    assert "Windows-1252" in next(iter(tally.shapes))


def test_a_row_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n1,"A table:\n| Input | Output | Answer |"\n')
    assert contents(tmp_path / "a.csv") == ["A table:\n| Input | Output | Answer |"]
    (tmp_path / "a.csv").write_text("id,review,genre\n5,Great,Story\n6,Poor,Verse\n")
    with pytest.raises(UserError, match="fields are id, review, genre"):
        contents(tmp_path / "a.csv")


def test_only_a_newline_ends_a_row(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "one\u2028two\u0085three"}\n')
    assert contents(tmp_path / "a.jsonl") == ["one\u2028two\u0085three"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", bytes(range(256)) * 4, "save it as UTF-8"),
        ("a.txt", "é é\n".encode() + b"\xff", "line 2: .* not text"),
        ("a.xlsx", b"PK", r"\.xlsx files cannot be read"),
        ("a.txt.gz", b"plain", "cannot be read"),
        ("a.jsonl.gz", pa.compress(b'"a"\n' * 99, "gzip", True)[:-9], "cannot be read"),
        ("a.jsonl.zst", pa.compress(b'"a"\n' * 99, "zstd", True)[:-3], "cannot be read"),
        ("a.parquet", b"PAR1", "cannot be read"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3: it has 3 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: .*quote"),
        ("a.csv", b"review\nGood\nstory\nPoor\n", "no header .* fields are review"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}', 'orient="records"'),
        ("a.json", b'{"text": ["a", "b"]}', "--rows text if each is a row"),
        ("a.json", b'{"prompt": "Q", "answer": ["a", "b"]}', r"completion=answer\.0"),
        ("a.json", b'{"text": null, "code": "US"}', "text, which is null, or code"),
        ("a.csv", b"text,text\na,b\n", "two columns named text"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "ends before its array"),
        ("a.json", b'[{"text": "a"},\n{"text": b}]', r"row 2 \(line 2\)"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3: invalid JSON"),
        ("a.jsonl", b'{"words": "a", "id": 1}', "line 1: .* words, id. Try --map text=words"),
        ("a.jsonl", b'{"text": 7}', "line 1: its text is not text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1"),
        ("a.json", b'[{"text": "\\ud800"}]', "row 1"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=message):
        contents(tmp_path / name)


def test_an_endless_row_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_readers, "MAX_ROW_CHARACTERS", 1000)
    for name in ("a.json", "a.jsonl"):
        (tmp_path / name).write_text(json.dumps({"text": "a" * 300_000}))
        with pytest.raises(UserError, match="one row has over"):
            contents(tmp_path / name)
