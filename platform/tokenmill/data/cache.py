"""Local copies of remote shards, which the workers of one machine share."""

import contextlib
import fcntl
import logging
import os
from pathlib import Path

import pyarrow as pa

from tokenmill.data.shards import shard_digest
from tokenmill.errors import DamagedFile
from tokenmill.storage import Location

log = logging.getLogger(__name__)

DEFAULT_CACHE_GB = 20


def map_shard(file: Location, cache_gb: float) -> pa.Buffer:
    """A copy that is evicted stays readable for as long as it is mapped."""
    if file.is_local:
        return file.map()
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenmill"
    copy = home / "shards" / file.name  # a shard is named after its contents
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # no copy yet
            copy.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            # So that one worker downloads it, and the others wait.
            fcntl.flock(
                stack.enter_context(open(home / f"{copy.stem[-1]}.lock", "w")), fcntl.LOCK_EX
            )
            os.utime(copy)
            return Location.of(copy).map()
        contents = file.map()
        if not copy.stem.endswith(shard_digest(contents)):
            raise DamagedFile(f"{file} is damaged: delete it, and build the data again")
        try:
            if _make_room(copy.parent, cache_gb * 1e9 - len(contents)):
                Location.of(copy).write(memoryview(contents))
                return Location.of(copy).map()
        except OSError as error:
            log.warning(
                "Keeping shards in memory, as %s cannot hold them: %s", home, error.strerror
            )
        return contents


def _make_room(folder: Path, allowed_bytes: float) -> bool:
    """Deletes the copies that were opened longest ago."""
    if allowed_bytes < 0:
        return False
    for info in sorted(Location.of(folder).listing(), key=lambda info: -info.mtime_ns):
        allowed_bytes -= info.size
        if allowed_bytes < 0:
            Path(info.path).unlink(missing_ok=True)
    return True
