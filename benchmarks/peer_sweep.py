"""Finds the size and AdamW rate at which transformers' Trainer ends a timed run lowest.

A short run on all cores shows how many steps of each size fit in the time. Each size and rate then
trains for that many steps on one thread. Those losses do not depend on the clock, so once the step
counts are printed the machine may be used for other work.
"""

import argparse
import itertools
import json
import statistics
from concurrent.futures import ThreadPoolExecutor

from benchmarks.time_to_loss import VALIDATION_ROWS, report
from benchmarks.training_ranks import launch
from tokenmill.machine import available_cores

PACE_SECONDS = 20


def steps_that_fit(data, size, seconds):
    ends = launch("peer", data, {"size": size}, {"validation_rows": 1}, seconds=PACE_SECONDS)[
        "ends"
    ]
    step = statistics.median(after - before for before, after in itertools.pairwise(ends))
    return round((seconds - ends[0]) / step)


def final_loss(data, size, steps, rate):
    train = {"steps": steps, "validation_rows": VALIDATION_ROWS}
    loss = launch("peer", data, {"size": size}, train, threads=1, rate=rate)["validation_loss"]
    return report({"size": size, "steps": steps, "rate": rate, "loss": loss})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of shards")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 3, 1])
    parser.add_argument("--rates", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3, 4e-3])
    arguments = parser.parse_args()

    data = arguments.data
    steps = report(
        {size: steps_that_fit(data, size, arguments.seconds) for size in arguments.sizes}
    )
    with ThreadPoolExecutor(available_cores()) as pool:
        runs = [
            pool.submit(final_loss, data, size, steps[size], rate)
            for size, rate in itertools.product(arguments.sizes, arguments.rates)
        ]
    print("best:", json.dumps(min((run.result() for run in runs), key=lambda row: row["loss"])))


if __name__ == "__main__":
    main()
