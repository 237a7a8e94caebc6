"""The hip, cuda and cpu back ends. A vendor's libraries load only when its back end is used."""

from __future__ import annotations

import importlib
import re
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, cast

from hipfind.kernels.errors import DeviceError, HipfindError

if TYPE_CHECKING:
    from hipfind.kernels.backends.base import Backend, Runtime

GPU_BACKENDS = ("hip", "cuda")


def backend(name: str) -> Backend:
    return cast("Backend", importlib.import_module(f"{__name__}.{name}"))


def attached() -> list[str]:
    """The selectors of this machine's devices, best first. The cpu is always there, and last."""
    return [f"{name}:{index}" for name in GPU_BACKENDS for index in range(backend(name).device_count())] + ["cpu"]


def open_device(selector: str = "auto") -> Runtime:
    """Opens `auto`, `cpu`, `hip:N`, `cuda:N`, or the cpu in a GPU's form, such as `cpu:gfx1100`."""
    if not re.fullmatch(r"auto|(hip|cuda)(:\d{1,3})?|cpu(:(gfx\w{3,4}|sm\d{2,3}))?", selector):
        raise DeviceError(f"{selector!r} is not a device: use auto, cpu, hip:N or cuda:N")
    name, _, which = (attached()[0] if selector == "auto" else selector).partition(":")
    return backend(name).open_device(which)


@cache
def installed_compiler(backend_name: str) -> str:
    """The version of this machine's compiler for a back end, or "none"."""
    with suppress(HipfindError, ImportError):
        return backend(backend_name).compiler_version()
    return "none"
