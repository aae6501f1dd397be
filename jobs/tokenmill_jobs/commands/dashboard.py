"""The verb that shows runs."""

from typing import Annotated

from typer import Argument, Option

from tokenmill_jobs.commands.arguments import Port


def dashboard(
    runs: Annotated[list[str], Argument(help="Run folders, or folders that hold runs.")],
    host: Annotated[str, Option(help="Beyond loopback, --allow-open is required.")] = "127.0.0.1",
    port: Port = 8050,
    allow_open: Annotated[
        bool, Option("--allow-open", help="Show the runs to anyone who can reach --host.")
    ] = False,
    allowed_hosts: Annotated[
        list[str] | None,
        Option("--allow-host", metavar="NAME", help="Answer under this name too. May be repeated."),
    ] = None,
) -> None:
    """Follow and compare runs on a local page. Ctrl-C ends it."""
    from tokenmill_jobs.dashboard.server import show_until_stopped

    show_until_stopped(runs, host, port, allow_open, allowed_hosts or [])
