"""Continues one prompt in this process, without Ray."""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenmill.language_model import LanguageModel


def print_continuation(
    model: "LanguageModel", prompt: str, chat: bool, sampling: dict[str, Any], as_json: bool
) -> None:
    pieces = []
    for piece in model.stream(
        [{"role": "user", "content": prompt}] if chat else prompt, **sampling
    ):
        pieces.append(piece)
        if not as_json:
            print(piece.text, end="", flush=True)
    text = "".join(piece.text for piece in pieces)
    result = {"text": text, "tokens": len(pieces), "finish_reason": pieces[-1].finish_reason}
    print(json.dumps(result) if as_json else "")
