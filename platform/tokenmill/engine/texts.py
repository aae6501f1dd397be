"""Runs requests in this process, and turns their tokens into text."""

import contextlib
from collections.abc import Generator, Mapping

from tokenmill.engine.engine import Engine
from tokenmill.engine.request import Request
from tokenmill.text.stream import TextStream


def run_as_text(
    engine: Engine, streams: Mapping[Request, TextStream]
) -> Generator[tuple[Request, int, str], None, None]:
    """Each token, with the text that it makes certain. A stop string ends its request."""
    with contextlib.closing(engine.run(list(streams))) as outputs:
        for request, _, token, reason, _ in outputs:
            if not (stream := streams[request]).finish_reason:
                text = stream.add([token], reason)
                if stream.finish_reason:
                    engine.scheduler.remove(request)
                yield request, token, text
