"""What runs on each Ray Train worker."""

import logging
import os
import tempfile
from typing import Any

import ray
import ray.train
import torch
from ray.train.torch.config import TorchConfig, _set_torch_distributed_env_vars, _TorchBackend

from tokenmill.errors import UserError
from tokenmill.machine import stop_preempting
from tokenmill.training.execution import choose_execution
from tokenmill.training.plan import Plan

_SECONDS_BETWEEN_LOOKS = 1.0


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

    def __call__(self, row: dict[str, Any]) -> Any:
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


class FileRendezvous(TorchConfig):
    """Workers on one machine meet in a file. torch's TCP store would listen on every interface,
    without a token, and ask the DNS server about its clients."""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        with tempfile.NamedTemporaryFile(prefix="tokenmill-group-", delete=False) as store:
            worker_group.execute(_set_torch_distributed_env_vars)
            worker_group.execute(_join_group, store.name)  # the last to leave deletes the file


def _join_group(store: str) -> None:
    stop_preempting()
    context, gpu = ray.train.get_context(), bool(ray.get_gpu_ids())
    torch.distributed.init_process_group(
        "nccl" if gpu else "gloo",
        f"file://{store}",
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
    )


def run_worker(job: dict[str, Any]) -> None:
    os.environ["DS_ACCELERATOR"] = "cuda" if job["gpu"] else "cpu"  # read on import
    from tokenmill.training.loop import train

    plan: Plan = job["plan"]
    mailbox, context = job["mailbox"], ray.train.get_context()
    rank = context.get_world_rank()
    if rank == 0:
        logging.getLogger("tokenmill").addHandler(_LogsToDriver(mailbox))
        logging.getLogger("tokenmill").setLevel(logging.INFO)
    execution = choose_execution(plan.model, plan.train, job["gpu"], context.get_world_size())
    try:
        train(plan, execution, _Supervisor(mailbox, rank))
    except UserError as error:
        ray.get(mailbox.post.remote({"error": str(error)}))
        raise
