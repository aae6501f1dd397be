"""Runs one model on several devices of a machine, with a process for each.

The engine is rank 0. It alone schedules and samples. For each step it writes the number of rows to
the others' standard input, and broadcasts the runner's inputs. They end when that pipe closes.
"""

import json
import os
import subprocess
import sys
import tempfile
import weakref
from typing import Any

import torch
from torch import Tensor

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.runner import Runner
from tokenmill.engine.shard_group import ShardGroup
from tokenmill.engine.sharding import load_shard
from tokenmill.errors import JobFailed
from tokenmill.kernels.choice import kernels_for
from tokenmill.process import stop_preempting


def lead(
    runner: Runner, group: ShardGroup, model: ModelFolder, blocks: int, options: EngineOptions
) -> None:
    """Starts the other ranks, and makes them take part in each of the runner's steps."""
    meeting, pipe = tempfile.TemporaryDirectory(prefix="tokenmill-ranks-"), subprocess.PIPE
    settings = [model.source, meeting.name, blocks, options.model_dump()]
    followers: list[Any] = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps([rank, *settings])],
            stdin=pipe,
            stdout=pipe,
            bufsize=0,
            start_new_session=True,  # Ctrl-C must not end them before open requests finish
        )
        for rank in range(1, group.size)
    ]
    dismiss = weakref.finalize(runner, _dismiss, followers, meeting)
    if not all(b"loaded\n" in follower.stdout for follower in followers):
        raise JobFailed("a tensor-parallel rank failed to load; its report is above")
    group.join(meeting.name, runner.device.type == "cuda")
    decode, own = runner.decode, weakref.proxy(runner)  # no cycle, so the ranks end with it

    def decode_together(rows: int) -> Tensor:
        if not dismiss.alive:
            raise JobFailed(
                "a step was cut short, so the ranks are out of step: load the model again"
            )
        try:
            for follower in followers:
                follower.stdin.write(b"%d\n" % rows)
            group.broadcast(own.inputs_of(rows))
            return decode(rows)
        except BaseException:
            dismiss()
            raise

    runner.decode = decode_together


def _dismiss(followers: list[Any], meeting: tempfile.TemporaryDirectory[str]) -> None:
    for follower in followers:
        with follower:
            follower.kill()
    meeting.cleanup()


def _follow(rank: int, source: str, meeting: str, blocks: int, settings: dict[str, Any]) -> None:
    options = EngineOptions(**settings)
    gpu, group = options.device == "cuda", ShardGroup(rank, options.tensor_parallel)
    if gpu:
        torch.cuda.set_device(rank)
    stop_preempting()
    kernels = kernels_for("cuda" if gpu else "cpu", options.threads or 1, options.quantize)
    decoder = load_shard(ModelFolder.open(source), kernels, group, options.adapters.values())
    runner = Runner(decoder, blocks, options)
    print("loaded", flush=True)
    os.dup2(2, 1)  # nobody reads the pipe any more, and NCCL logs to it
    group.join(meeting, gpu)
    for line in sys.stdin:
        group.broadcast(runner.inputs_of(int(line)))
        runner.decode(int(line))


if __name__ == "__main__":
    _follow(*json.loads(sys.argv[1]))
