"""Writes a plot as a PNG file."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from tokenmill.storage import Location


@contextlib.contextmanager
def figure(file: Location, title: str, across: str, up: str) -> Iterator[Any]:
    """Yields matplotlib's axes."""
    from matplotlib.figure import Figure

    page, contents = Figure((8, 5), layout="constrained"), io.BytesIO()
    axes = page.add_subplot(xlabel=across, ylabel=up)
    axes.set_title(title, parse_math=False)
    yield axes
    page.savefig(contents, format="png", dpi=120)
    file.write(contents.getvalue())
