"""Finds the files that a user's paths, folders and globs name."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pyarrow import fs

from tokenmill.artifacts import MANIFEST, fingerprint
from tokenmill.data import hub
from tokenmill.data.formats import LAYOUTS, Format, check_readable
from tokenmill.errors import UserError
from tokenmill.storage import Location

log = logging.getLogger(__name__)

_ABOUT_A_DATA_SET = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|eval|dev)(?![a-z])")


@dataclass(frozen=True, order=True)
class Source:
    location: Location
    size: int
    modified: int


def find_sources(inputs: Sequence[str], exclude: Location | None = None) -> list[Source]:
    """Sorted, each file once. `exclude` keeps a job's output from becoming its input."""
    sources: dict[str, Source] = {}
    for name in inputs:
        named = hub.pinned(name) if name.startswith("hf://") else Location.of(name)
        files = _files(name, named)
        kept = [f for f in files if exclude is None or not f.path.startswith(f"{exclude.path}/")]
        if files and not kept:
            raise UserError(f"{name} is inside the output folder {exclude}: write elsewhere")
        if not kept:
            raise UserError(
                f"{name}: found no file to read. Name a file, a glob, or a folder that holds "
                f"{', '.join(LAYOUTS)} files"
            )
        for file in kept:
            location = Location(named.scheme, file.path)
            check_readable(location)
            # A link must not make a file count twice.
            identity = os.path.realpath(file.path) if location.is_local else str(location)
            sources.setdefault(identity, Source(location, file.size, file.mtime_ns or 0))
    return sorted(sources.values())


def sources_fingerprint(sources: Sequence[Source], *settings: object) -> str:
    """Changes when a file does, without reading any."""
    return fingerprint([(str(s.location), s.size, s.modified) for s in sources], *settings)


def _files(name: str, location: Location) -> list[fs.FileInfo]:
    if location.is_folder():
        files = _folder_files(location)
        _check_one_split(name, location, files)
        return files
    if location.exists():
        if not (info := location.info()).is_file:
            raise UserError(f"{name} is a pipe or a device: save what it gives to a file")
        return [info]
    if location.is_local:
        paths = glob.glob(os.path.expanduser(name), recursive=True)
        matches = location.filesystem.get_file_info([os.path.abspath(path) for path in paths])
    else:
        fixed = location.path
        while glob.has_magic(fixed):
            fixed = os.path.dirname(fixed)
        below = Location(location.scheme, fixed).listing(recursive=True)
        # Here * crosses folders too, so ** adds nothing.
        pattern = location.path.replace("**/", "*")
        matches = [info for info in below if info.is_file and fnmatchcase(info.path, pattern)]
    # A matched folder counts, as it would if the shell had expanded the pattern.
    folders = [Location.of(info.path) for info in matches if info.type == fs.FileType.Directory]
    return [info for info in matches if info.is_file] + [
        info for folder in folders for info in _folder_files(folder)
    ]


def _folder_files(folder: Location) -> list[fs.FileInfo]:
    visible = [
        info
        for info in folder.listing(recursive=True)
        if info.type != fs.FileType.Directory and "/." not in info.path.removeprefix(folder.path)
    ]
    # Tokenizers, shards and runs that were written beside the text are not more of it.
    ours = tuple(info.path.removesuffix(MANIFEST) for info in visible if info.base_name == MANIFEST)
    about = {"README.md"} if folder.scheme == "hf" else set()
    if any(info.base_name in _ABOUT_A_DATA_SET for info in visible):
        about |= {*_ABOUT_A_DATA_SET, "state.json"}
    visible = [i for i in visible if not i.path.startswith(ours) and i.base_name not in about]
    others = {
        info.path
        for info in visible
        if not info.is_file or Format.of(info.path).suffix not in LAYOUTS
    }
    if others:
        log.warning(
            "Passed over %d files of other types in %s, such as %s. A glob takes any type.",
            *(len(others), folder, os.path.basename(min(others))),
        )
    return [info for info in visible if info.path not in others]


def _check_one_split(name: str, folder: Location, files: Sequence[fs.FileInfo]) -> None:
    """A whole data set would put its test rows into training. Elsewhere, names may mean nothing."""
    paths = (info.path.removeprefix(folder.path).lower() for info in files)
    splits = {split for path in paths for split in _SPLIT.findall(path)[-1:]}
    if len(splits) > 1:
        message = (
            f"{name} holds the splits {', '.join(sorted(splits))}. Choose among its files with "
            f"a glob, such as '{name.rstrip('/')}/**/*train*'"
        )
        if folder.scheme == "hf":
            raise UserError(message)
        if "train" in splits:
            log.warning(message)
