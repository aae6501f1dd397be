"""Real worker processes joined over gloo, without Ray. They stay up from one test to the next."""

import datetime
import multiprocessing
import os
import traceback

import cloudpickle

from tokenmill.process import stop_preempting


def _serve(rank, world, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(world))
    import torch

    stop_preempting()
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=120), world, rank
    )
    while True:
        try:
            pipe.send(cloudpickle.loads(pipe.recv())())
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)


class Workers:
    def __init__(self, world, store):
        context = multiprocessing.get_context("spawn")
        self.world, self.pipes, self.processes = world, [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, world, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, function):
        """Each rank's result. Raises the first rank's error."""
        for pipe in self.pipes:
            pipe.send(cloudpickle.dumps(function))
        results = [pipe.recv() for pipe in self.pipes]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def train(self, plan, stop_at=None, prepare=None):
        world = self.world

        def work():
            import pytest

            from tokenmill.training.execution import choose_execution
            from tokenmill.training.loop import train

            with pytest.MonkeyPatch.context() as patch:
                if prepare:
                    prepare(patch)
                execution = choose_execution(plan.model, plan.train, gpu=False, workers=world)
                train(plan, execution, lambda row: "stop" if row["step"] == stop_at else None)

        self.run(work)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
