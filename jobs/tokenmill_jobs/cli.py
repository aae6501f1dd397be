"""The `tokenmill` command."""

import atexit
import contextlib
import gc
import io
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from tokenmill.errors import JobFailed, UserError
from tokenmill_jobs.commands import (
    dashboard,
    data,
    inference,
    jobs,
    k8s,
    measuring,
    serving,
    training,
    tuning,
)

app = typer.Typer(
    help="From raw text to a served language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data_app = typer.Typer(help="Build and inspect token shards.", no_args_is_help=True)
jobs_app = typer.Typer(help="Look after the jobs on a cluster.", no_args_is_help=True)

for command in (training.demo, training.run, data.tokenizer, training.train):
    app.command()(command)
app.command()(measuring.plan)
app.command("eval")(measuring.evaluate)
for verb in (
    measuring.compare,
    inference.generate,
    serving.serve,
    serving.promote,
    serving.rollback,
    tuning.feedback,
    tuning.merge,
    inference.export,
    serving.bench,
    dashboard.dashboard,
    k8s.k8s,
):
    app.command()(verb)
data_app.command()(data.build)
data_app.command()(data.inspect)
app.add_typer(data_app, name="data")
jobs_app.command("list")(jobs.list_jobs)
for action in (jobs.status, jobs.logs, jobs.stop):
    jobs_app.command()(action)
app.add_typer(jobs_app, name="jobs")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("tokenmill", version("tokenmill"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    from tokenmill_jobs.console import show_logs
    from tokenmill_jobs.signals import interrupt, on_stop_signals

    show_logs()
    context.with_resource(on_stop_signals(interrupt))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    atexit.register(gc.freeze)  # or Python's last collections walk all of torch, for half a second
    with exit_on_errors():
        app()


@contextlib.contextmanager
def exit_on_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, JobFailed) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, JobFailed) else 2)
