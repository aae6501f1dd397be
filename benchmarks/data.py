"""`tokenmill data build` beside its peers and at ten times the input, and the loader.

Our time is the whole command's. The peers' leaves out their start and imports.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks import data_peers
from benchmarks.corpora import documents, write_lines, write_texts
from tokenmill.checkpoint.folder import find_model
from tokenmill.data import minhash  # noqa: F401 (so that its import is not counted)
from tokenmill.data.decoding import read_text
from tokenmill.data.duplicates import judge, signature_bytes
from tokenmill.data.loader import Loader
from tokenmill.data.mixture import Mixture, ShardSet
from tokenmill.data.shards import SHARD_TOKENS
from tokenmill.storage import Location

MB = 10**6


def report(**row):
    print(json.dumps(row), flush=True)


class Bench:
    def __init__(self, arguments, folder):
        self.arguments, self.folder = arguments, folder
        self.sample = "".join(read_text(Location.of(file)) for file in arguments.text)
        self.tokenizer = find_model(arguments.tokenizer, weights=False).path
        self.names = (folder / str(number) for number in itertools.count())

    def lines(self, megabytes, files):
        texts = documents(self.sample, megabytes * MB, spaced=not self.arguments.unspaced)
        return write_lines(next(self.names), texts, files)

    def build(self, corpus, *options):
        out = next(self.names)
        command = [sys.executable, "-m", "tokenmill_jobs", "data", "build", corpus, "--json"]
        command += ["--tokenizer", self.tokenizer, "--out", out, *options]
        os.sync()
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, *(member.memory_info().rss for member in family))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.05)
        seconds, result = time.perf_counter() - began, json.load(process.stdout)
        return out, {"s": round(seconds, 2), "MB": peak // MB, "documents": result["documents"]}

    def peers(self):
        corpus, seconds = self.lines(100, data_peers.CORES), defaultdict(list)
        for _ in range(self.arguments.rounds):
            seconds["ours"].append(self.build(corpus)[1]["s"])
            for name in data_peers.PEERS:
                command = [self.arguments.peers, data_peers.__file__, name, corpus]
                command += [f"{self.tokenizer}/tokenizer.json", next(self.names)]
                done = subprocess.run(command, capture_output=True, check=True)
                seconds[name].append(round(float(done.stdout.split()[-1]), 2))
        report(**{side: statistics.median(each) for side, each in seconds.items()}, rounds=seconds)

    def ray(self):
        report(ray="one row", **self.build(self.lines(0, 1), "--workers=2")[1])
        report(ray="100 MB", **self.build(self.lines(100, 1), "--workers=2")[1])

    def growth(self):
        for megabytes in self.arguments.megabytes:
            report(input=f"one file, {megabytes} MB", **self.build(self.lines(megabytes, 1))[1])
        for count in (10_000, 100_000):
            texts = itertools.islice(documents(self.sample, 10**12, mean_words=170), count)
            report(input=f"{count} files", **self.build(write_texts(next(self.names), texts))[1])

    def dedup(self):
        corpus = self.lines(100, 1)
        self.build(self.lines(0, 1), "--dedup=near")  # numba compiles once for an installation
        for _, level in itertools.product(range(self.arguments.rounds), ("off", "exact", "near")):
            report(dedup=level, **self.build(corpus, f"--dedup={level}")[1])
        for near in (False, True):
            tracemalloc.start()
            signatures, began = os.urandom(MB * signature_bytes(near)), time.perf_counter()
            judge(signatures, near)
            seconds, (_, peak) = time.perf_counter() - began, tracemalloc.get_traced_memory()
            report(judging="a million", near=near, s=round(seconds, 1), bytes_each=peak // MB)
            tracemalloc.stop()

    def loader(self):
        mixture = Mixture.read({str(self.build(self.lines(100, 1))[0]): 1})
        for length, rows in ((256, 16), (2048, 8)):
            loader, began = Loader(mixture, "train", length), time.perf_counter()
            for first in range(0, count := 50_000_000 // length, rows):
                loader.rows([loader[number] for number in range(first, first + rows)])
            report(
                length=length, tokens_per_s=round(count * length / (time.perf_counter() - began))
            )

        ((folder, manifest, _),) = mixture.sets
        full = manifest.shards[0].model_copy(update={"tokens": SHARD_TOKENS})
        huge = manifest.model_copy(update={"shards": [full] * (10**12 // SHARD_TOKENS)})
        for number in (0, 10**5, 4 * 10**8, 10**12):
            loader = Loader(Mixture([ShardSet(folder, huge, 1)], 0), "train", 2048)
            began = time.perf_counter()
            loader[number]
            seconds = time.perf_counter() - began
            tracemalloc.start()
            loader[number + 5 * 10**8]  # in another epoch, so nothing is reused
            report(
                seek=number, ms=round(seconds * 1e3, 1), MB=tracemalloc.get_traced_memory()[1] / MB
            )
            tracemalloc.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="+", help="files to draw words from")
    parser.add_argument(
        "--peers", default=sys.executable, help="a Python with datasets and datatrove"
    )
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--unspaced", action="store_true", help="draw characters, not words")
    parser.add_argument("--parts", nargs="+", default=["peers", "ray", "growth", "dedup", "loader"])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000, 3000])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            getattr(Bench(arguments, Path(folder)), part)()


if __name__ == "__main__":
    main()
