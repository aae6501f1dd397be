"""docs/first-jobs.md as it is written, from new installs outside the checkout."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.commands import Command
from tests.helpers import read_metrics, sentences, write_jsonl
from tests.pages import ROOT, commands
from tests.platform.training.tuning import chats, pairs
from tokenmill.checkpoint.folder import find_model
from tokenmill.machine import free_port

NOISE = re.compile(r"Traceback|Warning|WARNING|INFO|pid=|it/s|DeepSpeed|\x1b\[")


@pytest.fixture(params=["wheel", "git"])
def program(request, tmp_path):
    """The second is of the last commit, with the newest releases of its dependencies."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip, source = [tmp_path / "env/bin/pip", "--quiet"], [f"git+{ROOT.as_uri()}"]
    if request.param == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        source = ["--constraint", ROOT / "constraints.txt", *tmp_path.glob("*.whl")]
    subprocess.run([*pip, "install", *source], check=True)
    return tmp_path / "env/bin/tokenmill"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work/my-text").mkdir(parents=True)
    (tmp_path / "work/my-text/all.txt").write_text("\n".join(sentences(25_000)))
    (tmp_path / "work/held-out.txt").write_text("\n".join(sentences(300, seed=1)))
    write_jsonl(tmp_path / "work/chats.json", chats(200))
    write_jsonl(tmp_path / "work/pairs.json", pairs(200))
    return tmp_path / "work"


@pytest.mark.timeout(3000)
def test_the_five_jobs(program, folder):
    port, server, metrics = free_port(), None, folder / "runs/dense/metrics.jsonl"
    url, served, flops = f"http://127.0.0.1:{port}", [], []
    own = dict.fromkeys(["promote", "rollback"], ("--url", url)) | {"serve": ("--port", port)}
    try:
        for _, (first, *words), comment in commands("first-jobs.md")[2:]:
            if first == "curl":
                words = [word.replace("localhost:8000", url) for word in words]
                reply = subprocess.run([first, "--fail", *words], capture_output=True, check=True)
                assert json.loads(reply.stdout)["usage"]["completion_tokens"]
                continue
            words += own.get(words[0], ())
            command = Command(words, folder.parent, {}, (), program, folder)
            if "leave it running" in comment:
                client = (server := command).client(port)
                continue
            if "Ctrl-C" in comment:
                command.wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") > 50)
                command.finish(130, signal.SIGINT)
            else:
                command.process.wait()
                lost = "is worse than" in command.stderr
                assert lost == ("refused" in comment) or "worse" in comment
                command.finish(int(lost))
            flops += re.findall(r"FLOPs \(6ND\): (.*)", command.stdout)
            print("$ tokenmill", *words, f"\n{command.stderr}{command.stdout}")
            assert not NOISE.search(command.stderr + command.stdout)
            if server:
                reply = client.completions.create(model="any", prompt="It", max_tokens=1)
                served.append(reply.system_fingerprint.split("/")[0])
        assert not NOISE.search(server.finish(send=signal.SIGINT).stderr)
    finally:
        if server and server.process.poll() is None:
            os.killpg(server.process.pid, signal.SIGKILL)

    assert served == ["dense", "dense", "demo"]
    assert float(flops[0]) == pytest.approx(float(flops[1]), rel=0.01)
    dense, experts = (read_metrics(folder / "runs" / name) for name in ("dense", "moe"))
    assert [row["step"] for row in dense] == [row["step"] for row in experts] == [*range(1, 301)]
    assert (dense[0]["workers"], dense[-1]["workers"]) == (2, 1)
    assert read_metrics(folder / "runs/dpo")[-1]["margin"] > 0
    assert (find_model(str(folder / "runs/dpo")) / "adapter").is_folder()
