"""Deploys the service on a cluster, through Ray Serve's REST API."""

import contextlib
import ipaddress
import logging
import time
from typing import Any

from tokenmill.errors import JobFailed, UserError
from tokenmill_jobs.cluster.api import ClusterApi
from tokenmill_jobs.cluster.submission import check_on
from tokenmill_jobs.console import harmless
from tokenmill_jobs.endpoint import Endpoint
from tokenmill_serve.arguments import APPLICATION, IMPORT_PATH, ServiceArguments
from tokenmill_serve.settings import key_digest

log = logging.getLogger(__name__)

_ON_THE_HEAD = {"node:__internal_head__": 0.001}  # where its state outlasts any worker
_SECONDS_TO_START = 3600


def check_endpoint(api: ClusterApi, endpoint: Endpoint) -> None:
    """`endpoint` is where each of the cluster's nodes will listen."""
    try:
        is_private = ipaddress.ip_address(endpoint.host).is_loopback
    except ValueError:
        raise UserError(f"--host {endpoint.host}: give an address such as 0.0.0.0") from None
    endpoint.check_keys(is_private)
    serving = _ours_alone(api)
    now = serving.get("http_options") or {"host": endpoint.host, "port": endpoint.port}
    if (now["host"], now["port"]) != (endpoint.host, endpoint.port):
        raise UserError(
            f"the cluster serves on {now['host']}:{now['port']}, which cannot change meanwhile: "
            f"use that, or first `tokenmill jobs stop {APPLICATION}`"
        )


def serve_on(url: str, arguments: ServiceArguments, endpoint: Endpoint, detach: bool) -> None:
    """Unless it detaches, the service ends with this command."""
    check_endpoint(api := ClusterApi(url), endpoint)
    _, found = check_on(api, "serve", arguments.model_dump(mode="json"))
    keys = {
        "api_key_digests": [key_digest(key).hex() for key in endpoint.api_keys],
        "admin_key_digest": key_digest(endpoint.make_admin_key()).hex(),
        "allow_open": True,  # as `check_endpoint` has decided
    }
    placed = {"front_resources": _ON_THE_HEAD, "max_requests": endpoint.max_requests}
    args = arguments.model_dump(mode="json") | found["arguments"] | keys | placed
    api.deploy(
        {
            "proxy_location": "HeadOnly",
            "http_options": {"host": endpoint.host, "port": endpoint.port},
            "applications": [{"name": APPLICATION, "import_path": IMPORT_PATH, "args": args}],
        }
    )
    log.info("Starting the service")
    with contextlib.suppress(KeyboardInterrupt):
        _until_running(api)
        log.info("Serving at %s/v1 on the cluster's head", endpoint.url)
        while not detach:
            time.sleep(0.5)
    if not detach:
        stop_service(api)


def service_status(api: ClusterApi) -> dict[str, Any] | None:
    return api.serving()["applications"].get(APPLICATION)


def stop_service(api: ClusterApi) -> None:
    _ours_alone(api)
    log.info("Finishing open requests")
    api.stop_serving()


def _ours_alone(api: ClusterApi) -> dict[str, Any]:
    if others := (serving := api.serving())["applications"].keys() - {APPLICATION}:
        raise UserError(f"the cluster also serves {min(others)}, which this would take down")
    return serving


def _until_running(api: ClusterApi) -> None:
    deadline, message = time.monotonic() + _SECONDS_TO_START, ""
    while (found := service_status(api) or {}).get("status") != "RUNNING":
        said = [own["message"] for own in (found, *found.get("deployments", {}).values()) if own]
        if (now := harmless("\n".join(filter(None, said)))) != message and now:
            log.warning("%s", message := now)
        if found.get("status") == "DEPLOY_FAILED" or time.monotonic() > deadline:
            raise JobFailed(
                f"the service did not start. To remove it: tokenmill jobs stop {APPLICATION}"
            )
        time.sleep(0.5)
