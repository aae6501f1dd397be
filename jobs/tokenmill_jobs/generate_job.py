"""Continues one prompt in this process, without Ray."""

import json

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.engine import Engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams
from tokenmill.errors import UserError
from tokenmill.text.chat import ChatRenderer, Message
from tokenmill.text.stream import TextStream

_DEFAULT_TOKENS = 128


def print_continuation(
    name: str,
    prompt: str,
    chat: bool,
    params: SamplingParams,
    options: EngineOptions,
    as_json: bool,
) -> None:
    if prompt.encode(errors="replace").decode() != prompt:
        raise UserError("the prompt is not valid UTF-8")
    model = ModelFolder.open(name)
    if chat:
        ids = ChatRenderer(model.tokenizer).encode([Message("user", prompt)], prompt_reply=True).ids
    else:
        ids = model.tokenizer.encode_prompt(prompt)
    fitting = max(min(_DEFAULT_TOKENS, model.config.context - len(ids)), 1)
    params = params.model_copy(update={"max_tokens": params.max_tokens or fitting})

    engine = Engine.load(model, options)
    request = engine.request(ids, params)
    engine.scheduler.add(request)
    stream, text = TextStream(model.tokenizer, ids), ""
    while not engine.scheduler.idle:
        for output in engine.step():
            piece = stream.add([output.token], output.finish_reason)
            text += piece
            if not as_json:
                print(piece, end="", flush=True)
    result = {"text": text, "tokens": stream.tokens, "finish_reason": stream.finish_reason}
    print(json.dumps(result) if as_json else "")
