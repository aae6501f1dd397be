"""Starts and stops the servers that a benchmark compares."""

import contextlib
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.gguf_file import export_gguf
from tokenmill.machine import available_cores, free_port
from tokenmill.storage import Location

SAMPLED = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}


class Server:
    """Suspended except while `awake`, so that its housekeeping takes no time from the others."""

    def __init__(self, process, port):
        self.url, self._root = f"http://127.0.0.1:{port}", psutil.Process(process.pid)

    def processes(self):
        return [self._root, *self._root.children(recursive=True)]

    def private_memory(self):
        return sum(process.memory_full_info().uss for process in self.processes())

    def each(self, method):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                method(process)

    def is_healthy(self):
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"{self.url}/health").status == 200

    @contextlib.contextmanager
    def awake(self):
        self.each(psutil.Process.resume)
        time.sleep(0.6)  # for the timers that fell due meanwhile, and a replica's next report
        yield self.url
        self.each(psutil.Process.suspend)


@contextlib.contextmanager
def running(*command):
    port = free_port()
    with tempfile.TemporaryFile("w+") as log:
        command = [*map(str, command), "--port", str(port)]
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            server = Server(process, port)
            try:
                while not server.is_healthy():
                    if process.poll() is not None:
                        log.seek(0)
                        sys.exit(f"{command} did not start:\n{log.read()[-3000:]}")
                    time.sleep(0.05)
                server.each(psutil.Process.suspend)
                yield server
            finally:
                if process.poll() is None:
                    server.each(psutil.Process.resume)
                    process.terminate()


def tokenmill_server(model, *options):
    return running(sys.executable, "-m", "tokenmill_jobs", "serve", model, *options)


def llama_server(programs, file, *options):
    return running(programs / "llama-server", "-m", file, "-t", available_cores(), *options)


def gguf_file(programs, model, kind, folder):
    """Our f16 export, rounded further by llama.cpp's own tool."""
    half, rounded = Path(folder, "f16.gguf"), Path(folder, f"{kind}.gguf")
    if not half.exists():
        export_gguf(ModelFolder.open(model), Location.of(half), "f16")
    if not rounded.exists():
        command = [programs / "llama-quantize", half, rounded, kind]
        subprocess.run(command, check=True, capture_output=True)
    return rounded
