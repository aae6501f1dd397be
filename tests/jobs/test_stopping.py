import contextlib
import signal
import threading

import pytest

from tokenmill_jobs.serve_job import serve_until_stopped
from tokenmill_jobs.signals import interrupt, on_stop_signals


@pytest.mark.timeout(60)
def test_a_service_stops_whichever_thread_gets_the_signal():
    ended = []

    @contextlib.contextmanager
    def service():
        threading.Timer(0.1, signal.raise_signal, [signal.SIGTERM]).start()
        try:
            yield
        finally:
            ended.append(True)

    with on_stop_signals(interrupt):
        serve_until_stopped(service())
    assert ended
