"""A command as it travels to a cluster, and how its result comes back through the log."""

import base64
import json
from typing import Any, NamedTuple

VARIABLE = "TOKENMILL_ORDER"
RESULT = "result> "  # begins each line of a job's log that is its standard output
STOPPED = 130  # the exit code


class Order(NamedTuple):
    command: str
    options: dict[str, Any]  # the command's own, without any key
    config: dict[str, Any] | None  # with its overrides, as its file may be only on this machine
    version: str
    folder: str | None  # the working directory, if the cluster shares it
    proof: str | None = None  # in a check: a file in that folder, by which to tell

    def packed(self) -> str:
        """Ray would expand a `${NAME}` in plain text."""
        return base64.b64encode(json.dumps(self).encode()).decode()

    @staticmethod
    def unpack(text: str) -> "Order":
        return Order(*json.loads(base64.b64decode(text)))
