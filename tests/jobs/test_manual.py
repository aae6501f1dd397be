"""Runs the code in the manual, in this process, on small stand-ins for its models and files.

A worker trains and a replica serves, as they do without Ray. What needs a cluster is only parsed.
The five first jobs run as they are written, in tests/installs.
"""

import contextlib
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import typer

from tests.helpers import build, save_stock, sentences, stock_model, write_jsonl
from tests.pages import PAGES, blocks, commands, lines_of
from tests.platform.training.tuning import chats, pairs, tuning_plan
from tests.serve.service import deployed_here
from tokenmill.checkpoint.folder import find_model
from tokenmill.machine import free_port
from tokenmill_jobs.cli import app
from tokenmill_jobs.config_files import load_config

NOT_RUN_HERE = {"first-jobs.md", "benchmarks.md", "cluster.md", "dashboard.md", "api.md"}
NOT_RUN_HERE |= {
    page for page in PAGES if not commands(page) and "```python" not in PAGES[page].read_text()
}
EARLIER_RUNS = {f"runs/{name}" for name in ("mine", "old", "new", "better", "support")}
QUICK = ["train.steps=2", "train.batch_size=2", "train.validation_rows=2", "run.wandb=disabled"]


@pytest.fixture(scope="module")
def belongings(tmp_path_factory, tokenizer, one):
    """What the pages suppose that their reader has."""
    folder = tmp_path_factory.mktemp("belongings")
    for name in ("corpus", "my-text", "books", "code"):
        (folder / name).mkdir()
        (folder / name / "a.txt").write_text("\n".join(sentences(300)))
    shutil.copy(folder / "corpus/a.txt", folder / "held-out.txt")
    (folder / "principles.txt").write_text("Be brief.\n")
    sums = [{"prompt": f"{number} + 1?", "answer": number + 1} for number in range(4)]
    for names, rows in {
        ("chats.json", "chats.jsonl"): chats(8),
        ("pairs.json",): pairs(8),
        ("questions.jsonl", "sums.jsonl"): sums,
        ("prompts.jsonl",): [{"prompt": row["prompt"]} for row in sums],
    }.items():
        for name in names:
            write_jsonl(folder / name, rows)
    build([folder / "corpus"], tokenizer, folder / "shards")
    build([folder / "chats.json"], tokenizer, folder / "chat-shards")
    model = stock_model("llama", max_position_embeddings=2048, vocab_size=tokenizer.vocab_size)
    base = save_stock(model, tokenizer, folder / "BASE")
    one.train(
        tuning_plan(folder / "run", "sft", base, folder / "chat-shards", {"rank": 2}, steps=1)
    )
    return folder


@pytest.fixture
def reader(tokenmill, belongings, one, monkeypatch):
    """Runs a line as it would be typed, but for the sizes, the Hub and the port."""
    shutil.copytree(belongings, ".", dirs_exist_ok=True)
    shutil.copytree(find_model("run").path + "/adapter", "adapters/legal")
    Path("my.yaml").write_text(
        "extends: tiny\nrun: {dir: planned}\ndata: {path: shards}\ntrain: {sequence_length: 16}"
    )
    port, service = free_port(), contextlib.ExitStack()

    def serve(started):
        service.close()
        service.enter_context(started)

    for name, value in {
        "launcher.Launcher.start": lambda _: None,
        "train_job._train_from": lambda _, plan, *__: one.train(plan),
        "sweep_job._LEAST_STEPS": 1,
        "serve_job.live_nodes": lambda: [{"CPU": 1}],
        "serve_job._deployed": deployed_here,
        "serve_job.serve_until_stopped": serve,
    }.items():
        monkeypatch.setattr(f"tokenmill_jobs.{name}", value)

    def with_stand_ins(text):
        text = re.sub(r"HuggingFaceTB/[\w-]+", "BASE", text).replace("0.0.0.0", "127.0.0.1")
        return re.sub(r"(localhost|127\.0\.0\.1):8000", f"127.0.0.1:{port}", text)

    def run(line):
        program, *words = map(with_stand_ins, line.words)
        if program == "curl":
            subprocess.run([program, "--fail", "--noproxy", "*", *words], check=True)
        if program != "tokenmill" or "--cluster" in words or words[0] == "dashboard":
            return
        for name, value in line.environment.items():
            monkeypatch.setenv(name, value)
        for earlier in EARLIER_RUNS & {*re.findall(r"(?<!run\.dir=)runs/\w+", " ".join(words))}:
            if not Path(earlier).exists():
                shutil.copytree("run", earlier)
        if words[0] == "serve" or "--serve" in words:
            service.close()
        elif any(str(port) in word for word in words) and not tokenmill_serves(port):
            assert tokenmill("serve", "run", "--port", port)[0] == 0
        words = [word.replace("URL", "run") for word in words] + smaller(words, port)
        status, _, said = tokenmill(*words)
        assert status == 0, f"{words}: {said}"

    with service:
        run.with_stand_ins = with_stand_ins
        yield run


def tokenmill_serves(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


def smaller(words, port):
    verb, added = words[0], []
    if verb in ("run", "train"):
        config = load_config(words[1], [word for word in words[2:] if "=" in word])
        added += (
            QUICK if config.model.init else [*QUICK, "model.size=1", "tokenizer.vocab_size=340"]
        )
        added += [f"stages.{name}.train.steps=1" for name in config.stages]
        added += ["train.reply_tokens=4"] * (config.train.objective in ("ppo", "grpo"))
    if verb == "serve" or "--serve" in words:
        added += ["--port", port]
    if "--sweep" in words:
        added += ["--ladder=1,2,3", "--ladder-tokens=512", *QUICK[1:], "train.sample_prompts=[]"]
    url = f"--url=http://127.0.0.1:{port}"
    own = {"promote": [url], "rollback": [url], "feedback": ["--max-tokens=4"]}
    return added + own.get(verb, [])


@pytest.mark.parametrize("page", sorted(PAGES.keys() - NOT_RUN_HERE))
def test_a_pages_code_runs(page, reader):
    for language, text in blocks(page):
        if language == "sh":
            for line in lines_of(text):
                reader(line)
        elif language == "python":
            exec(reader.with_stand_ins(text), {})
        elif language == "yaml" and "kustomization" not in text:
            Path("recipe.yaml").write_text(text)
            load_config("recipe.yaml")


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page):
    for words in (line.words[1:] for line in commands(page) if line.words[0] == "tokenmill"):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        given = command.make_context("tokenmill", words).params
        if (name := given.get("recipe") or given.get("config")) and name != "my.yaml":
            load_config(name, given["overrides"] or [])
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
