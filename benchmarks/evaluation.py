"""Scores a multiple-choice file with `tokenmill eval` and with lm-eval, taking turns.

Each side is a whole command. lm-eval gets the same strings, and its transformers back end in fp32.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def timed(*command: object) -> float:
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *map(str, command)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - began


def ours(model: str, file: Path, limit: int, *options: str) -> tuple[float, float, np.ndarray]:
    """Seconds in all and of scoring, and each choice's log-likelihood."""
    with tempfile.TemporaryDirectory() as out:
        seconds = timed(
            "tokenmill_jobs", "eval", model, file, "--limit", limit, "--out", out, *options
        )
        rows = map(json.loads, Path(out, f"{file.stem}.jsonl").read_text().splitlines())
        summary = json.loads(Path(out, "tokenmill.json").read_text())["tasks"][file.stem]
    return seconds, summary["seconds"], np.concatenate([row["logprobs"] for row in rows])


def peer(model: str, file: Path, limit: int, batch: int) -> tuple[float, float, np.ndarray]:
    with tempfile.NamedTemporaryFile("r") as out:
        seconds = timed(
            __spec__.name,
            file,
            "--model",
            model,
            "--limit",
            limit,
            "--batch",
            batch,
            "--peer-to",
            out.name,
        )
        return seconds, *json.load(out)


def run_peer(model: str, file: Path, limit: int, batch: int, out: Path) -> None:
    import transformers
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    rows = [json.loads(line) for line in file.read_text().split("\n")[:limit] if line]
    pairs = [
        (row["query"], choice if row["query"][-1].isspace() else f" {choice}")
        for row in rows
        for choice in row["choices"]
    ]
    # Left to itself, transformers 5 replaces SmolLM2's split of digits, and scores other tokens.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    harness = HFLM(model, tokenizer=tokenizer, dtype="float32", batch_size=batch, device="cpu")
    began = time.perf_counter()
    scores = harness.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    out.write_text(json.dumps([time.perf_counter() - began, [score for score, _ in scores]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON Lines with query, choices and gold.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", type=int, default=1_000_000)
    parser.add_argument("--batch", type=int, default=16, help="The peer's.")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--peer-to", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    task = given.model, given.file, given.limit
    if given.peer_to:
        return run_peer(*task, given.batch, given.peer_to)
    rounds = [
        {
            "lm-eval": peer(*task, given.batch),
            "fp32": ours(*task),
            "int8": ours(*task, "--quantize", "int8"),
        }
        for _ in range(given.rounds)
    ]
    for side, (*_, scores) in rounds[0].items():
        whole, scoring = (statistics.median(own[side][part] for own in rounds) for part in (0, 1))
        gap = np.abs(np.array(scores) - rounds[0]["lm-eval"][2]).max()
        print(f"{side}: {whole:.1f} s, of which {scoring:.1f} scoring; worst gap {gap:.2g}")
    return None


if __name__ == "__main__":
    main()
