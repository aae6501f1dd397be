"""`metrics.jsonl`: one row for each step."""

import json
import tempfile
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from tokenmill.storage import Location

METRICS = "metrics.jsonl"


def read_metrics(run: Location) -> list[dict[str, Any]]:
    """In a live run, the last line may be half written."""
    return [json.loads(line) for line in (run / METRICS).read().split(b"\n")[:-1]]


class MetricsFile:
    """Object stores cannot append, so a remote run writes locally and uploads with checkpoints."""

    def __init__(self, run: Location, resumed_step: int) -> None:
        self.location = run / METRICS
        earlier = self.location.read() if self.location.exists() else b""
        # Rows past the checkpoint are about to be made again, and the last may be half written.
        kept = b"".join(
            line
            for line in earlier.splitlines(keepends=True)
            if line.endswith(b"}\n") and json.loads(line)["step"] <= resumed_step
        )
        self._scratch = tempfile.TemporaryDirectory()
        self._path = Path(self.location.path if run.is_local else f"{self._scratch.name}/{METRICS}")
        Location.of(self._path).write(kept)

    def append(self, row: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(to_jsonable_python(row, inf_nan_mode="null")) + "\n")

    def upload(self) -> None:
        if not self.location.is_local:
            self.location.write(self._path.read_bytes())
