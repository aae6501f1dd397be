"""A Ray cluster's REST API. Ray's own client takes seconds to import."""

import os
import urllib.parse
from pathlib import Path
from typing import Any

from tokenmill.errors import JobFailed, UserError
from tokenmill_jobs.direct_http import Server, Unreachable

ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
CHECK = "tokenmill-check"
_SERVE = "/api/serve/applications/"
_PATIENCE_SECONDS = 120


class ClusterApi:
    def __init__(self, url: str) -> None:
        self._server = Server.at(url, "--cluster", "http://127.0.0.1:8265")
        file = os.environ.get("RAY_AUTH_TOKEN_PATH")
        self._token = (
            os.environ.get("RAY_AUTH_TOKEN") or (Path(file).read_text() if file else "")
        ).strip()
        self.url = url

    def submit(self, job: dict[str, Any]) -> None:
        self._call("POST", "/api/jobs/", job)

    def jobs(self) -> list[dict[str, Any]]:
        """Without our checks. One that is deleted as it ends, Ray brings back as failed."""
        named = (job for job in self._call("GET", "/api/jobs/") if job["submission_id"])
        return [job for job in named if not job["submission_id"].startswith(f"{CHECK}-")]

    def job(self, name: str) -> dict[str, Any]:
        return self._call("GET", _job(name))

    def logs(self, name: str) -> str:
        try:
            return self._call("GET", f"{_job(name)}/logs")["logs"]
        except JobFailed:
            folder = (self.job(name)["metadata"] or {}).get("writes")
            remedy = f". What it wrote is in {folder}" if folder else ""
            raise JobFailed(f"the node with the log of {name} does not answer{remedy}") from None

    def stop(self, name: str) -> None:
        self._call("POST", f"{_job(name)}/stop")

    def serving(self) -> dict[str, Any]:
        return self._call("GET", _SERVE)

    def deploy(self, config: dict[str, Any]) -> None:
        """It replaces every application that was deployed in this way."""
        self._call("PUT", _SERVE, config)

    def stop_serving(self) -> None:
        self._call("DELETE", _SERVE)

    def _call(self, method: str, route: str, body: object = None) -> Any:
        try:
            status, answer = self._server.send(method, route, self._token, body, _PATIENCE_SECONDS)
        except Unreachable as error:
            raise Unreachable(
                f"no Ray cluster answers at {self.url} ({error}): see --cluster"
            ) from None
        if status in (401, 403):
            raise UserError(f"{self.url} {self._objection(status)}")
        if status == 404 and "does not exist" in str(answer):
            raise UserError(f"{self.url} has no such job: see `tokenmill jobs list`")
        if status >= 500:
            raise JobFailed(f"{self.url} answered {status}: {str(answer)[-1000:]}")
        if status != 200 or (method == "GET" and isinstance(answer, str)):
            raise UserError(
                f"{self.url} answered {status}, not as Ray's API would: {str(answer)[:300]!r}"
            )
        return answer

    def _objection(self, status: int) -> str:
        if not self._token:
            return "needs its token: set RAY_AUTH_TOKEN"
        return (
            "refused the token: check RAY_AUTH_TOKEN"
            if status == 403
            else "takes no token: unset RAY_AUTH_TOKEN"
        )


def _job(name: str) -> str:
    return f"/api/jobs/{urllib.parse.quote(name, safe='')}"
