"""Asks a running service to change its weights."""

import logging
from typing import Any

from tokenmill.errors import JobFailed, UserError
from tokenmill_jobs.direct_http import Server, Unreachable
from tokenmill_jobs.endpoint import admin_key_file

log = logging.getLogger(__name__)


def send_order(url: str, key: str | None, action: str, **body: str) -> dict[str, Any]:
    """Waits for the change."""
    answer = ask_service(url, key, action, **body)
    if run := answer.get("paused_run"):
        log.warning("Following is paused. To resume it: tokenmill promote %s", run)
    return {"version": answer["name"], "source": answer["source"]}


def ask_service(url: str, key: str | None, action: str, **body: str) -> dict[str, Any]:
    server = Server.at(url.rstrip("/").removesuffix("/v1"), "--url", "http://127.0.0.1:8000")
    is_local = server.host in ("127.0.0.1", "localhost", "::1")
    if not key and is_local and admin_key_file(server.port).exists():
        key = admin_key_file(server.port).read_text()
    try:
        status, answer = server.send("POST", f"/admin/{action}", key, body)
        if status == 200 and answer["name"]:
            return answer
        message = answer["error"]["message"]
    except (Unreachable, LookupError, TypeError) as error:
        reason = error if isinstance(error, Unreachable) else "it gave another answer"
        raise UserError(f"no tokenmill service answers at {url} ({reason}): see --url") from None
    if status == 401:
        raise UserError("the service refused the admin key: give its --admin-key")
    raise (UserError if status < 500 else JobFailed)(message)
