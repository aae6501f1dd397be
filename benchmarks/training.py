"""Training tokens/s against transformers' Trainer with DeepSpeed. It needs no Ray.

Both sides get the same shape, rows, batch, micro-batch, ZeRO stage and AdamW. A side's rate is that
of its median step, after warm-up. The peer runs eager and compiled, and the faster one counts.
"""

import argparse
import itertools
import json
import statistics

import torch

from benchmarks.training_ranks import GPU, launch, make_plan
from tokenmill.training.usage import matmul_peak

WARM_STEPS = 3


def median_gap(marks):
    # The last step also validates.
    return statistics.median(b - a for a, b in itertools.pairwise(marks[WARM_STEPS - 1 : -1]))


def compare(arguments, model):
    train = {"optimizer": "adamw", "steps": arguments.steps, "validation_rows": 1, "compile": True}
    train["zero_stage"] = 2
    plan = make_plan(arguments.data, "unused", model, train)
    tokens = plan.train.batch_size * plan.train.sequence_length

    def rate(side, **options):
        result = launch(side, arguments.data, model, train, arguments.workers, **options)
        return round(tokens / median_gap(result["ends"]))

    peak = matmul_peak(torch.device("cuda" if GPU else "cpu"), GPU) * (
        arguments.workers if GPU else 1
    )
    rates = {"peer": rate("peer"), "ours": rate("ours")}
    if not (plan.model.experts and not GPU):  # its grouped matmul compiles only in bf16
        rates["peer compiled"] = rate("peer", compiled=True)
    ratio = rates["ours"] / max(rates["peer"], rates.get("peer compiled", 0))
    share = rates["ours"] * plan.model.flops_per_token(plan.train.sequence_length) / peak
    return rates | {
        "ratio": round(ratio, 2),
        "peak GFLOP/s": round(peak / 1e9),
        "share": round(share, 2),
    }


def stage_costs(arguments, model):
    """Traffic is read from the loopback interface, so it is that of CPU workers."""
    for stage in range(4):
        train = {
            "zero_stage": stage,
            "steps": WARM_STEPS + 2,
            "validation_rows": 1,
            "compile": False,
        }
        train |= {"batch_size": arguments.workers, "sequence_length": 64}
        result = launch("ours", arguments.data, model, train, arguments.workers)
        memory, traffic = result["peak_memory_bytes"], median_gap(result["sent"])
        yield {
            "stage": stage,
            "MB per rank": round(memory / 1e6),
            "MB per step": round(traffic / 1e6),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of shards")
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--experts", type=int, nargs="+", default=[0, 8])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--stages", action="store_true", help="our memory and traffic by stage")
    arguments = parser.parse_args()
    for size, experts in itertools.product(arguments.sizes, arguments.experts):
        model = {"size": size, "experts": experts}
        for row in (
            stage_costs(arguments, model) if arguments.stages else [compare(arguments, model)]
        ):
            print(json.dumps(model | row), flush=True)


if __name__ == "__main__":
    main()
