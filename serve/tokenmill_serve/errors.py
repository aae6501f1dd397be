"""Errors in OpenAI's shape."""

import logging
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tokenmill.errors import UserError

log = logging.getLogger(__name__)

HUNG_UP = 499
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """Its status and body. What went wrong on our side is logged, and not told."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, UserError | ClientDisconnect):
        status, message = 400 if isinstance(error, UserError) else HUNG_UP, str(error)
    else:
        log.error("A request failed", exc_info=error)
        status, message = 500, "the engine failed while answering"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"message": message, "type": kind, "param": None, "code": _CODES.get(status)}


async def error_response(request: Request, error: Exception) -> Response:
    status, body = describe(error)
    return JSONResponse({"error": body}, status, getattr(error, "headers", None))
