"""The verbs that look after what was submitted to a cluster."""

import datetime
import json
import time
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tokenmill.errors import UserError
from tokenmill_jobs.commands.arguments import Json

if TYPE_CHECKING:
    from tokenmill_jobs.cluster.api import ClusterApi

_SECONDS_TO_START = 30

Url = Annotated[
    str, Option("--cluster", envvar="TOKENMILL_CLUSTER", help="Ray's dashboard address.")
]
Name = Annotated[str, Argument(help="As `jobs list` shows it.")]


def list_jobs(cluster: Url, as_json: Json = False) -> None:
    """List a cluster's jobs, and its service."""
    from tokenmill_jobs.cluster.api import ClusterApi
    from tokenmill_jobs.console import print_table

    api = ClusterApi(cluster)
    jobs = [_described(job) for job in sorted(api.jobs(), key=lambda job: job["start_time"] or 0)]
    jobs += filter(None, [_service(api)])
    if as_json:
        print(json.dumps({"jobs": jobs}))
    else:
        columns = ["job", "status", "started", "folder"]
        print_table(columns, ([job[column] for column in columns] for job in jobs))


def status(name: Name, cluster: Url, as_json: Json = False) -> None:
    """Show how a job stands."""
    from tokenmill_jobs.cluster.api import ClusterApi
    from tokenmill_jobs.console import print_result

    print_result(_standing(ClusterApi(cluster), name), as_json)


def logs(
    name: Name,
    cluster: Url,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Print a job's log."""
    from tokenmill_jobs.cluster.api import ClusterApi
    from tokenmill_jobs.cluster.logs import print_log

    print_log(ClusterApi(cluster), name, follow, all_to_stdout=True)


def stop(name: Name, cluster: Url, as_json: Json = False) -> None:
    """Stop a job, and wait while it saves a checkpoint."""
    from tokenmill_jobs.cluster.api import ENDED, ClusterApi
    from tokenmill_jobs.cluster.deployment import stop_service
    from tokenmill_jobs.console import console, print_result
    from tokenmill_serve.arguments import APPLICATION

    standing = _standing(api := ClusterApi(cluster), name)
    if name == APPLICATION:
        stop_service(api)
        standing["status"] = "STOPPED"
    elif standing["status"] not in ENDED:
        api.stop(name)
        console.print("Waiting for it to save and end")
        deadline = time.monotonic() + _SECONDS_TO_START
        while (standing := _standing(api, name))["status"] not in ENDED:
            if standing["status"] == "PENDING" and time.monotonic() > deadline:
                console.print("It has not started, and Ray will stop it if it does")
                break
            time.sleep(0.5)
    print_result(standing, as_json)


def _standing(api: "ClusterApi", name: str) -> dict[str, Any]:
    from tokenmill_serve.arguments import APPLICATION

    if name != APPLICATION:
        return _described(api.job(name))
    if service := _service(api):
        return service
    raise UserError(f"{api.url} runs no tokenmill service")


def _described(job: dict[str, Any]) -> dict[str, Any]:
    return {
        "job": job["submission_id"],
        "status": job["status"],
        "started": _moment((job["start_time"] or 0) / 1000),
        "folder": (job["metadata"] or {}).get("writes", ""),
        "message": job["message"] or "",
    }


def _service(api: "ClusterApi") -> dict[str, Any] | None:
    from tokenmill_jobs.cluster.deployment import service_status

    if not (found := service_status(api)):
        return None
    return {
        "job": found["name"],
        "status": found["status"],
        "started": _moment(found["last_deployed_time_s"]),
        "folder": ((found["deployed_app_config"] or {}).get("args") or {}).get("model", ""),
        "message": found["message"],
    }


def _moment(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).isoformat(" ", "seconds")
