"""Asks a running service to change its weights."""

import http.client
import json
import logging
import urllib.parse
from typing import Any

from tokenmill.errors import JobFailed, UserError
from tokenmill_jobs.endpoint import admin_key_file

log = logging.getLogger(__name__)


def send_order(url: str, key: str | None, action: str, **body: str) -> dict[str, Any]:
    """Waits for the change."""
    answer = ask_service(url, key, action, **body)
    if run := answer.get("paused_run"):
        log.warning("Following is paused. To resume it: tokenmill promote %s", run)
    return {"version": answer["name"], "source": answer["source"]}


def ask_service(url: str, key: str | None, action: str, **body: str) -> dict[str, Any]:
    """Straight to the server, past any proxy that would see the key."""
    try:
        parts = urllib.parse.urlsplit(url)
        secure = {"http": False, "https": True}[parts.scheme]
        host, port = parts.hostname or "", parts.port or (443 if secure else 80)
    except (KeyError, ValueError):
        raise UserError(f"--url {url}: give a URL such as http://127.0.0.1:8000") from None
    if not key and host in ("127.0.0.1", "localhost", "::1") and admin_key_file(port).exists():
        key = admin_key_file(port).read_text()
    connection = (http.client.HTTPSConnection if secure else http.client.HTTPConnection)(host, port)
    route = f"{parts.path.rstrip('/').removesuffix('/v1')}/admin/{action}"
    try:
        connection.request("POST", route, json.dumps(body), {"Authorization": f"Bearer {key}"})
        with connection.getresponse() as response:
            answer = json.load(response)
        if response.status == 200 and answer["name"]:
            return answer
        message = answer["error"]["message"]
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
        reason = getattr(error, "strerror", None) or type(error).__name__  # never the key
        raise UserError(f"no tokenmill service answers at {url} ({reason}): see --url") from None
    finally:
        connection.close()
    if response.status == 401:
        raise UserError("the service refused the admin key: give its --admin-key")
    raise (UserError if response.status < 500 else JobFailed)(message)
