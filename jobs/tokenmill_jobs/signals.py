"""The signals that ask a command to stop."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interrupt(signal_number: int, frame: object = None) -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def on_stop_signals(handler: Callable[[int, Any], None] | signal.Handlers) -> Iterator[None]:
    # Under nohup, a hang-up stays ignored.
    numbers = [
        n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN
    ]
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
