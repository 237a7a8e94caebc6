"""Serving the dashboard's files. They hold no data, so they need no token."""

from __future__ import annotations

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles

from hipfind.service.http.metrics import ROUTE_KEY

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to turn any string into markup
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # a browser must never mix two releases' modules
}
_FILES = StaticFiles(directory=Path(__file__).parent / "static")

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def index(request: Request) -> Response:
    return await file("index.html", request)


@router.api_route("/static/{name:path}", methods=["GET", "HEAD"])
async def file(name: str, request: Request) -> Response:
    request.scope[ROUTE_KEY] = "/static"
    response = await _FILES.get_response(name, request.scope)
    response.headers.update(_HEADERS)
    return response
