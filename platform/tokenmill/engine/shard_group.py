"""The collectives between the ranks that share a model."""

import datetime
import os
from typing import Any

import torch.distributed as dist
from torch import Tensor

_PATIENCE = datetime.timedelta(minutes=5)  # a rank may be compiling kernels


class ShardGroup:
    """Apart from torch's default group, which the user's program may have a use for."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._backend: Any = None

    def join(self, folder: str, gpu: bool) -> None:
        store = dist.FileStore(f"{folder}/store", self.size)
        backend: Any = dist.ProcessGroupNCCL if gpu else dist.ProcessGroupGloo
        options = backend.Options() if gpu else backend._Options()
        options._timeout = _PATIENCE
        if gpu:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        else:
            options._devices = [backend.create_device("127.0.0.1")]
        self._backend = backend(store, self.rank, self.size, options)

    def add_up(self, x: Tensor) -> None:
        self._backend.allreduce([x]).wait()

    def broadcast(self, x: Tensor) -> None:
        self._backend.broadcast([x]).wait()
