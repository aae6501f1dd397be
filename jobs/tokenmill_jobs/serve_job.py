"""Deploys a model on Ray Serve."""

import contextlib
import ipaddress
import logging
import re
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.loading import check_loadable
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
    api_keys: Sequence[str] = field(default=(), repr=False)
    allow_open: bool = False
    max_requests: int | None = None

    def check(self) -> None:
        """Before Ray starts, or a long run, so that a mistake costs no time."""
        self.listen().close()

    def listen(self) -> socket.socket:
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            is_private = ipaddress.ip_address(address[0]).is_loopback
            if not (is_private or any(self.api_keys) or self.allow_open):
                raise UserError(
                    f"other machines can reach {self.host}: add --api-key, or --allow-open"
                )
            return socket.create_server(
                address[:2], family=family, dualstack_ipv6=address[0] == "::"
            )
        except OSError as error:
            raise UserError(
                f"cannot listen on {self.url} ({error.strerror}): change --port or --host"
            ) from None

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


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
    if draft := check_loadable(folder, engine):
        engine = engine.model_copy(update={"speculate": draft.source})
    log.info("Starting the service")
    launcher.start()
    resources, engine = _share_out(engine, replicas)
    settings = ServiceSettings(
        folder.source,
        Location.of(model).name if Location.of(model).is_folder() else model,
        *replicas,
        tuple(key_digest(key) for key in endpoint.api_keys if key),
        endpoint.max_requests or 8 * engine.max_sequences * replicas[1],
        engine,
    )
    with _deployed(settings, resources, endpoint, launcher.embedded):
        log.info("Serving %s at %s/v1", settings.name, endpoint.url)
        yield


def _share_out(
    engine: EngineOptions, replicas: tuple[int, int]
) -> tuple[dict[str, float], EngineOptions]:
    """What each replica takes of the cluster, and the options that keep it within that."""
    import ray

    cluster = ray.cluster_resources()
    gpus, each = int(cluster.get("GPU", 0)), engine.tensor_parallel
    gpus = gpus if engine.uses_gpu(gpus) else 0
    if gpus and replicas[0] * each > gpus:
        raise UserError(f"--replicas asks for {replicas[0] * each} GPUs, and there are {gpus}")
    nodes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    share = min(cluster["CPU"] / replicas[1], max(nodes))
    resources = (
        {"num_gpus": each, "num_cpus": 0.0} if gpus else {"num_cpus": int(share) or share * 0.99}
    )
    return resources, engine.model_copy(
        update={
            "device": "cuda" if gpus else "cpu",
            "threads": engine.threads or max(int(share), 1),
            "memory_share": min(len(nodes) / replicas[1], 1),
        }
    )


@contextlib.contextmanager
def _deployed(
    settings: ServiceSettings, resources: dict[str, float], endpoint: Endpoint, embedded: bool
) -> Iterator[None]:
    """An embedded Ray ends with this process, so the front may as well run here. That spares each
    chunk a trip through Serve's proxy, which would take a tenth of two cores from the engine."""
    from ray import serve

    from tokenmill_serve.deployments import engine_replicas, front_app, with_front
    from tokenmill_serve.listener import listening

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    engines = engine_replicas(settings, resources)
    serve.start(
        "Disabled" if embedded else "EveryNode",
        {"host": endpoint.host, "port": endpoint.port},
        logging_config={"enable_access_log": False},
    )
    try:
        if embedded:
            handle = serve.run(engines, name=_APPLICATION, route_prefix=None)
        else:
            serve.run(with_front(settings, engines), name=_APPLICATION)
    except RuntimeError as error:
        if mistake := re.search(r"tokenmill.errors.UserError: (.*)", str(error)):
            raise UserError(mistake[1]) from None  # Serve passes on only the replica's traceback
        raise JobFailed(f"the service did not start:\n{error}") from None
    if embedded:
        with listening(front_app(settings, handle), endpoint.listen()):
            yield
        return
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
