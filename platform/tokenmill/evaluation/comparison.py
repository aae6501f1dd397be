"""Compares two models' results row by row, and says where the second is worse."""

from collections.abc import Mapping
from typing import Any

from tokenmill.errors import UserError
from tokenmill.evaluation.results import TaskResult
from tokenmill.evaluation.statistics import difference
from tokenmill.evaluation.tasks import KINDS

_LOWER_IS_BETTER = {"bits_per_byte", "perplexity"}
_NOT_OF_THE_MODEL = {"judged_rate", "agreement", "kappa"}
_ROUNDING, _UNJUDGED_SHARE = 1e-6, 0.02


def compare_results(
    before: Mapping[str, TaskResult], after: Mapping[str, TaskResult], tolerance: float = 0
) -> dict[str, Any]:
    """A regression is a headline whose whole interval is worse by more than `tolerance`."""
    if alone := sorted(before.keys() ^ after.keys()):
        raise UserError(f"only one side has {', '.join(alone)}: evaluate both on the same files")
    tasks = {name: _compare(name, before[name], after[name], tolerance) for name in before}
    worse = [name for name, task in tasks.items() if task["verdict"] == "worse"]
    return {"tasks": tasks, "regressions": worse}


def _compare(name: str, before: TaskResult, after: TaskResult, tolerance: float) -> dict[str, Any]:
    a, b = before.summary, after.summary
    if a["fingerprint"] != b["fingerprint"]:
        raise UserError(
            f"the two sides had other rows of {name}: use the same file, --limit and --shots"
        )
    tokens_differ = [r.get("tokens") for r in before.rows] != [r.get("tokens") for r in after.rows]
    metrics = {}
    for key, metric in KINDS[a["kind"]].metrics.items():
        is_fair = key not in _NOT_OF_THE_MODEL and not (metric.per == "tokens" and tokens_differ)
        if is_fair and (change := difference(metric, before.rows, after.rows)):
            metrics[key] = {"a": a[key], "b": b[key], "difference": change.value}
            metrics[key]["interval"] = change.interval
    headline = next(iter(metrics), "")
    if not headline or (a["kind"] == "rubric" and headline != "score"):
        raise UserError(f"{name} has no row that was scored for both models")
    pairs = zip(before.rows, after.rows, strict=True)
    lost = sum("score" in x and "score" not in y for x, y in pairs)
    if lost > _UNJUDGED_SHARE * a["rows"]:
        raise UserError(
            f"{name}: the judge gave no verdict on {lost} of B's replies, so B cannot pass"
        )
    if metrics[headline]["interval"] is None:
        raise UserError(f"{name} has one row, which is too few to compare by")
    sign = -1 if headline in _LOWER_IS_BETTER else 1
    least, most = sorted(sign * end for end in metrics[headline]["interval"])
    is_worse, is_better = most < -tolerance - _ROUNDING, least > _ROUNDING
    protocols = a["protocol"], b["protocol"]
    return {
        "rows": a["rows"],
        "headline": headline,
        "verdict": "worse" if is_worse else "better" if is_better else "no clear change",
        "metrics": metrics,
        "protocol_differences": {
            key: [protocol.get(key) for protocol in protocols]
            for key in protocols[0] | protocols[1]
            if protocols[0].get(key) != protocols[1].get(key)
        },
    }
