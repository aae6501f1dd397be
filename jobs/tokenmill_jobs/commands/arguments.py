"""Arguments that several verbs take."""

import os
from typing import Annotated, Literal, TypeGuard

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
AllowOpen = Annotated[bool, Option("--allow-open", help="Need no key beyond loopback.")]
ApiKeys = Annotated[
    list[str] | None,
    Option("--api-key", help="Require this bearer key, or TOKENMILL_API_KEY. May be repeated."),
]
Quantize = Annotated[Literal["int8", "int4"] | None, Option(help="Round the weights, for speed.")]
KvDtype = Annotated[
    Literal["float32", "float16", "bfloat16", "int8"] | None, Option(help="The KV cache's type.")
]
Speculate = Annotated[
    str | None,
    Option(metavar="lookup|off|MODEL", help="How to guess tokens. The text is the same."),
]
Device = Annotated[Literal["cpu", "cuda"] | None, Option(help="By default, a GPU if there is one.")]
TensorParallel = Annotated[int, Option(help="Split the model over this many GPUs.")]
TaskKind = Annotated[str | None, Option(help="The kind of task, if a file's fields mislead.")]
Limit = Annotated[int | None, Option(min=1, help="Score only this many rows of each file.")]
Tolerance = Annotated[float, Option(min=0, help="A loss in a headline score that may pass.")]
Judge = Annotated[str | None, Option(help="The MODEL or URL that scores rubrics.")]
JudgeKey = Annotated[str | None, Option(envvar="TOKENMILL_JUDGE_KEY")]
Cluster = Annotated[
    str | None, Option(help="Do it on the Ray cluster with this dashboard address.")
]
Detach = Annotated[bool, Option("--detach", help="Leave it running there, and return.")]


def is_for_cluster(cluster: str | None, detach: bool) -> TypeGuard[str]:
    if detach and cluster is None:
        raise UserError("--detach leaves work on a cluster: add --cluster URL")
    return cluster is not None


def given_keys(options: list[str] | None) -> list[str]:
    """Not left to the option, which would split the variable at each space."""
    return list(filter(None, options or [os.environ.get("TOKENMILL_API_KEY", "")]))


def as_range(option: str, text: str, lowest: int = 1) -> tuple[int, int]:
    try:
        return parse_range(text, lowest)
    except ValueError as error:
        raise UserError(f"{option} {text}: {error}") from None


def replica_range(text: str) -> tuple[int, int]:
    least, most = as_range("--replicas", text, lowest=0)
    if most == 0:
        raise UserError("--replicas: MAX must be at least 1")
    return least, most


def as_mapping(option: str, given: list[str] | None, example: str) -> dict[str, str]:
    mapping = {}
    for text in given or []:
        name, equals, value = text.partition("=")
        if not equals or name in mapping:
            raise UserError(
                f"{option} {text}: write NAME=VALUE, once for a name, as in {option} {example}"
            )
        mapping[name] = value
    return mapping
