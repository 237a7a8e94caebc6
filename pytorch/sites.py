"""Running one PyTorch call. All that depends only on the call's form is worked out once, and kept in a site."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hipfind.client.problems import Json, NoProblemError, type_name
from hipfind.kernels.errors import DeviceError, HipfindError
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem
from hipfind.torch import session
from hipfind.torch.launching import Scalars, allocator
from hipfind.torch.replay.recording import this_thread
from hipfind.torch.route import Route
from hipfind.torch.session import SITES
from hipfind.torch.sources import RouteTerms
from hipfind.torch.tally import row_for

_is_deterministic = torch._C._get_deterministic_algorithms
_library_is_deterministic = torch._C._get_cudnn_deterministic
_library_is_enabled = torch._C._get_cudnn_enabled


class Described(NamedTuple):
    problem: Json
    outputs: Mapping[str, Tensor]
    """Meta tensors, by operand name."""
    constant_weights: bool = False


Describe = Callable[..., Described]
"""Takes a call's options, and then its tensors by name. It reads only their forms, and may raise NoProblemError."""
NO_PROBLEM = (HipfindError, RuntimeError, ValueError, IndexError, ZeroDivisionError)
"""What describing a call raises if it is no problem of hipfind's."""
listener: ContextVar[Callable[..., None] | None] = ContextVar("listener", default=None)
"""The recorder's. While there is one, `run` only tells it of the call."""


def run(describe: Describe, options: tuple[Any, ...], scalars: Scalars, tensors: dict[str, Any]) -> bool:
    """Launches hipfind's kernel and adds its outputs to `tensors`, or returns False if PyTorch must do the work.

    `tensors` has the inputs by operand name. It may also hold None, and tensors that only `describe` needs.
    """
    if hear := listener.get():
        hear(describe, options, tensors)
        return False
    form = (
        describe,
        options,
        _is_deterministic() or _library_is_deterministic(),
        _library_is_enabled(),
        *[each is None or (each.shape, each.stride(), each.dtype, each.get_device()) for each in tensors.values()],
    )
    if (site := SITES.get(form)) is None:
        site = _new_site(describe, options, tensors)
        session.current().keep(form, site)
    return site(tensors, scalars)


def route_for(described: Described, device: torch.device) -> Route:
    active = session.current()
    # A job that has turned the vendor's library off would not run what the baseline measures.
    baseline = active.settings.baseline and (device.type == "cpu" or _library_is_enabled())
    terms = RouteTerms(baseline, _is_deterministic() or _library_is_deterministic(), described.constant_weights)
    return active.router(device).route(parse_problem(described.problem), terms)


class _Site:
    def __init__(self, route: Route, described: Described, copied: list[str], device: torch.device) -> None:
        self._route, self._allocate = route, allocator(device)
        self._outputs = [(name, tuple(it.shape), it.stride(), it.dtype) for name, it in described.outputs.items()]
        self._copied = [(name, route.problem.operands[name].tensor) for name in copied]

    def __call__(self, tensors: dict[str, Any], scalars: Scalars) -> bool:
        launcher, recording = self._route.take(), this_thread.recording
        if recording:
            recording.count(self._route.row)
            recording.is_typical &= self._route.attend is None
        if launcher is None:
            return False
        for name, wanted in self._copied:
            given, tensors[name] = tensors[name], self._allocate(wanted.lengths, wanted.strides, tensors[name].dtype)
            tensors[name].copy_(given.reshape(wanted.lengths))
            if recording:
                recording.add_tensor(tensors[name], given)
        for name, lengths, strides, dtype in self._outputs:
            tensors[name] = self._allocate(lengths, strides, dtype)
            if recording:
                recording.add_tensor(tensors[name])
        try:
            if launcher(tensors, scalars):
                if recording:
                    recording.add_run(launcher, tensors, scalars)
                return True
            self._route.row.refused_calls += 1
        except DeviceError as error:
            session.current().warn(f"cannot launch {self._route.problem.network_config}: {error}")
            self._route.leave(f"its kernel could not be launched: {error}")
        if recording:
            recording.is_typical = False
        return False


def _new_site(describe: Describe, options: tuple[Any, ...], tensors: dict[str, Any]) -> Callable[..., bool]:
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    device = next(iter(given.values())).device
    try:
        if torch.utils.data.get_worker_info():
            raise NoProblemError("it runs in a data loader's worker")
        if any(tensor.device != device or tensor.layout != torch.strided for tensor in given.values()):
            raise NoProblemError("the tensors are not all dense and on one device")
        described = describe(*options, **tensors)
        route = route_for(described, device)
        return _Site(route, described, _to_copy(route.problem, given), device)
    except NO_PROBLEM as error:
        # Most of these are mistakes in the call, and PyTorch will now raise its own error for them.
        forms = ", ".join(f"{name}={list(tensor.shape)}" for name, tensor in given.items())
        dtype = str(next(iter(given.values())).dtype).removeprefix("torch.")
        row = row_for(f"{describe.__name__.removeprefix('describe_')}({forms}, {dtype})", is_problem=False)
        row.reason = str(error).partition("\n")[0]

    def leave(*_: object) -> bool:
        row.calls += 1
        if recording := this_thread.recording:
            recording.count(row)
        return False

    return leave


def _to_copy(problem: Problem, given: Mapping[str, Tensor]) -> list[str]:
    """The inputs whose strides are not the problem's, such as an expanded gradient. Any other misfit is an error."""
    names = []
    for name, (wanted, access) in problem.operands.items():
        if access == "out":
            continue
        if (tensor := given.get(name)) is None:
            raise NoProblemError(f"{name} is missing")
        theirs = [axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if axis[0] != 1]
        ours = [axis for axis in zip(wanted.lengths, wanted.strides, strict=True) if axis[0] != 1]
        dtype = "uint64" if tensor.dtype == torch.int64 else type_name(tensor)
        if [length for length, _ in theirs] != [length for length, _ in ours] or dtype != wanted.dtype:
            raise NoProblemError(f"{name} has the wrong shape or type")
        if theirs != ours and access == "inout":
            raise NoProblemError(f"{name} has gaps")
        if theirs != ours:
            names.append(name)
    return names
