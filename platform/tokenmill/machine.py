"""What this process may use, within its container's limits."""

import contextlib
import ctypes
import math
import os
import platform
import socket
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_limit(*names: str) -> list[int]:
    """The numbers in those of the files that exist, version 2's or 1's. Empty if unlimited."""
    files = [_CGROUP / name for name in names]
    words = [word for file in files if file.exists() for word in file.read_text().split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _cgroup_limit("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores or 1, math.ceil(quota[0] / quota[1])) if quota else cores or 1


def available_memory() -> int:
    limits = _cgroup_limit("memory.max", "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limits])


def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so each training step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def stop_preempting() -> None:
    """For this thread and those it starts. Otherwise gloo's polling thread, on waking, takes the
    core from the very thread it waits for, and a small collective is five times slower."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # some sandboxes forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def free_port() -> int:
    """On loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
