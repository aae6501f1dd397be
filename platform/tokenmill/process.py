"""Settings of this process that make it faster."""

import contextlib
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For importing torch. That leaves little garbage, and looking for it slows it by a third."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
