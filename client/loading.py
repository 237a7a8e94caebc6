"""Loading an invoker's code on the device where the caller's tensors are."""

from __future__ import annotations

from functools import cache

from hipfind.client.saved import FetchCode
from hipfind.kernels import invoker as plain
from hipfind.kernels.backends import open_device
from hipfind.kernels.backends.base import Runtime
from hipfind.kernels.launch import LoadedInvoker

open_runtime = cache(open_device)


def load(plan: plain.InvokerPlan, fetch_code: FetchCode, runtime: Runtime) -> LoadedInvoker:
    return LoadedInvoker(runtime, plan, {code_id: _module(runtime, fetch_code(code_id)) for code_id in plan.code_ids})


@cache
def _module(runtime: Runtime, code: bytes) -> object:
    """Never unloaded: invokers share modules, and a captured graph may outlive its invoker."""
    return runtime.load(code)
