"""A folder of results: a summary of each task, and a JSON Lines file of its rows."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenmill.artifacts import MANIFEST, Manifest
from tokenmill.checkpoint.manifest import EVALS
from tokenmill.errors import DamagedFile, UserError
from tokenmill.storage import Location


class EvaluationManifest(Manifest):
    KIND: ClassVar[str] = "evaluation"
    FORMAT: ClassVar[int] = 1

    model: str
    identity: str
    tasks: dict[str, dict[str, Any]]

    def scores(self) -> Iterator[tuple[str, str, float, list[float] | None]]:
        """Each with its task and metric, and then its interval."""
        for task, summary in self.tasks.items():
            for metric, interval in summary["intervals"].items():
                yield task, metric, summary[metric], interval


@dataclass(frozen=True)
class TaskResult:
    summary: dict[str, Any]
    rows: list[dict[str, Any]]


def evaluation_stamps(run: Location) -> dict[str, str]:
    """For each checkpoint that has scores, oldest first, something that changes with them."""
    pattern = rf"{re.escape((run / EVALS).path)}/(step-\d+)/{re.escape(MANIFEST)}"
    return {
        found[1]: f"{info.size}:{info.mtime_ns}"
        for info in (run / EVALS).listing(recursive=True)
        if (found := re.fullmatch(pattern, info.path))
    }


def claim_results(folder: Location, identity: str, tasks: Mapping[str, str]) -> None:
    """`tasks` are the fingerprints of those that must not replace other rows of the same name."""
    earlier = EvaluationManifest.find(folder)
    if earlier and earlier.identity != identity:
        raise UserError(
            f"{folder} holds results of other weights ({earlier.model}): choose another --out"
        )
    for name, summary in earlier.tasks.items() if earlier else ():
        if tasks.get(name, summary["fingerprint"]) != summary["fingerprint"]:
            raise UserError(
                f"{folder} holds results on other rows of {name}: move it, or see --out"
            )
    EvaluationManifest.claim(folder)


def save_result(folder: Location, model: str, identity: str, name: str, result: TaskResult) -> None:
    """Beside those of the model's other tasks."""
    (folder / f"{name}.jsonl").write_json_lines(result.rows)
    earlier = EvaluationManifest.find(folder)
    tasks = (earlier.tasks if earlier else {}) | {name: result.summary}
    EvaluationManifest(model=model, identity=identity, tasks=tasks).write(folder)


def read_results(folder: Location, manifest: EvaluationManifest) -> dict[str, TaskResult]:
    results = {}
    for name, summary in manifest.tasks.items():
        file = folder / f"{name}.jsonl"
        try:
            rows = [json.loads(line) for line in file.read().splitlines()]
        except (ValueError, FileNotFoundError):
            rows = []
        if len(rows) != summary["rows"]:
            raise DamagedFile(f"{file} is missing or cut short: evaluate that task again")
        results[name] = TaskResult(summary, rows)
    return results
