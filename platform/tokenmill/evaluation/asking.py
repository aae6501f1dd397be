"""Turns a question into a request for our engine, and its text into a reply, as the server does."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.engine import Engine
from tokenmill.engine.grammar import Grammars
from tokenmill.engine.request import Request, SamplingParams
from tokenmill.engine.texts import run_as_text
from tokenmill.evaluation.subject import Advance, Ask, Reply, parsed_call
from tokenmill.text.chat import ChatRenderer
from tokenmill.text.grammars import choice_rule
from tokenmill.text.stream import TextStream
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import CallParser, call_grammar


@dataclass
class Answer:
    """A reply in the making."""

    request: Request | None  # None: the prompt leaves no room
    stream: TextStream
    has_tools: bool
    text: str = ""

    @staticmethod
    def of(
        request: Request | None, tokenizer: Tokenizer, has_tools: bool, stop: Sequence[str] = ()
    ) -> "Answer":
        stream = TextStream(tokenizer, request.tokens if request else [], stop, has_tools)
        return Answer(request, stream, has_tools)

    def reply(self) -> Reply:
        stopped = self.stream.finish_reason == "stop"
        if not (self.has_tools and stopped):
            return Reply(self.text, stopped, too_long=self.request is None)
        text, parts = CallParser().add(self.text, last=True)
        calls = [parsed_call(part.name or "", part.arguments) for part in parts]
        return Reply(text, stopped, calls)


class Asker:
    def __init__(self, model: ModelFolder) -> None:
        self._model, self._tokenizer = model, model.tokenizer

    def begin(self, engine: Engine, ask: Ask) -> Answer:
        tokenizer, request = self._tokenizer, None
        if isinstance(ask.prompt, str):
            ids = tokenizer.as_prompt(tokenizer.encode_literal(ask.prompt).ids)
        else:
            ids = self._renderer.encode(ask.prompt, True, ask.tools).ids
        if (room := min(ask.max_tokens, engine.max_length - len(ids))) > 0:
            params = SamplingParams(max_tokens=room, temperature=ask.temperature, seed=ask.seed)
            grammar = self._grammar(ask)
            matcher = self._grammars.compile(grammar) if grammar else None
            (request,) = engine.requests(ids, params, matcher=matcher)
        return Answer.of(request, tokenizer, bool(ask.tools), ask.stop)

    @staticmethod
    def finish(engine: Engine, answers: Sequence[Answer], advance: Advance = bool) -> list[Reply]:
        open_ = {answer.request: answer for answer in answers if answer.request}
        for request, _, text in run_as_text(engine, {r: own.stream for r, own in open_.items()}):
            open_[request].text += text
            advance(open_[request].stream.finish_reason is not None)
        advance(len(answers) - len(open_))
        return [answer.reply() for answer in answers]

    def _grammar(self, ask: Ask) -> str | None:
        if ask.tools:
            return call_grammar(self._tokenizer, ask.tools, False, True, None)
        return f"start: {choice_rule(ask.one_of)}" if ask.one_of else None

    @functools.cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer)

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._model)
