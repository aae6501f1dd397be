"""Sets `tokenmill plan`'s memory estimate beside the peak of real runs on the CPU."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

# Between them, these make each part of the estimate the largest in turn.
RUNS = [
    "model.size=12 train.workers=1 train.zero_stage=0",
    "model.size=12 train.workers=2 train.zero_stage=1",
    "model.size=12 train.workers=2 train.zero_stage=2",
    "model.size=12 train.workers=2 train.zero_stage=3",
    "model.size=8 train.zero_stage=2 train.batch_size=16 train.micro_batch=16",
    "model.size=8 train.zero_stage=2 train.batch_size=16 train.micro_batch=16 "
    "train.activation_checkpointing=true",
    "model.size=8 model.experts=8 train.optimizer=adamw train.workers=2",
    "model.size=16 train.zero_stage=2 train.optimizer=adamw",
    "model.size=10 train.workers=2 train.optimizer=adamw",
    "model.size=6 model.experts=16 train.zero_stage=0 train.batch_size=8",
]
COMMON = [
    "train.steps=3",
    "train.checkpoint_every=2",
    "train.validation_rows=2",
    "run.wandb=disabled",
]


def tokenmill(*arguments: str) -> dict:
    command = [sys.executable, "-m", "tokenmill_jobs", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("--run", action="append", help="Settings, in place of the built-in runs.")
    arguments = parser.parse_args()
    for run in arguments.run or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            settings = ["train.batch_size=2", "train.sequence_length=256", *COMMON, *run.split()]
            settings += [f"data.path={arguments.shards}", f"run.dir={folder}/run"]
            tokenmill("train", "continue", *settings)
            last = Path(folder, "run/metrics.jsonl").read_text().splitlines()[-1]
            measured = json.loads(last)["peak_memory_bytes"]
            planned = tokenmill("plan", "continue", *settings)["cpu_worker_bytes"]
        sizes = f"{planned / 1e6:,.0f} | {measured / 1e6:,.0f} | {planned / measured - 1:+.1%}"
        print(f"| `{run}` | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
