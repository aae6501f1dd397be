"""How long `tokenmill train` takes to reach the validation loss of a timed run of the peer.

The peer is transformers' Trainer with DeepSpeed and AdamW, at the size and rate that `peer_sweep`
found. We get its shape, tokenizer and batch, and otherwise
our defaults. Our time is the whole command's: Ray's start, compiling, validation and checkpoints.
The peer's clock starts after its imports of torch and stops before its validation.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.training_ranks import launch

VALIDATION_ROWS = 128


def run_peer(data, size, rate, seconds, compiled):
    train = {"validation_rows": VALIDATION_ROWS}
    result = launch(
        "peer", data, {"size": size}, train, rate=rate, seconds=seconds, compiled=compiled
    )
    row = {"side": "peer", "data": data, "size": size, "rate": rate, "seconds": seconds}
    row |= {"first_step_s": round(result["ends"][0]), "steps": len(result["ends"])}
    return report(row | {"loss": result["validation_loss"]})


def run_ours(data, size, steps):
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"data.path={data}", f"run.dir={folder}/run", f"model.size={size}"]
        settings += [f"train.steps={steps}", f"train.validation_rows={VALIDATION_ROWS}"]
        cold = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/compiled"}
        began = time.perf_counter()
        command = [sys.executable, "-m", "tokenmill_jobs", "train", "tiny", *settings]
        subprocess.run(command, env=cold, check=True)
        seconds = round(time.perf_counter() - began)
        last = json.loads(Path(folder, "run/metrics.jsonl").read_bytes().splitlines()[-1])
    row = {"side": "ours", "data": data, "size": size, "seconds": seconds, "steps": steps}
    return report(row | {"loss": last["validation_loss"]})


def report(row):
    print(json.dumps(row), flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="folders of shards")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--compile-peer", action="store_true")
    parser.add_argument("--first-share", type=float, default=0.6, help="of the peer's steps")
    arguments = parser.parse_args()

    for data in arguments.data:
        peer = run_peer(
            data, arguments.size, arguments.rate, arguments.seconds, arguments.compile_peer
        )
        # A run's rate decays to its end, so each length is a run of its own.
        for attempt in itertools.count():
            steps = round(peer["steps"] * arguments.first_share * 1.25**attempt)
            ours = run_ours(data, peer["size"], steps)
            if (reached := ours["loss"] <= peer["loss"]) or ours["seconds"] > peer["seconds"]:
                break
        share = round(ours["seconds"] / peer["seconds"], 2)
        report({"data": data, "reached": reached, "share of the peer's time": share})


if __name__ == "__main__":
    main()
