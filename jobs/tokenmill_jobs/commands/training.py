"""The verbs that lead from text to a model."""

import os
import shutil
import sys
from typing import Annotated

from typer import Option

from tokenmill.errors import UserError
from tokenmill_jobs.commands.arguments import (
    AllowOpen,
    ApiKeys,
    Cluster,
    ConfigName,
    Detach,
    Host,
    Json,
    Overrides,
    Port,
    given_keys,
    is_for_cluster,
)


def demo(overrides: Overrides = None) -> None:
    """Train a small model, serve it and stream a completion.

    The text is Python's own source.
    """
    from tokenmill_jobs.demo import run_demo

    on_path = shutil.which("tokenmill") == os.path.abspath(sys.argv[0])
    run_demo("tokenmill" if on_path else os.path.relpath(sys.argv[0]), overrides or [])


def run(
    recipe: ConfigName,
    overrides: Overrides = None,
    serve: Annotated[bool, Option("--serve", help="Then serve the model.")] = False,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_keys: ApiKeys = None,
    allow_open: AllowOpen = False,
    cluster: Cluster = None,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Run a recipe from text to a model. The same command resumes.

    Stages whose inputs are unchanged are skipped.
    """
    from tokenmill_jobs.cluster.recipes import submit_training
    from tokenmill_jobs.config_files import load_config
    from tokenmill_jobs.console import print_result
    from tokenmill_jobs.endpoint import Endpoint
    from tokenmill_jobs.launcher import Launcher
    from tokenmill_jobs.recipe import run_recipe

    config = load_config(recipe, overrides or [])
    endpoint = Endpoint(host, port, given_keys(api_keys), allow_open=allow_open)
    if is_for_cluster(cluster, detach):
        submit_training(cluster, "run", config, detach, as_json, endpoint if serve else None)
        return
    if serve:
        endpoint.check()
    with Launcher() as launcher:
        print_result({"checkpoint": str(run_recipe(launcher, config))}, as_json)
        if serve:
            from tokenmill_jobs.serve_job import running_service, serve_until_stopped

            serve_until_stopped(running_service(launcher, config.run.dir, endpoint))


def train(
    config: ConfigName,
    overrides: Overrides = None,
    cluster: Cluster = None,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Train on shards. The same command resumes."""
    from tokenmill.training.config import ON_POLICY
    from tokenmill.training.plan import plan_run
    from tokenmill_jobs.cluster.recipes import submit_training
    from tokenmill_jobs.config_files import load_config
    from tokenmill_jobs.console import print_result
    from tokenmill_jobs.launcher import Launcher
    from tokenmill_jobs.train_job import run_training

    if (settings := load_config(config, overrides or [])).stages:
        raise UserError(f"{config} has stages: use `tokenmill run`")
    data = settings.data
    if data.inputs and not data.path and settings.train.objective not in ON_POLICY:
        raise UserError("`train` takes shards as data.path: for data.inputs, use `tokenmill run`")
    if is_for_cluster(cluster, detach):
        submit_training(cluster, "train", settings, detach, as_json)
        return
    plan = plan_run(settings)
    with Launcher() as launcher:
        print_result({"checkpoint": str(run_training(launcher, plan))}, as_json)
