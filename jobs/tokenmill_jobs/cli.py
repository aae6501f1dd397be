"""The `tokenmill` command."""

import contextlib
import io
import sys
from collections.abc import Iterator

import typer

from tokenmill.errors import JobFailed, UserError
from tokenmill_jobs.commands import (
    dashboard,
    data,
    inference,
    jobs,
    k8s,
    measuring,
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
    inference.serve,
    inference.promote,
    inference.rollback,
    tuning.feedback,
    tuning.merge,
    inference.export,
    inference.bench,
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


@app.callback()
def _before_any_command(context: typer.Context) -> None:
    from tokenmill_jobs.console import show_logs
    from tokenmill_jobs.launcher import interrupt, on_stop_signals

    show_logs()
    context.with_resource(on_stop_signals(interrupt))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    with exit_on_errors():
        app()


@contextlib.contextmanager
def exit_on_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, JobFailed) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, JobFailed) else 2)
