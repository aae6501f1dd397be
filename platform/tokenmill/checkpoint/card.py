"""A checkpoint's model card: what it was trained from, on what, and how."""

import json
import re
from typing import Any

import yaml

from tokenmill.checkpoint.lineage import Ancestor, lineage
from tokenmill.storage import Location

CARD = "README.md"


def model_card(own: Ancestor) -> str:
    steps = lineage(*own)[::-1]
    origin = steps[0].manifest.config["model"]["init"]
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["tokenmill"]}
    if origin and re.fullmatch(r"\w[\w.-]*/[\w.@-]+", origin):
        header["base_model"] = origin.partition("@")[0]
    start = f"from {_code(origin)}" if origin else "from random weights"
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {_code(_title(own.folder))}",
        f"Trained with tokenmill {start}, in these stages.",
        *(_stage(number, step) for number, step in enumerate(steps, start=1)),
    ]
    return "\n\n".join(parts) + "\n"


def _title(checkpoint: Location) -> str:
    return f"{checkpoint.parent.parent.name}/{checkpoint.name}"


def _stage(number: int, step: Ancestor) -> str:
    manifest, train = step.manifest, step.manifest.config["train"]
    lines = [
        f"## {number}. {train['objective']}\n",
        f"Step {manifest.step:,} of {train['steps']:,}, saved as {_code(_title(step.folder))}. "
        f"Its data has the fingerprint `{manifest.data}`.\n",
    ]
    for data in manifest.origins:
        labelled = data.get("model_labelled")
        lines.append(
            f"- {data['documents']:,} documents"
            + (f", of which {labelled:,} are model-labelled," if labelled else "")
            + f" from {', '.join(map(_code, data['files'])) or 'files that were not recorded'}"
        )
    # JSON holds no raw line end, so nothing in it can close the fence.
    return "\n".join([*lines, f"\n```json\n{json.dumps(manifest.config, indent=2)}\n```"])


def _code(text: str) -> str:
    return "`" + re.sub("[`\r\n]", " ", text) + "`"
