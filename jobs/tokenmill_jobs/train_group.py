"""What Ray Train is asked to run.

Its controller and its helpers are processes that start one after another. Nothing that they
unpickle imports torch, as Ray's own TorchTrainer would make each of them do.
"""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import (
    get_or_create_autoscaling_coordinator,
)
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from tokenmill.process import uncollected
from tokenmill.storage import Location
from tokenmill.training.plan import Plan
from tokenmill_jobs.crew import Crew


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL must see a node's other GPUs


class _BackendConfig(BackendConfig):
    backend_cls = _SharedGpus


class _Trainer(DataParallelTrainer):
    # Workers read shards themselves, so no process need hand out Ray's datasets.
    unused: tuple[type, ...] = (DatasetsCallback,)

    def _create_default_callbacks(self) -> list[Any]:
        usual = super()._create_default_callbacks()
        return [callback for callback in usual if not isinstance(callback, self.unused)]


class _EmbeddedTrainer(_Trainer):
    # The cleaner needs Ray's dashboard. Without one, it only holds up the end for 12 seconds.
    unused = (DatasetsCallback, PlacementGroupCleanerCallback)


def _run_worker(job: dict[str, Any]) -> None:
    os.environ["DS_ACCELERATOR"] = "cuda" if job["gpu"] else "cpu"  # read on import
    with uncollected():
        from tokenmill_jobs.train_worker import run_worker

    run_worker(**job)


def _tidy(scratch: Location) -> None:
    with contextlib.suppress(OSError):  # or it would hide why the run ended
        scratch.delete()


@contextlib.contextmanager
def ray_trainer(
    plan: Plan, crew: Crew, workers: int, mailbox: Any, embedded: bool
) -> Iterator[DataParallelTrainer]:
    get_or_create_autoscaling_coordinator()  # now, beside the controller that will wait for it
    # Ray Train checks that every worker can write here. It stores none of our state.
    scratch = plan.folder / ".ray"
    with contextlib.ExitStack() as stack:
        stack.callback(_tidy, scratch)
        meeting = None
        if embedded:  # workers that are cut short may still be writing there
            meeting = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        job = {"plan": plan, "mailbox": mailbox, "gpu": crew.gpu, "meeting": meeting}
        yield (_EmbeddedTrainer if embedded else _Trainer)(
            _run_worker,
            train_loop_config=job,
            backend_config=_BackendConfig(),
            scaling_config=ScalingConfig(
                num_workers=workers, use_gpu=crew.gpu, resources_per_worker=crew.resources
            ),
            run_config=RunConfig(
                name=uuid.uuid4().hex,
                storage_path=scratch.path,
                storage_filesystem=scratch.filesystem,
                failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
            ),
        )
