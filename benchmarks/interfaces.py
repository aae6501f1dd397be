"""Times every command, the Python API and each route, beside a peer or a limit.

Prints the rows of a Markdown table as they are measured. Each `--install` is an environment with
tokenmill in it, so two versions can be timed in one run.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import routes, workshop
from benchmarks.workshop import BASE, CHAT, LARGER

PEERS = Path(__file__).with_name("interface_peers.py")
API = """
import json, sys, time
ends = [time.perf_counter()]
import tokenmill
model = tokenmill.load(sys.argv[1], speculate="off")
ends.append(time.perf_counter())
from tokenmill.checkpoint.folder import ModelFolder
ids = ModelFolder.open(sys.argv[1]).tokenizer.encode_prompt(open(sys.argv[2]).read(60_000))
full = {"temperature": 0, "max_tokens": 32, "ignore_eos": True}
for call in (
    lambda: list(model.stream(ids[:32], **full)),
    lambda: model.generate([ids[32 * n : 32 * n + 32] for n in range(1, 65)], **full),
    lambda: model.score(ids[-8000:]),
):
    call()
    ends.append(time.perf_counter())
print(json.dumps([b - a for a, b in zip(ends, ends[1:])]))
"""
WITH_ADAPTER = "import sys, tokenmill; tokenmill.load(sys.argv[1], adapters={'a': 'adapter'})"
API_CALLS = ["`load`", "`stream`, 32 tokens", "`generate`, 64 prompts", "`score`, 8,000 tokens"]


class Bench:
    def __init__(self, arguments, folder):
        self.arguments, self.folder = arguments, folder
        self.installs = [install.absolute() / "bin" for install in arguments.install]

    def row(self, name, ours, beside="", theirs=None):
        cells = [*(f"{value:.3g}" for value in ours), f"{theirs:.3g}" if theirs else "", beside]
        print("|", " | ".join([name, *cells]), "|", flush=True)

    def timed(self, *command):
        """The seconds that it takes, and what it prints. `out` is cleared first."""
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        began = time.perf_counter()
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode and "is worse than" not in done.stderr:
            sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
        return time.perf_counter() - began, done.stdout

    def peer(self, *arguments):
        return self.timed(sys.executable, "-P", PEERS, *arguments)

    def command(self, name, words, beside="", *peer):
        seconds = [self.timed(own / "tokenmill", *words.split())[0] for own in self.installs]
        self.row(name, seconds, beside, peer and self.peer(*peer)[0])

    def warm_up(self):
        """Fills the page cache and numba's, and makes the shards that training needs."""
        for own in self.installs:
            for model in (CHAT, LARGER, "moe"):
                self.timed(own / "tokenmill", "generate", model, "It", "--max-tokens=2")
            self.timed(own / "python", "-P", "-c", WITH_ADAPTER, CHAT)
        text, program = self.arguments.text, self.installs[0] / "tokenmill"
        self.timed(program, "tokenizer", text, "--vocab-size=4096", "--out=tokenizer")
        self.timed(program, "data", "build", text, "--tokenizer=tokenizer", "--out=shards")
        self.timed(program, "data", "build", "few.jsonl", "--tokenizer", CHAT, "--out=chats")

    def light(self):
        floor = "importing pyarrow and pydantic", "imports", "pyarrow.fs", "pydantic.main"
        self.command("`--help`", "--help", "importing typer", "imports", "typer")
        self.command("`plan`, a preset", "plan moe-30b train.workers=1024", *floor)
        self.command("`plan`, a Hub model", f"plan {CHAT}", *floor)
        self.command("`data inspect`", "data inspect shards --show 3", *floor)
        self.command("`k8s`", "k8s 7b train.workers=64", *floor)

    def data(self):
        text = str(self.arguments.text)
        words = f"tokenizer {text} --vocab-size 8192 --out out"
        self.command("`tokenizer`, 1 MB", words, "tokenizers", "tokenizer", text)
        for name, file, peer in (
            ("1 MB of text", text, "encode_text"),
            ("16 chats", "few.jsonl", "encode_chats"),
            ("7,473 chats", "many.jsonl", "encode_chats"),
        ):
            words = f"data build {file} --tokenizer {CHAT} --out out"
            self.command(f"`data build`, {name}", words, "transformers", peer, CHAT, file)

    def training(self):
        floor = "Ray, and importing DeepSpeed on it", float(self.peer("bare_ray")[1].split()[-1])
        on_text = "tiny data.path=shards model.size=3"
        for name, words in {
            "one worker": on_text,
            "two workers, MoE": f"{on_text} train.workers=2 model.experts=16",
            "LoRA on a Hub model": f"sft model.init={CHAT} data.path=chats model.lora.rank=8 "
            "train.batch_size=1",
        }.items():
            first, whole = zip(*(self.train(own, words) for own in self.installs), strict=True)
            self.row(f"`train`, {name}: the first step", first, *floor)
            self.row("the whole command, of two steps", whole)
        words = f"run tiny data.inputs={self.arguments.text} run.dir=out train.steps=2"
        self.command("`run`, from 1 MB of text through two steps", words)
        self.command("`demo`, of two steps", "demo run.dir=out train.steps=2")
        self.step("a row of 8,192 tokens", on_text, 1, 8192)
        self.step("64 experts", f"{on_text} model.size=6 model.experts=64", 4, 512)

    def step(self, name, words, rows, length):
        words += f" train.optimizer=adamw train.batch_size={rows} train.sequence_length={length}"
        steps = []
        for own in self.installs:
            self.train(own, words)
            steps.append(json.loads(self.metrics.read_text().splitlines()[-1])["step_s"])
        model = shutil.move(next(self.folder.glob("out/checkpoints/*")), self.folder / name)
        theirs = float(self.peer("train_step", model, str(rows), str(length))[1])
        self.row(f"`train`, the second step, with {name}", steps, "transformers", theirs)

    @property
    def metrics(self):
        return self.folder / "out" / "metrics.jsonl"

    def train(self, install, words):
        """The seconds until the first step is logged, and until the end."""
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        settings = ["run.dir=out", "train.steps=2", "train.validation_rows=1"]
        command, first = [install / "tokenmill", "train", *words.split(), *settings], None
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        began = time.perf_counter()
        with subprocess.Popen(command, cwd=self.folder, **quiet) as process:
            while process.poll() is None:
                if not first and self.metrics.exists() and self.metrics.stat().st_size:
                    first = time.perf_counter() - began
                time.sleep(0.05)
        if process.returncode:
            sys.exit(f"{command} failed")
        return first, time.perf_counter() - began

    def models(self):
        short = "--max-tokens 32"
        for name, model in (("SmolLM2", CHAT), ("MoE", "moe")):
            words = f"generate {model} It --temperature 0 --speculate off {short}"
            self.command(f"`generate`, {name}", words, "transformers", "generate", model)
        answering = "transformers, generating", "answer", CHAT, "few.jsonl"
        self.command("`eval`, 16 replies", f"eval {CHAT} few.jsonl {short} --out out", *answering)
        self.command("`compare`", f"compare {CHAT} {LARGER} few.jsonl {short}", *answering, LARGER)
        words = f"feedback {CHAT} few.jsonl --principles principles.txt --out out {short}"
        self.command("`feedback`, 16 prompts", words)
        self.command("`merge`", "merge adapter --out out", "PEFT", "merge", CHAT, "adapter", "out")
        words = f"export {BASE} --out out/model.gguf"
        self.command("`export`", words, "importing torch and gguf", "imports", "torch", "gguf")

    def api(self):
        given = CHAT, self.arguments.text
        ours = [self.timed(own / "python", "-P", "-c", API, *given)[1] for own in self.installs]
        columns = map(json.loads, [*ours, self.peer("api", *given)[1]])
        for name, *own, theirs in zip(API_CALLS, *columns, strict=True):
            self.row(name, own, "transformers", theirs)

    def starts(self):
        routes.starts(self)

    def routes(self):
        routes.measure(self)


def main():
    parts = ["light", "data", "training", "models", "api", "starts", "routes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=lambda name: Path(name).absolute())
    parser.add_argument("chats", type=Path, help="JSON Lines with a question and an answer")
    parser.add_argument("programs", type=Path, help="the folder with llama-server")
    parser.add_argument("--install", type=Path, nargs="+", default=[Path(sys.prefix)])
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stdout(sys.stderr):
            workshop.fill(Path(folder), arguments.chats)
        bench = Bench(arguments, Path(folder))
        bench.warm_up()
        for part in arguments.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
