"""Errors as RFC 9457 problem details."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hipfind.engine.errors import ErrorDetails, StatusError
from hipfind.kernels.errors import DeviceError, HipfindError
from hipfind.perfdb.db.location import StoreError

MEDIA_TYPE = "application/problem+json"
_RETRY_AFTER_S = 5
_FAULTS_SHOWN = 5

_log = logging.getLogger(__name__)


class ApiError(StatusError):
    """A refusal that comes from HTTP itself, and may need headers."""

    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, detail)
        self.headers = dict(headers or {})


def error_details(error: Exception) -> ErrorDetails:
    match error:
        case HTTPException():
            error = StatusError(error.status_code, error.detail)
        case RequestValidationError():
            faults = [(".".join(map(str, fault["loc"][1:] or fault["loc"])), fault["msg"]) for fault in error.errors()]
            error = StatusError(422, "; ".join(f"{where[:80]}: {what}" for where, what in faults[:_FAULTS_SHOWN]))
        case ClientDisconnect():
            error = StatusError(400, "the client disconnected before it had sent the whole body")
    return ErrorDetails.of(error)


def error_response(error: Exception) -> Response:
    details = error_details(error)
    headers = {"Retry-After": str(_RETRY_AFTER_S)} if details.status == 429 else getattr(error, "headers", None)
    return Response(details.model_dump_json(), details.status, headers, MEDIA_TYPE)


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        if isinstance(error, StoreError | DeviceError):
            _log.error("%s", error)
        elif isinstance(error, HTTPException) and error.detail in ("Not Found", "Method Not Allowed"):
            error.detail = f"there is no route {request.method} {request.url.path[:200]}: /openapi.json lists them"
        return error_response(error)

    for kind in (HipfindError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)
