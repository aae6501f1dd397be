"""What this process may use, within its container's limits."""

import math
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _text(file: Path) -> str:
    return file.read_text() if file.exists() else ""


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's group and those above it, of version 2 or 1. A limit on any of them binds."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, path = _CGROUPS / (controllers and controller), Path(own.lstrip("/"))
            yield from (root / group for group in (path, *path.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Those in whichever of the files exist. Empty if one says that there is no limit."""
    words = [word for name in names for word in _text(group / name).split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _control_groups("cpu"):
        if quota := _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def available_memory() -> int:
    """Cached files count as free, because the system drops them when it must."""
    free = [psutil.virtual_memory().available]
    for group in _control_groups("memory"):
        if limit := _numbers(group, "memory.max", "memory.limit_in_bytes"):
            used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
            stat = dict(map(str.split, _text(group / "memory.stat").splitlines()))
            kinds = ("active_file", "inactive_file")
            cached = sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in kinds)
            free.append(limit[0] - used + cached)
    return min(free)


def free_port() -> int:
    """On loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def host_and_port(host: str, port: int) -> str:
    """As a URL has them, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
