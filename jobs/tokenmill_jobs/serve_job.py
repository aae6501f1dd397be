"""Deploys a model on Ray Serve."""

import contextlib
import logging
import time
from collections.abc import Iterator

from tokenmill.artifacts import fingerprint
from tokenmill.checkpoint.folder import portable_name
from tokenmill.engine.options import EngineOptions
from tokenmill.errors import JobFailed, UserError
from tokenmill.storage import Location
from tokenmill_jobs.crew import Nodes, live_nodes
from tokenmill_jobs.endpoint import Endpoint, state_folder
from tokenmill_jobs.launcher import Launcher
from tokenmill_serve.arguments import APPLICATION
from tokenmill_serve.board import Version, Wish
from tokenmill_serve.settings import Scaling, ServiceSettings, key_digest
from tokenmill_serve.startup import check_service, service_settings

log = logging.getLogger(__name__)


@contextlib.contextmanager
def running_service(
    launcher: Launcher,
    model: str,
    endpoint: Endpoint,
    scaling: Scaling | None = None,
    engine: EngineOptions | None = None,
    follow: bool = False,
    state: str | None = None,
) -> Iterator[None]:
    """Entered once the service can answer. On leaving, open requests are finished first."""
    endpoint.check()
    scaling, engine = scaling or Scaling(), engine or EngineOptions()
    own_state = (
        state_folder() / f"serve-{endpoint.port}-{fingerprint(portable_name(model))[:12]}.json"
    )
    file = Location.of(state or own_state)
    folder, engine = check_service(model, file, follow, engine)
    launcher.start()
    log.info("Starting the service")
    resources, engine = share_out(engine, scaling, live_nodes())
    keys = key_digest(endpoint.make_admin_key()), tuple(map(key_digest, endpoint.api_keys))
    settings = service_settings(model, file, *keys, endpoint.max_requests, follow, scaling, engine)
    with _deployed(settings, Version.of(folder), resources, endpoint, launcher.embedded):
        log.info("Serving %s at %s/v1, with a chat page at %s", settings.name, *[endpoint.url] * 2)
        yield


def share_out(
    engine: EngineOptions, scaling: Scaling, nodes: Nodes
) -> tuple[dict[str, float], EngineOptions]:
    """What each replica takes of the cluster, and the options that keep it within that."""
    gpus, each = int(sum(node.get("GPU", 0) for node in nodes)), engine.tensor_parallel
    gpus = gpus if engine.uses_gpu(gpus) else 0
    if gpus and scaling.least * each > gpus:
        raise UserError(f"--replicas asks for {scaling.least * each} GPUs, and there are {gpus}")
    if not gpus:  # so that no GPU node is kept for its cores
        nodes = [node for node in nodes if node.get("CPU") and not node.get("GPU")] or nodes
    cores = [node.get("CPU", 0) for node in nodes]
    share = min(sum(cores) / scaling.most, max(cores))
    resources = (
        {"num_gpus": each, "num_cpus": 0.0} if gpus else {"num_cpus": int(share) or share * 0.99}
    )
    return resources, engine.model_copy(
        update={
            "device": "cuda" if gpus else "cpu",
            "threads": engine.threads or max(int(share), 1),
            "memory_share": min(len(nodes) / scaling.most, 1),
        }
    )


@contextlib.contextmanager
def _deployed(
    settings: ServiceSettings,
    first: Version,
    resources: dict[str, float],
    endpoint: Endpoint,
    embedded: bool,
) -> Iterator[None]:
    """An embedded Ray ends with this process, so the front may as well run here. That spares each
    chunk a trip through Serve's proxy, which would take a tenth of two cores from the engine."""
    from ray import serve

    from tokenmill_serve.deployments import (
        board_of,
        engine_replicas,
        front_app,
        on_this_node,
        with_front,
    )
    from tokenmill_serve.listener import listening

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    board, application = board_of(settings), engine_replicas(settings, resources)
    board.post_wish(Wish(current=first))
    serve.start(
        "Disabled" if embedded else "EveryNode",
        {"host": endpoint.host, "port": endpoint.port},
        logging_config={"enable_access_log": False},
    )
    with contextlib.ExitStack() as stack:
        if not embedded:  # a cluster outlives us
            stack.callback(board.clear)
            stack.callback(_delete_application)
            application = with_front(settings, application, on_this_node())  # by its state file
        try:
            handle = serve.run(
                application, name=APPLICATION, route_prefix=None if embedded else "/"
            )
        except RuntimeError as error:
            raise JobFailed(f"the service did not start:\n{error}") from None
        for report in board.reports().values():
            if report.failure and not report.can_serve:
                raise UserError(f"{first.source} cannot be served: {report.failure[1]}")
        if embedded:
            stack.enter_context(listening(front_app(settings, handle), endpoint.listen()))
        yield


def _delete_application() -> None:
    from ray import serve

    with contextlib.suppress(TimeoutError):  # Serve waits a minute
        serve.delete(APPLICATION)


def serve_until_stopped(service: contextlib.AbstractContextManager[None]) -> None:
    """Being told to stop is how a service ends well."""
    with contextlib.suppress(KeyboardInterrupt), service:
        try:
            while True:
                time.sleep(0.5)  # a signal that reaches another thread does not end a sleep
        finally:
            log.info("Finishing open requests. Press Ctrl-C again to cut them")
