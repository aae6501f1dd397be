"""Deploys a model on Ray Serve."""

import contextlib
import ipaddress
import logging
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import check_weights
from tokenmill.engine.options import EngineOptions
from tokenmill.errors import JobFailed, UserError
from tokenmill.storage import Location
from tokenmill_jobs.launcher import Launcher
from tokenmill_serve.settings import ServiceSettings, key_digest

log = logging.getLogger(__name__)

_APPLICATION = "tokenmill"


@dataclass(frozen=True)
class Endpoint:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)

    def check(self) -> None:
        """Before Ray starts, or a long run, so that a mistake costs no time."""
        try:
            family, *_, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[
                0
            ]
            if not self.api_key and not ipaddress.ip_address(address[0]).is_loopback:
                raise UserError(f"other machines can reach {self.host}: add --api-key")
            socket.create_server(address[:2], family=family).close()
        except OSError as error:
            raise UserError(
                f"cannot listen on {self.url} ({error.strerror}): change --port or --host"
            ) from None

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


def parse_replicas(text: str) -> tuple[int, int]:
    least, _, most = text.partition(":")
    most = most or least
    if not (least.isdecimal() and most.isdecimal() and 1 <= int(least) <= int(most)):
        raise UserError(f"--replicas {text}: give a number, or MIN:MAX with 1 <= MIN <= MAX")
    return int(least), int(most)


@contextlib.contextmanager
def running_service(
    launcher: Launcher,
    model: str,
    endpoint: Endpoint,
    replicas: tuple[int, int] = (1, 1),
    engine: EngineOptions | None = None,
) -> Iterator[None]:
    """Entered once the service can answer. On leaving, open requests are finished first."""
    endpoint.check()
    folder, engine = ModelFolder.open(model), engine or EngineOptions()
    check_weights(folder)
    log.info("Starting the service")
    launcher.start()
    import ray
    from ray import serve

    from tokenmill_serve.deployments import application

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    cluster = ray.cluster_resources()
    gpus = int(cluster["GPU"]) if engine.uses_gpu("GPU" in cluster) else 0
    if gpus and replicas[0] > gpus:
        raise UserError(f"--replicas asks for {replicas[0]} GPUs, and there are {gpus}")
    share = cluster["CPU"] / replicas[1]
    resources = (
        {"num_gpus": 1.0, "num_cpus": 0} if gpus else {"num_cpus": int(share) or share * 0.99}
    )
    memory_share = min(len(ray.nodes()) / replicas[1], 1)
    device, threads = "cuda" if gpus else "cpu", engine.threads or max(int(share), 1)
    engine = engine.model_copy(
        update={"device": device, "threads": threads, "memory_share": memory_share}
    )

    settings = ServiceSettings(
        folder.source,
        Location.of(model).name if Location.of(model).is_folder() else model,
        *replicas,
        key_digest(endpoint.api_key) if endpoint.api_key else None,
        engine,
    )
    quiet = {"enable_access_log": False}
    serve.start(http_options={"host": endpoint.host, "port": endpoint.port}, logging_config=quiet)
    try:
        serve.run(application(settings, resources), name=_APPLICATION)
    except RuntimeError as error:
        raise JobFailed(f"the service did not start:\n{error}") from None
    log.info("Serving %s at %s/v1", settings.name, endpoint.url)
    try:
        yield
    finally:
        with contextlib.suppress(TimeoutError):  # Serve waits a minute
            serve.delete(_APPLICATION)


def serve_until_stopped(service: contextlib.AbstractContextManager[None]) -> None:
    """Being told to stop is how a service ends well."""
    with contextlib.suppress(KeyboardInterrupt), service:
        try:
            while True:
                time.sleep(3600)
        finally:
            log.info("Finishing open requests. Press Ctrl-C again to cut them")
