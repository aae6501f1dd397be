"""What rounding costs in perplexity, beside llama.cpp's Q4_0.

The first 32,000 tokens of a text are cut into windows of 500. llama-perplexity scores only the
second half of each, so our figures are given for that half and for the whole.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

import gguf

from benchmarks.servers import gguf_file
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.engine import Engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.shard_group import ShardGroup
from tokenmill.engine.sharding import load_shard
from tokenmill.kernels.cpu.backend import CpuKernels
from tokenmill.machine import available_cores

WINDOW, WINDOWS = 500, 64
SETTINGS = {
    "default": {},
    "int8": {"quantize": "int8"},
    "int8-kv": {"kv_dtype": "int8"},
    "int4": {"quantize": "int4"},
}


def ours(model, tokens, options):
    kernels = CpuKernels(available_cores(), options.quantize)
    engine = Engine(load_shard(model, kernels, ShardGroup(0, 1)), 64, options, model.vocabulary)
    windows = [
        [score.logprob for score in engine.score(tokens[start : start + WINDOW])]
        for start in range(0, WINDOW * WINDOWS, WINDOW)
    ]

    def perplexity(first):
        return math.exp(-statistics.fmean(x for window in windows for x in window[first:]))

    halves = perplexity(WINDOW // 2)
    return {"whole": perplexity(0), "second halves": halves, "bytes": kernels.weights.bytes_held}


def peer(programs, file, text):
    command = [programs / "llama-perplexity", "-m", file, "-f", text, "--no-escape"]
    command += ["-c", WINDOW, "-b", WINDOW, "--chunks", WINDOWS, "-t", available_cores()]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    perplexity = float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0])
    size = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors)
    return {"second halves": perplexity, "bytes": size}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("programs", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sides", nargs="+", default=[*SETTINGS, "f16", "Q4_0"])
    arguments = parser.parse_args()

    model = ModelFolder.open(arguments.model)
    tokens = model.tokenizer.encode_prompt(arguments.text.read_text("utf-8"))
    with tempfile.TemporaryDirectory() as folder:
        for side in arguments.sides:
            if side in SETTINGS:
                result = ours(model, tokens, EngineOptions(**SETTINGS[side]))
            else:
                file = gguf_file(arguments.programs, arguments.model, side, folder)
                result = peer(arguments.programs, file, arguments.text)
            print(json.dumps({"model": arguments.model, "side": side, **result}), flush=True)


if __name__ == "__main__":
    main()
