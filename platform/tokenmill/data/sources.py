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
    sources: dict[str, Source] = {}
    for name in inputs:
        scheme, files = Location.of(name).scheme, _files(name)
        kept = [f for f in files if exclude is None or not f.path.startswith(f"{exclude.path}/")]
        if files and not kept:
            raise UserError(f"{name} is inside the output folder {exclude}: write elsewhere")
        if not kept:
            raise UserError(
                f"{name}: found no file to read. Name a file, a glob, or a folder that holds "
                f"{', '.join(FOLDER_SUFFIXES)} files"
            )
        for file in kept:
            location = Location(scheme, file.path)
            if file.size > MAX_FILE_BYTES:
                raise UserError(f"{location} is over the limit of 1 GiB for one file: split it")
            # A link must not make a file count twice.
            identity = os.path.realpath(file.path) if location.is_local else str(location)
            sources.setdefault(identity, Source(location, file.size, file.mtime_ns or 0))
    return sorted(sources.values())


def sources_fingerprint(sources: Sequence[Source], *settings: object) -> str:
    """Changes when a file does, without reading any."""
    return fingerprint([(str(s.location), s.size, s.modified) for s in sources], *settings)


def _files(name: str) -> list[fs.FileInfo]:
    location = Location.of(name)
    if location.is_folder():
        return _folder_files(location)
    if location.exists():
        return [location.info()]
    if location.is_local:
        paths = glob.glob(os.path.expanduser(name), recursive=True)
        matches = location.filesystem.get_file_info([os.path.abspath(path) for path in paths])
        # A matched folder counts, as it would if the shell had expanded the pattern.
        for folder in [Location.of(path) for path in paths if os.path.isdir(path)]:
            matches += _folder_files(folder)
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
