"""The HTTP application."""

from __future__ import annotations

from importlib.metadata import version

from fastapi import FastAPI

from hipfind.engine.engine import Engine
from hipfind.service.dashboard import files as dashboard
from hipfind.service.http.errors import handle_errors
from hipfind.service.http.finding import AsyncFinds
from hipfind.service.http.guard import Guard
from hipfind.service.http.metrics import Metrics, Observed
from hipfind.service.http.openapi import with_steps_described
from hipfind.service.http.routes import databases, find, jobs, overview, results, system
from hipfind.service.http.shortcut import Shortcut

ROUTERS = (
    find.router,
    databases.router,
    jobs.router,
    results.router,
    overview.router,
    system.router,
    system.root_router,
    dashboard.router,
)


def create_app(context: Engine) -> FastAPI:
    app = FastAPI(
        title="hipfind",
        summary="For this problem on this GPU, which kernel is fastest and right, and how do I launch it?",
        version=version("hipfind"),
        docs_url=None,  # those pages load scripts from the network
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.context, app.state.finds, app.state.metrics = context, AsyncFinds(context), Metrics(context)
    handle_errors(app)
    for router in ROUTERS:
        app.include_router(router)
    generate = app.openapi
    app.openapi = lambda: with_steps_described(generate())  # type: ignore[method-assign]
    # The last one added sees a request first.
    app.add_middleware(Shortcut, finds=app.state.finds)
    app.add_middleware(Guard, settings=context.settings)
    app.add_middleware(Observed, metrics=app.state.metrics)
    return app
