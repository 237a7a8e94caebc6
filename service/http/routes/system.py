"""What a service has: devices and solvers, its health and its metrics."""

from __future__ import annotations

import inspect

import prometheus_client as prometheus
from fastapi import Request
from fastapi.responses import PlainTextResponse

from hipfind.engine.models import AnswerModel
from hipfind.service.http.errors import ApiError
from hipfind.service.http.routing import Service, api_router, may_write
from hipfind.solvers.registry import all_solvers

router = api_router("system")
root_router = api_router("system", prefix="")


class DeviceInfo(AnswerModel):
    id: str
    name: str
    attached: bool
    """Whether the service or one of its workers can measure on it now."""
    default: bool
    backend: str | None = None
    """This and what follows are null for a device that is known from imported files only."""
    model: str | None = None
    wave_size: int | None = None
    memory_bytes: int | None = None
    driver: str | None = None
    compiler: str | None = None


class DeviceList(AnswerModel):
    devices: list[DeviceInfo]


class SolverInfo(AnswerModel):
    id: str
    operation: str
    version: int
    dynamic: bool
    summary: str


class SolverList(AnswerModel):
    solvers: list[SolverInfo]


class Permissions(AnswerModel):
    needs_token: bool
    may_write: bool


@router.get("/devices")
def devices(service: Service) -> DeviceList:
    """The attached devices, the default first, and then the others in the perf db."""
    listed: list[DeviceInfo] = []
    for key, name, device in service.devices.listed():
        attached = device is not None and service.devices.is_attached(device)
        info = DeviceInfo(id=key, name=name, attached=attached, default=attached and not listed)
        if device:
            info.backend, info.wave_size = device.target.backend, device.target.wave_size
            info.model, info.memory_bytes = device.model, device.memory_bytes
            info.driver, info.compiler = device.driver, device.compiler
        listed.append(info)
    return DeviceList(devices=listed)


@router.get("/solvers")
def solvers() -> SolverList:
    """Every solver, those of installed plug-ins included."""
    return SolverList(
        solvers=[
            SolverInfo(
                id=solver.id,
                operation=solver.operation,
                version=solver.version,
                dynamic=solver.dynamic,
                summary=" ".join(inspect.cleandoc(solver.__doc__ or "").partition("\n\n")[0].split()),
            )
            for solver in all_solvers()
        ]
    )


@router.get("/access")
async def access(request: Request, service: Service) -> Permissions:
    """What the request's token allows."""
    needs_token = bool(service.settings.read_tokens or service.settings.write_tokens)
    return Permissions(needs_token=needs_token, may_write=may_write(request))


@root_router.get("/healthz")
async def healthz(service: Service) -> dict[str, str]:
    """200 while the service can serve finds and run jobs. It needs no token."""
    if service.node.fault:
        raise ApiError(503, "jobs cannot go on for now: the service's log has the cause")
    return {"status": "ok"}


@root_router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> PlainTextResponse:
    """Prometheus metrics."""
    return PlainTextResponse(
        prometheus.generate_latest(request.app.state.metrics.registry), media_type="text/plain; version=0.0.4"
    )
