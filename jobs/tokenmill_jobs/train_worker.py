"""What runs on each Ray Train worker."""

import datetime
import logging
import os
from typing import Any

import ray
import ray.train
import torch
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import get_device

from tokenmill.errors import UserError
from tokenmill.machine import free_port, host_and_port
from tokenmill.process import stop_preempting
from tokenmill.training.execution import choose_execution
from tokenmill.training.loop import Order, train
from tokenmill.training.plan import Plan

_SECONDS_BETWEEN_LOOKS = 1.0
_PATIENCE = datetime.timedelta(minutes=30)  # with the slowest worker, in a collective


class _LogsToDriver(logging.Handler):
    def __init__(self, mailbox: Any) -> None:
        super().__init__()
        self._mailbox = mailbox

    def emit(self, record: logging.LogRecord) -> None:
        self._mailbox.post.remote({"log": (record.levelno, record.getMessage())})


class _Supervisor:
    def __init__(self, mailbox: Any, rank: int) -> None:
        self._mailbox, self._rank = mailbox, rank
        self._reply: Any = None
        self._unwatched_seconds = 0.0
        self._doomed_nodes: set[str] = set()

    def __call__(self, row: dict[str, Any]) -> Order | None:
        stop = False
        if self._rank == 0:
            # The answer to the last post, which has had a whole step to come.
            stop = self._reply is not None and ray.get(self._reply)
            self._reply = self._mailbox.post.remote({"row": row})
        # A barrier, so every rank must ask at the same steps. `step_s` is the same on all.
        self._unwatched_seconds += row["step_s"]
        notice = False
        if self._unwatched_seconds >= _SECONDS_BETWEEN_LOOKS:
            self._unwatched_seconds = 0
            if info := ray.train.get_preemption_info():
                notice = not self._doomed_nodes.issuperset(info.preempted_node_ids)
                self._doomed_nodes.update(info.preempted_node_ids)
        return "stop" if stop else "save" if notice else None


def _join_group(rank: int, world: int, gpu: bool, meeting: str | None) -> None:
    """Workers on one machine meet in a folder. torch's TCP store listens on every interface,
    without a token, and asks the DNS server about its clients."""
    stop_preempting()
    if gpu:
        torch.cuda.set_device(get_device())
    if meeting:
        store = f"file://{meeting}/group"
    else:
        own = host_and_port(ray.util.get_node_ip_address(), free_port())
        store = broadcast_from_rank_zero(f"tcp://{own}")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
    torch.distributed.init_process_group("nccl" if gpu else "gloo", store, _PATIENCE, world, rank)


def run_worker(plan: Plan, mailbox: Any, gpu: bool, meeting: str | None) -> None:
    context = ray.train.get_context()
    rank, world = context.get_world_rank(), context.get_world_size()
    _join_group(rank, world, gpu, meeting)
    if rank == 0:
        logging.getLogger("tokenmill").addHandler(_LogsToDriver(mailbox))
        logging.getLogger("tokenmill").setLevel(logging.INFO)
    execution = choose_execution(plan.model, plan.train, gpu, world)
    if execution.compile:
        logging.getLogger("tokenmill").info("Compiling the model, so the first step takes longer")
    try:
        train(plan, execution, _Supervisor(mailbox, rank))
    except UserError as error:
        ray.get(mailbox.post.remote({"error": str(error)}))
        raise
