"""Finds the runs in the folders that a user names, and gives them short names."""

import logging
from collections.abc import Iterator, Sequence

from pyarrow import fs

from tokenmill.artifacts import MANIFEST
from tokenmill.checkpoint.manifest import STAGES, RunManifest
from tokenmill.errors import UserError
from tokenmill.storage import Location
from tokenmill.tracking.metrics import METRICS

log = logging.getLogger(__name__)

_DEPTH = 3


def checked_roots(names: Sequence[str]) -> list[Location]:
    roots = list(dict.fromkeys(map(Location.of, names)))
    for root in roots:
        if not root.is_folder():
            raise UserError(f"{root} is not a folder: name a run.dir, or a folder that holds runs")
        if (root / MANIFEST).exists() and not RunManifest.find(root):
            raise UserError(f"{root} is not a run: name a run.dir, or a folder that holds runs")
    return roots


def find_runs(roots: Sequence[Location]) -> dict[str, Location]:
    names: dict[Location, str] = {}
    for root, label in zip(roots, _labels(roots), strict=True):
        found = list(_runs_in(root, _DEPTH))
        for run in found:
            name = label + run.path.removeprefix(root.path)
            is_implied = len(roots) == 1 and root not in found
            names.setdefault(run, name.removeprefix(f"{label}/") if is_implied else name)
    return {name: run for run, name in names.items()}


def _labels(roots: Sequence[Location]) -> list[str]:
    """As few of each path's last parts as tell the roots apart."""
    paths = [str(root).split("/") for root in roots]
    for parts in range(1, max(map(len, paths)) + 1):
        labels = ["/".join(path[-parts:]) for path in paths]
        if len(set(labels)) == len(labels):
            break
    return labels


def _runs_in(folder: Location, depth: int) -> Iterator[Location]:
    try:
        kinds = {info.base_name: info.type for info in folder.listing()}
        is_run = bool(RunManifest.find(folder)) if MANIFEST in kinds else METRICS in kinds
    except (OSError, UnicodeError, UserError) as error:
        log.warning("Passing over %s: %s", folder, error)
        return
    if is_run:
        yield folder
    # Other artifacts, such as shards, hold no runs.
    if is_run or (MANIFEST in kinds and folder.name != STAGES):
        if STAGES in kinds:
            yield from _runs_in(folder / STAGES, 1)
    elif depth:
        for name, kind in kinds.items():
            if kind == fs.FileType.Directory and not name.startswith("."):
                yield from _runs_in(folder / name, depth - 1)
