"""Times any OpenAI-compatible server. Each user sends a request as soon as its last one ends."""

import itertools
import json
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from tokenmill.api_client import Api, Session
from tokenmill.errors import JobFailed, UserError

DEFAULT_TEXT = "\n".join(topics.values())  # the Python manual's help pages
_TEXT_FIELDS = ("text", "reasoning_content", "reasoning", "content")

Body = dict[str, Any]


@dataclass
class Answer:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of each chunk with text, or an ending
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)


def passages(text: str, count: int, words: tuple[int, int], chance: random.Random) -> list[str]:
    """Each starts at another word, so that no cache has seen its beginning."""
    corpus = text.split()
    if len(corpus) < words[1] + count:
        raise UserError(f"the text has {len(corpus)} words: these prompts need {words[1] + count}")
    starts = chance.sample(range(len(corpus) - words[1]), count)
    return [" ".join(corpus[start : start + chance.randint(*words)]) for start in starts]


def request_body(prompt: str, chat: bool, **settings: Any) -> Body:
    asked = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    return asked | settings


def send_all(
    url: str, bodies: Iterable[Body], users: int, model: str | None = None, key: str | None = None
) -> list[Answer]:
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return Api.at(url, key, model).map(_stream, [body | streamed for body in bodies], users)


async def _stream(session: Session, body: Body) -> Answer:
    answer = Answer(time.perf_counter())
    route = "chat/completions" if "messages" in body else "completions"
    async with session.post(route, body) as response:
        async for line in response.content:
            data = line.removeprefix(b"data:").strip()
            if not line.startswith(b"data:") or data == b"[DONE]":
                continue
            event = json.loads(data)
            if "error" in event:
                raise JobFailed(f"a stream ended with {event['error']!r}")
            answer.usage = event.get("usage") or answer.usage
            for choice in event.get("choices") or []:
                fields = choice.get("delta") or choice
                text = "".join(fields.get(name) or "" for name in _TEXT_FIELDS)
                if text or choice.get("finish_reason"):
                    answer.text += text
                    answer.arrivals.append(time.perf_counter())
    if not (answer.usage and answer.arrivals):
        raise JobFailed("a stream had no text or no usage, so its tokens cannot be counted")
    return answer


def summarize(answers: Sequence[Answer]) -> dict[str, Any]:
    seconds = max(a.arrivals[-1] for a in answers) - min(a.sent for a in answers)
    prompts, outputs = (
        [a.usage[f"{kind}_tokens"] for a in answers] for kind in ("prompt", "completion")
    )
    # A chunk may hold many tokens, so the time between tokens is each request's mean.
    between = [
        (answer.arrivals[-1] - answer.arrivals[0]) / (tokens - 1)
        for answer, tokens in zip(answers, outputs, strict=True)
        if tokens > 1
    ]
    gaps = [later - earlier for a in answers for earlier, later in itertools.pairwise(a.arrivals)]
    return {
        "requests": len(answers),
        "seconds": round(seconds, 2),
        "prompt_tokens": sum(prompts),
        "output_tokens": sum(outputs),
        "prompt_tokens_per_s": round(sum(prompts) / seconds, 1),
        "output_tokens_per_s": round(sum(outputs) / seconds, 1),
        "first_token_ms": _percentiles([a.arrivals[0] - a.sent for a in answers]),
        "inter_token_ms": _percentiles(between),
        "inter_chunk_ms": _percentiles(gaps),
    }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    ranks = (50, 90, 99) if seconds else ()
    return {f"p{rank}": round(1000 * float(np.percentile(seconds, rank)), 2) for rank in ranks}
