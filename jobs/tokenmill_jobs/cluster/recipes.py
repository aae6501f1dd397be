"""Submits a config to a cluster, and then serves its model there."""

from tokenmill.errors import UserError
from tokenmill.training.config import Config
from tokenmill_jobs.cluster.api import ClusterApi
from tokenmill_jobs.cluster.deployment import check_endpoint, serve_on
from tokenmill_jobs.cluster.submission import check_spelling, run_on
from tokenmill_jobs.endpoint import Endpoint
from tokenmill_serve.arguments import ServiceArguments


def submit_training(
    url: str,
    command: str,
    config: Config,
    detach: bool,
    as_json: bool,
    serve: Endpoint | None = None,
) -> None:
    if serve and detach:
        raise UserError("--serve waits for the run: drop --detach, or use `serve --cluster` later")
    for data in (config.data, *(stage.data for stage in config.stages.values())):
        check_spelling([*(data.inputs or [data.path or ""]), *data.mix, *data.exclude_overlap])
    check_spelling(config.eval.files)
    if serve:
        check_endpoint(ClusterApi(url), serve)
    run_on(
        url,
        command,
        {"as_json": as_json},
        config.model_dump(mode="json", exclude_unset=True),
        detach,
    )
    if serve:
        serve_on(url, ServiceArguments(model=config.run.dir), serve, detach)
