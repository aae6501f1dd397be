import json
import socket
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.helpers import save_stock, stock_model
from tokenmill.machine import free_port


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tokenmill_jobs", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "numpy", "pyarrow", "pydantic", "rich"}


def test_tokenizer_and_inspect(tokenmill, shards):
    corpus = shards.parent / "rows.jsonl"
    status, out, _ = tokenmill("tokenizer", corpus, "--vocab-size", 300, "--out", "t", "--json")
    assert (status, json.loads(out)["vocab_size"]) == (0, 300)
    summary = json.loads(tokenmill("data", "inspect", shards, "--show", 2, "--json")[1])
    assert (summary["documents"], len(summary["rows"])) == (150, 2)
    assert summary["tokens"] == summary["train_tokens"] + summary["validation_tokens"]
    assert summary["rows"][0][0]["text"] in tokenmill("data", "inspect", shards, "--show", 1)[1]


def test_generate(tokenmill, tokenizer):
    model = save_stock(stock_model("llama"), tokenizer, "model")
    arguments = (
        "generate",
        model,
        "[bold]Hi",
        "--chat",
        "--seed",
        1,
        "--max-tokens",
        9,
        "--quantize",
        "int8",
    )
    result = json.loads(tokenmill(*arguments, "--json")[1])
    assert result["tokens"] == 9
    assert tokenmill(*arguments)[:2] == (0, result["text"] + "\n")


def test_export_names_its_file_and_overwrites_none(tokenmill, tokenizer):
    model = save_stock(stock_model("llama"), tokenizer, "mine")
    result = json.loads(tokenmill("export", model, "--format", "gguf", "--json")[1])
    assert result["bytes"] == Path("mine.gguf").stat().st_size
    status, _, error = tokenmill("export", model, "--type", "q8_0")
    assert (status, Path("mine.gguf").stat().st_size) == (2, result["bytes"])
    assert "already exists" in error


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train tiny run.dir=r", "data.path: required"),
        ("train tiny run.dir=r data.path=nowhere", "tokenmill data build"),
        ("run tiny run.dir=r", "data.inputs: required"),
        ("run tiny run.dir=r data.inputs=nowhere", "found no file"),
        ("run tiny run.dir=r data.inputs=. model.heads=3 model.kv_heads=2", "must divide"),
        ("tokenizer [red] --out t", "[red]: found no file"),
        ("data inspect ftp://x", "s3://"),
        ("generate ./none hi", "not a model folder"),
        ("generate ./none hi --top-p 2", "top_p"),
        ("generate ./none hi --tensor-parallel 0", "tensor_parallel"),
        ("export ./none --format gguf", "not a model folder"),
        ("plan tiny --gpu Z9", "choose among"),
        ("plan ./none", "not a model folder"),
        ("plan tiny --ladder 1,2,3", "--sweep"),
        ("plan tiny --rehearse", "data.inputs: required"),
        ("train tiny data.inputs=a", "use `tokenmill run`"),
        ("eval . none.jsonl", "found no file"),
        ("compare . .", "name the task files"),
        ("promote . --limit 3", "--gate"),
        (
            "train tiny run.dir=r data.path=none --cluster http://127.0.0.1:{free}",
            "there is no none",
        ),
        ("train tiny run.dir=r data.path=. --cluster http://127.0.0.1:{free}", "no Ray cluster"),
        ("train tiny run.dir=r data.path=. --cluster head:8265", "give a URL"),
        ("train tiny run.dir=r --detach", "add --cluster"),
        ("serve . --host 0.0.0.0 --cluster http://127.0.0.1:{free}", "--api-key"),
        ("bench localhost:8000", "give a URL"),
        ("bench http://127.0.0.1:{free}", "cannot reach"),
        ("bench http://127.0.0.1:{free} --max-tokens 9:1", "MIN:MAX"),
        ("serve ./none --replicas 0", "at least 1"),
        ("serve . --port {free} --follow", "needs a run folder"),
        ("serve . --api-key k --admin-key k", "must differ"),
        ("rollback --url http://127.0.0.1:{free}", "no tokenmill service"),
        ("promote . --url 8000", "give a URL"),
        ("serve ./none --replicas 3:1", "MIN:MAX"),
        ("serve ./none --host 0.0.0.0", "--api-key"),
        ("serve ./none --port {busy}", "change --port"),
    ],
)
def test_mistakes_exit_2_with_a_remedy(tokenmill, command, message):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        status, out, err = tokenmill(
            *command.format(busy=busy.getsockname()[1], free=free_port()).split()
        )
    assert (status, out) == (2, "")
    assert message in err


def test_one_wheel_holds_three_packages_and_the_presets(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    packages = {name.split("/")[0] for name in names if "dist-info" not in name}
    assert packages == {"tokenmill", "tokenmill_serve", "tokenmill_jobs"}
    assert "tokenmill_jobs/configs/tiny.yaml" in names


def test_the_version_and_each_commands_purpose_are_shown_whole(tokenmill):
    assert tokenmill("--version")[:2] == (0, f"tokenmill {version('tokenmill')}\n")
    assert "...\n" not in tokenmill("--help")[1].partition("Commands:")[2]
