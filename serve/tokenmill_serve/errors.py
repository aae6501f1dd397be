"""Errors in OpenAI's shape."""

import logging
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tokenmill.errors import UserError
from tokenmill_serve.backend import NotBegun

log = logging.getLogger(__name__)

HUNG_UP = 499
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, NotBegun):
        return 503
    if isinstance(error, ClientDisconnect):
        return HUNG_UP
    return 400 if isinstance(error, UserError) else 500


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """Its status and body. What went wrong on our side is logged, and not told."""
    status, message = status_of(error), getattr(error, "detail", str(error))
    if status >= 500 and not isinstance(error, HTTPException):
        log.error("A request failed: %s", " ".join([repr(error), *getattr(error, "__notes__", [])]))
        message = "the engine failed while answering" if status == 500 else "no engine is ready"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"message": message, "type": kind, "param": None, "code": _CODES.get(status)}


async def error_response(request: Request, error: Exception) -> Response:
    status, body = describe(error)
    return JSONResponse({"error": body}, status, getattr(error, "headers", None))
