"""Finds the files that a user's paths, folders and globs name."""

import fnmatch
import glob
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

from pyarrow import fs

from tokenmill.artifacts import fingerprint
from tokenmill.errors import UserError
from tokenmill.storage import Location

log = logging.getLogger(__name__)

FOLDER_SUFFIXES = (".txt", ".md", ".jsonl")
MAX_FILE_BYTES = 1 << 30


@dataclass(frozen=True, order=True)
class Source:
    location: Location
    size: int
    modified: int


def find_sources(inputs: Sequence[str], exclude: Location | None = None) -> list[Source]:
    """Sorted, each file once. `exclude` keeps a job's output from becoming its input."""
    sources = set()
    for name in inputs:
        found = [
            Source(Location(Location.of(name).scheme, file.path), file.size, file.mtime_ns or 0)
            for file in _files(Location.of(name))
            if exclude is None or not file.path.startswith(f"{exclude.path}/")
        ]
        if not found:
            raise UserError(
                f"{name}: found no file to read. Name a file, a glob, or a folder that holds "
                f"{', '.join(FOLDER_SUFFIXES)} files"
            )
        sources.update(found)
    for source in sources:
        if source.size > MAX_FILE_BYTES:
            raise UserError(f"{source.location} is over the limit of 1 GiB for one file: split it")
    return sorted(sources)


def sources_fingerprint(sources: Sequence[Source], *settings: object) -> str:
    """Changes when a file does, without reading any."""
    return fingerprint([(str(s.location), s.size, s.modified) for s in sources], *settings)


def _files(location: Location) -> list[fs.FileInfo]:
    if location.is_folder():
        return _folder_files(location)
    if location.exists():
        return [location.info()]
    if location.is_local:
        matches = location.filesystem.get_file_info(glob.glob(location.path, recursive=True))
    else:
        fixed = location.path
        while glob.has_magic(fixed):
            fixed = os.path.dirname(fixed)
        below = Location(location.scheme, fixed).listing(recursive=True)
        matches = [info for info in below if fnmatch.fnmatchcase(info.path, location.path)]
    return [info for info in matches if info.is_file]


def _folder_files(folder: Location) -> list[fs.FileInfo]:
    visible = [
        info
        for info in folder.listing(recursive=True)
        if info.is_file and "/." not in info.path.removeprefix(folder.path)
    ]
    others = [info.path for info in visible if not info.path.lower().endswith(FOLDER_SUFFIXES)]
    if others:
        log.warning(
            "Passed over %d files of other types in %s, such as %s. A glob takes any type.",
            *(len(others), folder, os.path.basename(others[0])),
        )
    return [info for info in visible if info.path.lower().endswith(FOLDER_SUFFIXES)]
