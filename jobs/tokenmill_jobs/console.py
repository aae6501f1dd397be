"""The terminal. Results go to stdout; progress and logs go to stderr."""

import contextlib
import json
import logging
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

# File names and users' text are never markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LINES = 15


class _ConsoleHandler(logging.Handler):
    """The driver and each restarted worker make the same checks, so a warning shows only once."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = harmless(record.getMessage())
        if record.levelno <= logging.INFO:
            console.print(message)
        elif message not in self._warned:
            self._warned.add(message)
            console.print(message, style="yellow")


def show_logs() -> None:
    for package in ("tokenmill", "tokenmill_serve", "tokenmill_jobs"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_ConsoleHandler()], False
        logger.setLevel(logging.INFO)


def print_result(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result), flush=True)
        return
    for key, value in result.items():
        title = key.replace("_", " ")
        if not isinstance(value, dict):
            print(f"{title}: {_shown(value)}", flush=True)
        elif all(name.isidentifier() for name in value) and value:
            print(f"{title}: {', '.join(f'{n} {part}' for n, part in value.items())}", flush=True)
        elif value:
            lines = (f"\n  {harmless(name)}: {_shown(part)}" for name, part in value.items())
            print(f"{title}:{''.join(lines)}", flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *([harmless(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip(), flush=True)


def _shown(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else harmless(str(value))


def harmless(text: str) -> str:
    """Control characters are shown, not obeyed."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def print_histogram(title: str, counts: dict[int, int]) -> None:
    print(f"{title}:")
    for limit, count in counts.items():
        bar = "#" * math.ceil(40 * count / max(counts.values()))
        print(f"  up to {limit:>10,} {count:>13,} {bar}", flush=True)


def print_rows(rows: list[list[dict[str, Any]]]) -> None:
    """Learned text is green and the rest is dim."""
    out = Console(highlight=False, soft_wrap=True)
    for stretches in rows:
        out.rule()
        for stretch in stretches:
            text = harmless(stretch["text"])
            out.print(Text(text, "green" if stretch["learned"] else "dim"), end="")
        out.print()


@contextlib.contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(done, note)`. Without a terminal, it prints a line now and then."""
    columns = [TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()]
    note_column = TextColumn("{task.description}", markup=False)
    with Progress(*columns, note_column, console=console, disable=not console.is_terminal) as bar:
        task, next_line = bar.add_task("starting", total=total, completed=done), 0.0

        def show(done: int, note: str) -> None:
            nonlocal next_line
            bar.update(task, completed=done, description=note)
            if not console.is_terminal and (done == total or time.monotonic() > next_line):
                console.print(f"{title} {done}/{total} {note}")
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

        yield show
