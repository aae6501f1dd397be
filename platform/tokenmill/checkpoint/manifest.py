"""Which checkpoints of a run are complete."""

import logging
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from tokenmill.artifacts import Manifest
from tokenmill.errors import DamagedFile
from tokenmill.storage import Location

log = logging.getLogger(__name__)

CHECKPOINTS, EVALS, STAGES = "checkpoints", "evals", "stages"
VALUE_HEAD = "value_head"
TRAINING_STATE = "training"  # holds PARAMETER/master, and PARAMETER/KIND for optimizer state
MASTER = "master"


class RunManifest(Manifest):
    """Says that the metrics and checkpoints beside it are ours to rewrite and prune."""

    KIND: ClassVar[str] = "run"
    FORMAT: ClassVar[int] = 1


class StagesManifest(Manifest):
    """The runs that a recipe made after a run's own checkpoint. The last is its result."""

    KIND: ClassVar[str] = "stages"
    FORMAT: ClassVar[int] = 1

    base: str
    runs: list[str]


class CheckpointManifest(Manifest):
    KIND: ClassVar[str] = "checkpoint"
    FORMAT: ClassVar[int] = 1

    step: int
    data: str  # the shards' fingerprint
    config: dict[str, Any]  # resolved
    state: dict[str, int | float]  # the objective's and the optimizer's counters
    files: dict[str, int]  # sizes
    origins: list[dict[str, Any]] = Field(default_factory=list)  # the files behind each data set
    parent: "CheckpointManifest | None" = None  # of `model.init`, which may since have been pruned

    def damaged(self, folder: Location) -> list[str]:
        """The files that are missing or cut short."""
        sizes = file_sizes(folder)
        return [name for name, size in self.files.items() if sizes.get(name) != size]


def file_sizes(folder: Location) -> dict[str, int]:
    files = (info for info in folder.listing(recursive=True) if info.is_file)
    return {info.path.removeprefix(f"{folder.path}/"): info.size for info in files}


def checkpoint_folder(run: Location, step: int) -> Location:
    return run / CHECKPOINTS / f"step-{step:08d}"


def checkpoint_folders(run: Location) -> list[Location]:
    """Newest first, complete or not."""
    folders = (run / CHECKPOINTS).children()
    return [folder for folder in reversed(folders) if re.fullmatch(r"step-\d{8}", folder.name)]


def newest_checkpoint(run: Location) -> tuple[Location, CheckpointManifest] | None:
    return next(complete_checkpoints(run), None)


def complete_checkpoints(run: Location) -> Iterator[tuple[Location, CheckpointManifest]]:
    """Newest first."""
    for folder in checkpoint_folders(run):
        try:
            manifest = CheckpointManifest.find(folder)
        except DamagedFile as error:
            log.warning("Passing over a checkpoint: %s", error)
            continue
        if manifest and (damaged := manifest.damaged(folder)):
            log.warning("Passing over %s: %s is missing or cut short", folder, damaged[0])
        elif manifest:
            yield folder, manifest
