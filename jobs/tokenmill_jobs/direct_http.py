"""One HTTP request, straight to its server: past any proxy or redirect that would see the key."""

import http.client
import json
import urllib.parse
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenmill.errors import UserError


class Unreachable(UserError):
    """Nothing answers there as it should."""


class Response(NamedTuple):
    status: int
    body: Any  # parsed if it is JSON


@dataclass(frozen=True)
class Server:
    secure: bool
    host: str
    port: int
    path: str

    @staticmethod
    def at(url: str, option: str, example: str) -> "Server":
        try:
            parts = urllib.parse.urlsplit(url)
            secure = {"http": False, "https": True}[parts.scheme]
            port = parts.port or (443 if secure else 80)
        except (KeyError, ValueError):
            raise UserError(f"{option} {url}: give a URL such as {example}") from None
        return Server(secure, parts.hostname or "", port, parts.path.rstrip("/"))

    def send(
        self,
        method: str,
        route: str,
        key: str | None,
        body: object = None,
        timeout: float | None = None,
    ) -> Response:
        connect = http.client.HTTPSConnection if self.secure else http.client.HTTPConnection
        connection = connect(self.host, self.port, timeout=timeout)
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {key}"} if key else {}
        )
        try:
            connection.request(
                method, self.path + route, None if body is None else json.dumps(body), headers
            )
            with connection.getresponse() as response:
                text = response.read().decode(errors="replace")
            is_json = "json" in response.getheader("Content-Type", "")
            return Response(response.status, json.loads(text) if is_json and text else text)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise Unreachable(
                getattr(error, "strerror", None) or type(error).__name__
            ) from None  # never the key
        finally:
            connection.close()
