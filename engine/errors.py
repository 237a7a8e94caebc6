"""The engine's errors, and the form in which any error reaches a client."""

from __future__ import annotations

from http import HTTPStatus
from typing import Self

from pydantic import BaseModel

from hipfind.kernels.errors import DeviceError, HipfindError
from hipfind.perfdb.db.location import BundleError, StoreError


class BusyError(HipfindError):
    """Too much work is queued."""


class UnavailableError(HipfindError):
    """The engine is stopping, or the worker that had the find has gone."""


class NotPermittedError(HipfindError):
    """The answer needs measuring, which this caller may not start."""


class NotFoundError(HipfindError):
    pass


class StatusError(HipfindError):
    """An error whose status has already been decided, by a worker or a route."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


_STATUSES: dict[type[Exception], int] = {
    NotPermittedError: 403,
    BundleError: 403,
    NotFoundError: 404,
    BusyError: 429,
    UnavailableError: 503,
    StoreError: 503,
    DeviceError: 503,
    HipfindError: 422,
}


class ErrorDetails(BaseModel):
    """RFC 9457's problem details. A batch's answer holds one for each problem that failed."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        status = error.status if isinstance(error, StatusError) else status
        unforeseen = f"hipfind failed with {type(error).__name__}; the service's log has the traceback"
        detail = str(error) if isinstance(error, HipfindError) else unforeseen
        return cls(
            title=HTTPStatus(status).phrase, status=status, detail=detail.encode(errors="backslashreplace").decode()
        )
