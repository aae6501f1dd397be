"""Times any OpenAI-compatible server. Each user sends a request as soon as its last one ends."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import aiohttp
import numpy as np

from tokenmill.errors import JobFailed, UserError

DEFAULT_TEXT = "\n".join(topics.values())  # the Python manual's help pages
_PATIENCE = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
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
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    if not base.startswith(("http://", "https://")):
        raise UserError(f"{url}: give a URL such as http://127.0.0.1:8000")
    try:
        return asyncio.run(_send_all(base, iter(bodies), users, model, key))
    except (aiohttp.ClientConnectorError, aiohttp.InvalidURL) as error:
        raise UserError(f"cannot reach {url}: {error}") from None
    except (aiohttp.ClientError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = f"{type(error).__name__}: {error}"
        raise JobFailed(f"{url} did not answer as OpenAI's API does ({reason})") from None


async def _send_all(
    base: str, bodies: Iterable[Body], users: int, model: str | None, key: str | None
) -> list[Answer]:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=_PATIENCE
    ) as http:
        if model is None:
            async with http.get(f"{base}/models") as response:
                await _check(response)
                model = json.loads(await response.read())["data"][0]["id"]
        shared = {"model": model, "stream": True, "stream_options": {"include_usage": True}}

        async def user() -> list[Answer]:
            return [await _stream(http, base, body | shared) for body in bodies]

        return list(itertools.chain(*await asyncio.gather(*(user() for _ in range(users)))))


async def _stream(http: aiohttp.ClientSession, base: str, body: Body) -> Answer:
    answer = Answer(time.perf_counter())
    route = "chat/completions" if "messages" in body else "completions"
    async with http.post(f"{base}/{route}", json=body) as response:
        await _check(response)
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


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        start = (await response.content.read(500)).decode(errors="replace")
        kind = UserError if response.status < 500 else JobFailed
        raise kind(f"{response.url} answered {response.status}: {start!r}")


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
