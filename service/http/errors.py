"""Errors as RFC 9457 problem details."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hipfind.kernels.errors import DeviceError, HipfindError
from hipfind.perfdb.db.location import StoreError

MEDIA_TYPE = "application/problem+json"
_RETRY_AFTER_S = 5
_FAULTS_SHOWN = 5

_log = logging.getLogger(__name__)


class ErrorDetails(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


class ApiError(HipfindError):
    """An error with its own HTTP status. Any other HipfindError is a 422, or a 503 if the device or the db failed."""

    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.headers = dict(headers or {})


class BusyError(ApiError):
    """Too much work is queued."""

    def __init__(self, detail: str) -> None:
        super().__init__(429, detail, {"Retry-After": str(_RETRY_AFTER_S)})


def error_details(error: Exception) -> ErrorDetails:
    match error:
        case ApiError():
            status, detail = error.status, str(error)
        case HipfindError():
            status, detail = 503 if isinstance(error, StoreError | DeviceError) else 422, str(error)
        case HTTPException():
            status, detail = error.status_code, error.detail
        case RequestValidationError():
            faults = [(".".join(map(str, fault["loc"][1:] or fault["loc"])), fault["msg"]) for fault in error.errors()]
            status, detail = 422, "; ".join(f"{where[:80]}: {what}" for where, what in faults[:_FAULTS_SHOWN])
        case ClientDisconnect():
            status, detail = 400, "the client disconnected before it had sent the whole body"
        case _:
            status, detail = 500, f"hipfind failed with {type(error).__name__}; the service's log has the traceback"
    printable = detail.encode(errors="backslashreplace").decode()
    return ErrorDetails(title=HTTPStatus(status).phrase, status=status, detail=printable)


def error_response(error: Exception) -> Response:
    details = error_details(error)
    return Response(details.model_dump_json(), details.status, getattr(error, "headers", None), MEDIA_TYPE)


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        if isinstance(error, StoreError | DeviceError):
            _log.error("%s", error)
        elif isinstance(error, HTTPException) and error.detail in ("Not Found", "Method Not Allowed"):
            error.detail = f"there is no route {request.method} {request.url.path[:200]}: /openapi.json lists them"
        return error_response(error)

    for kind in (HipfindError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)
