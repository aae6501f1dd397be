"""The process that copies a run to wandb: rows from the driver, and the rest from the run folder.

Whatever wandb missed is still in that folder, so each start first makes up for it.
"""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tokenmill.checkpoint.lineage import Ancestor, lineage
from tokenmill.checkpoint.manifest import (
    EVALS,
    CheckpointManifest,
    checkpoint_folder,
    checkpoint_folders,
    newest_checkpoint,
)
from tokenmill.evaluation.results import EvaluationManifest, evaluation_stamps
from tokenmill.storage import Location
from tokenmill.tracking.metrics import METRICS, read_metrics
from tokenmill.tracking.wandb_ledger import Ledger, Sent
from tokenmill.tracking.wandb_link import SECONDS_TO_FINISH
from tokenmill.tracking.wandb_run import WandbRun

_SECONDS_BETWEEN_READS, _SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_TRIES = 0.5, 10, 15


class _Driver:
    """Its order, its rows, and word of its end."""

    def __init__(self, spool: BinaryIO) -> None:
        self._spool, self._partial = spool, b""
        self.order = json.loads(spool.readline())
        self.ended, self.ended_well = threading.Event(), False
        threading.Thread(target=self._watch, daemon=True).start()

    def rows(self) -> Iterator[dict[str, Any]]:
        """Those that have come since the last call."""
        while line := self._spool.readline():
            self._partial += line
            if line.endswith(b"\n"):
                whole, self._partial = self._partial, b""
                with contextlib.suppress(ValueError):  # cut short by a full disk
                    yield json.loads(whole)

    def first_row(self) -> dict[str, Any] | None:
        while True:
            ended = self.ended.wait(_SECONDS_BETWEEN_READS)
            if (row := next(self.rows(), None)) or ended:
                return row

    def _watch(self) -> None:
        self.ended_well = bool(os.read(0, 16))
        self.ended.set()
        time.sleep(SECONDS_TO_FINISH)  # a driver that was killed cannot end us
        os._exit(1)


class _Writer:
    def __init__(self, driver: _Driver) -> None:
        self._driver, self._order = driver, driver.order
        self._folder = Location.of(self._order["folder"])
        self._ledger = Ledger.read(self._folder)
        destination = f"{self._order['mode']}:{self._order['project']}"
        self._sent = self._ledger.sent.setdefault(destination, Sent())
        self._scores: dict[int, EvaluationManifest] = {}
        self._warned: set[str] = set()

    def is_behind(self) -> bool:
        point, sent = newest_checkpoint(self._folder), self._sent
        return point is not None and (
            min(sent.step, sent.checkpoint) < point[1].step
            or sent.evaluations != evaluation_stamps(self._folder)
        )

    def write(self, first_row: dict[str, Any] | None) -> None:
        run = self._connect()
        # wandb makes this wait for an upload, which must not keep rows back.
        inputs = threading.Thread(target=self._send_start, args=[run], daemon=True)
        inputs.start()
        with self._warning("earlier steps"):
            self._send_earlier_rows(run, first_row)
        if first_row:
            self._send_row(run, first_row)
        next_look, ended = 0.0, False
        while not ended:
            ended = self._driver.ended.wait(_SECONDS_BETWEEN_READS)
            for row in self._driver.rows():
                self._send_row(run, row)
            if ended or time.monotonic() > next_look:
                with self._warning("a checkpoint"):
                    self._send_checkpoints(run)
                with self._warning("an evaluation"):
                    self._send_evaluations(run)
                next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        inputs.join(SECONDS_TO_FINISH / 4)
        run.finish()
        self._ledger.write(self._folder)  # only now is it sure that all has arrived

    def _connect(self) -> WandbRun:
        order = self._order
        while True:
            ended = self._driver.ended.is_set()
            with self._warning("the run"):
                self._ledger.write(self._folder)
                return WandbRun(
                    self._folder, self._ledger.id, order["mode"], order["project"], order["config"]
                )
            if ended:
                sys.exit(1)
            self._driver.ended.wait(_SECONDS_BETWEEN_TRIES)

    def _send_start(self, run: WandbRun) -> None:
        with self._warning("the model that the run started from"):
            if init := self._order["config"]["model"]["init"]:
                run.start_from(init, lineage(Location.of(init)))

    def _send_earlier_rows(self, run: WandbRun, first_row: dict[str, Any] | None) -> None:
        if (received := run.received_step()) is not None:
            self._sent.step = received
        for row in read_metrics(self._folder) if (self._folder / METRICS).exists() else ():
            if first_row and row["step"] >= first_row["step"]:
                break
            run.add_samples(row)
            if row["step"] > self._sent.step:
                run.log_numbers(row)
                self._sent.step = row["step"]
        run.log_samples()

    def _send_row(self, run: WandbRun, row: dict[str, Any]) -> None:
        with self._warning("a step"):
            run.log_numbers(row)
            self._sent.step = row["step"]
            if row.get("samples"):
                run.add_samples(row)
                run.log_samples()

    def _send_checkpoints(self, run: WandbRun) -> None:
        newest_sent = checkpoint_folder(self._folder, self._sent.checkpoint)
        for folder in reversed(checkpoint_folders(self._folder)):
            if folder > newest_sent and (manifest := CheckpointManifest.find(folder)):
                run.log_checkpoint(Ancestor(folder, manifest))
                self._sent.checkpoint = manifest.step

    def _send_evaluations(self, run: WandbRun) -> None:
        stamps = evaluation_stamps(self._folder)
        if stamps == self._sent.evaluations:
            return
        for name, stamp in stamps.items():
            step = int(name.removeprefix("step-"))
            is_new = self._sent.evaluations.get(name) != stamp
            if (is_new or step not in self._scores) and (
                scores := EvaluationManifest.find(self._folder / EVALS / name)
            ):
                self._scores[step] = scores
                if is_new:
                    run.log_scores(step, scores)
        run.log_score_table(self._scores)
        self._sent.evaluations = stamps

    @contextlib.contextmanager
    def _warning(self, what: str) -> Iterator[None]:
        """One thing that fails keeps no other back. The driver logs what is printed."""
        try:
            yield
        except Exception as error:
            if what not in self._warned:
                self._warned.add(what)
                reason = " ".join(str(error).split())
                with contextlib.suppress(BrokenPipeError):
                    print(
                        f"The run is unharmed, but wandb did not take {what}: {reason}", flush=True
                    )


def _main(spool: Path) -> None:
    with spool.open("rb") as file:
        spool.unlink()  # so that nothing is left, however we end
        driver = _Driver(file)
        # Until a step or a good end, the folder may turn out to hold another run.
        if (first_row := driver.first_row()) or driver.ended_well:
            writer = _Writer(driver)
            if first_row or writer.is_behind():
                writer.write(first_row)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
