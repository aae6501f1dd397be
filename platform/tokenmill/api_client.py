"""Calls an OpenAI-compatible server, with several requests open at once."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp

from tokenmill.errors import JobFailed, UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_PATIENCE = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
_RETRY_SECONDS = (1, 2, 4, 8, 16, 32)


class Refused(UserError):
    """The server found fault with a request."""


class Unavailable(JobFailed):
    """The server was full or failed, so the same request may succeed later."""


@dataclass(frozen=True)
class Session:
    http: aiohttp.ClientSession
    base: str
    model: str

    @contextlib.asynccontextmanager
    async def post(self, route: str, body: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self.base}/{route}"
        async with self.http.post(url, json=body | {"model": self.model}) as response:
            await _check(response)
            yield response

    async def call(self, route: str, body: dict[str, Any]) -> Any:
        """Tries again for about a minute if the server is full or fails."""

        async def once() -> Any:
            async with self.post(route, body) as response:
                return json.loads(await response.read())

        for seconds in _RETRY_SECONDS:
            with contextlib.suppress(Unavailable, aiohttp.ClientConnectionError):
                return await once()
            await asyncio.sleep(seconds)
        return await once()


@dataclass(frozen=True)
class Api:
    base: str
    model: str
    key: str | None = field(repr=False)
    about: dict[str, Any] = field(default_factory=dict)  # what the server lists of the model

    @staticmethod
    def at(url: str, key: str | None, model: str | None = None) -> "Api":
        """The model is the one given, or the one after a `#`, or else the server's first."""
        url, _, fragment = url.partition("#")
        if not url.startswith(("http://", "https://")):
            raise UserError(f"{url}: give a URL such as http://127.0.0.1:8000")
        if "?" in url or "@" in url.split("/")[2]:  # results and messages repeat the URL
            raise UserError("give the URL without a user or a query, and any key as an option")
        api = Api(url.rstrip("/").removesuffix("/v1") + "/v1", model or fragment, key)
        (listed,) = api.map(_models, [bool(api.model)], 1)
        if api.model and listed and api.model not in listed:
            raise UserError(f"{url} has no model {api.model}. It has {', '.join(listed)[:400]}")
        name = api.model or next(iter(listed))
        return Api(api.base, name, key, listed.get(name, {}))

    def map(
        self, send: Callable[[Session, Item], Awaitable[Result]], items: Sequence[Item], users: int
    ) -> list[Result]:
        """Each of the `users` sends an item as soon as its last one is answered."""
        try:
            return asyncio.run(self._map(send, items, users))
        except (aiohttp.ClientConnectorError, aiohttp.InvalidURL) as error:
            raise UserError(f"cannot reach {self.base}: {error}") from None
        except (aiohttp.ClientError, ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"{type(error).__name__}: {error}"
            raise JobFailed(f"{self.base} did not answer as OpenAI's API does ({reason})") from None

    async def _map(
        self, send: Callable[[Session, Item], Awaitable[Result]], items: Sequence[Item], users: int
    ) -> list[Result]:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        queue, results = enumerate(items), {}
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=_PATIENCE
        ) as http:

            async def user() -> None:
                for number, item in queue:
                    results[number] = await send(Session(http, self.base, self.model), item)

            await asyncio.gather(*(user() for _ in range(users)))
        return [results[number] for number in range(len(items))]


async def _models(session: Session, optional: bool) -> dict[str, Any]:
    async with session.http.get(f"{session.base}/models") as response:
        if optional and response.status == 404:
            return {}
        await _check(response)
        first, *others = json.loads(await response.read())["data"]
        return {model["id"]: model for model in (first, *others)}


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        start = (await response.content.read(500)).decode(errors="replace")
        kind = Unavailable if response.status == 429 or response.status >= 500 else Refused
        raise kind(f"{response.url} answered {response.status}: {start!r}")
