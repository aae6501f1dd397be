"""What this process may use, within its container's limits."""

import ctypes
import math
import os
import platform
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(name: str) -> list[int]:
    """Empty where there is no limit."""
    words = (_CGROUP / name).read_text().split() if (_CGROUP / name).exists() else []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _cgroup_numbers("cpu.max")
    return min(cores or 1, math.ceil(quota[0] / quota[1])) if quota else cores or 1


def available_memory() -> int:
    free, limit = psutil.virtual_memory().available, _cgroup_numbers("memory.max")
    if not limit:
        return free
    # Not memory.current: that counts the page cache, which gives way when asked.
    usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    return min(free, limit[0] - int(usage["anon"]) - int(usage["shmem"]))


def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so each training step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
