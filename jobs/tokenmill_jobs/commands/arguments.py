"""Arguments that several verbs take."""

import os
from typing import Annotated

from typer import Argument, Option

from tokenmill.errors import UserError
from tokenmill.ranges import parse_range

Model = Annotated[str, Argument(help="A checkpoint folder, a run folder or a Hub id.")]
ConfigName = Annotated[str, Argument(help="A YAML file, or a preset such as tiny.")]
Overrides = Annotated[list[str] | None, Argument(help="Settings such as train.steps=100.")]
Out = Annotated[str, Option(help="The folder to write.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Host = Annotated[str, Option(help="Beyond loopback, an API key is required.")]
Port = Annotated[int, Option(min=1, max=65535)]
ApiKeys = Annotated[
    list[str] | None,
    Option("--api-key", help="Require this bearer key, or TOKENMILL_API_KEY. May be repeated."),
]


def given_keys(options: list[str] | None) -> list[str]:
    """Not left to the option, which would split the variable at each space."""
    return list(filter(None, options or [os.environ.get("TOKENMILL_API_KEY", "")]))


def as_range(option: str, text: str, lowest: int = 1) -> tuple[int, int]:
    try:
        return parse_range(text, lowest)
    except ValueError as error:
        raise UserError(f"{option} {text}: {error}") from None
