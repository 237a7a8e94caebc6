"""One call in Python: finding its routes, launching what they choose, and leaving the rest to PyTorch."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hipfind.kernels.errors import HipfindError
from hipfind.torch.dispatch import native, standing_aside, tally
from hipfind.torch.dispatch.launching import Kernel, Launching
from hipfind.torch.dispatch.recipes import recipe
from hipfind.torch.dispatch.route import Patience, Route, Size
from hipfind.torch.dispatch.router import Router
from hipfind.torch.operations.binding import Binding, Call, Part, TooSmallError, by_slot
from hipfind.torch.operations.flags import Flags
from hipfind.torch.operations.forms import NoProblemError
from hipfind.torch.session import Session

_MOST_KNOWN = 1024

_log = logging.getLogger("hipfind.torch")


class _ThisThread(threading.local):
    is_timing = False
    """A call that PyTorch makes meanwhile must not pause."""
    is_in_compiled_operation = False
    """What PyTorch runs in its place is that operation's baseline, and not a problem of its own."""


_this_thread = _ThisThread()


class _Known(NamedTuple):
    router: Router
    call: Call
    routes: list[Route]


def run(binding: Binding, session: Session, pytorch: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """`arguments` are all of the operator's, in order, and `pytorch` takes them so."""
    if _this_thread.is_in_compiled_operation:
        return pytorch(*arguments)
    _this_thread.is_in_compiled_operation = binding.is_compiled
    try:
        return _run(binding, session, pytorch, arguments)
    finally:
        _this_thread.is_in_compiled_operation = False


def _run(binding: Binding, session: Session, pytorch: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    if not _this_thread.is_timing:
        session.attend()
    tensors = [each for each in by_slot(arguments) if isinstance(each, Tensor)]
    wants_recipe = native.library and native.library.wants_recipe()
    if binding.is_too_small and binding.is_too_small(tensors[0].numel()) and not wants_recipe:
        return pytorch(*arguments)
    device, flags = tensors[0].device, Flags.now()
    try:
        if not all(_is_plain(each, device) for each in tensors):
            raise NoProblemError("the tensors are not all plain, dense and on one device")
        if wants_recipe:
            _leave_recipe(binding, session, arguments, device, flags)
        known = _known(binding, session, arguments, device, flags)
    except Exception as error:
        # One that is not ours is mostly a mistake in the call, for which PyTorch will now raise its own error.
        if not isinstance(error, TooSmallError):
            reason = str(error) if isinstance(error, NoProblemError) else f"reading it raised {type(error).__name__}"
            _log.debug("cannot read a call of %s", binding.name, exc_info=True)
            with tally.changed:
                tally.left_alone[binding.title, reason] += 1
        known = None
    return _follow(binding, known, pytorch, arguments) if known else pytorch(*arguments)


def route_of(router: Router, binding: Binding, part: Part, flags: Flags) -> Route:
    return router.route(part, flags.terms(router.settings, part), binding.is_compiled)


def _is_plain(tensor: Tensor, device: torch.device) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.device == device and not (tensor.is_neg() or tensor._is_zerotensor())


def _known(binding: Binding, session: Session, arguments: Sequence[Any], device: torch.device, flags: Flags) -> _Known:
    """All that depends only on the call's form."""
    form: Hashable = (binding.name, device, flags, *map(_form_of, arguments))
    if (known := session.known_calls.get(form)) is None:
        router = session.router(device)
        is_gpu = device.type != "cpu"
        call = binding.read(arguments, binding.forms(arguments), is_gpu, flags.allows_tf32(session.settings, is_gpu))
        known = _Known(router, call, [route_of(router, binding, part, flags) for part in call.parts])
        if len(session.known_calls) >= _MOST_KNOWN:
            session.known_calls.clear()
        # Only a form that has come back is kept. Keeping every new size would set off Python's full collections.
        has_come_back = hash(form) in session.known_calls
        session.known_calls[form if has_come_back else hash(form)] = known if has_come_back else None
    return known


def _form_of(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype
    if isinstance(argument, list):
        return tuple(argument) if argument and isinstance(argument[0], int) else tuple(map(_form_of, argument))
    return float if isinstance(argument, float) else argument


def _leave_recipe(
    binding: Binding, session: Session, arguments: Sequence[Any], device: torch.device, flags: Flags
) -> None:
    def route_number(part: Part) -> int:
        return route_of(session.router(device), binding, part, flags).number

    def left_alone_number(error: NoProblemError) -> int:
        return 0 if isinstance(error, TooSmallError) else tally.left_alone_number((binding.title, str(error)))

    with suppress(NoProblemError):
        _known(binding, session, arguments, device, flags)  # so that a new route starts from plain integers
    with suppress(NoProblemError):  # a later call can leave it
        tf32 = flags.allows_tf32(session.settings, device.type != "cpu")
        native.library.keep_recipe(recipe(binding, arguments, device, tf32, route_number, left_alone_number))


def _follow(binding: Binding, known: _Known, pytorch: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    router, call, routes = known
    choices = [router.before_call(route, part.sizes) for route, part in zip(routes, call.parts, strict=True)]
    if not native.library and not binding.is_compiled:
        is_only_watched = all(it.patience is Patience.NOTHING and not (it.variants or it.settled) for it in routes)
        standing_aside.count_call(router.device.type, is_only_watched)
    if not any(kernel or target for kernel, target in choices):
        return _counted(partial(pytorch, *arguments), list(zip(routes, call.parts, strict=True)))

    launching = Launching(call, arguments, router.device)
    results: list[Any] = [None] * len(call.results)
    left, theirs = binding.left_to_pytorch(call, arguments), []
    for route, part, (kernel, target) in zip(routes, call.parts, choices, strict=True):
        own = [number in part.results for number in range(len(results))]
        if kernel and _launched(router, route, launching, part, kernel):
            for number, form in enumerate(call.results):
                if form and (own[number] or not binding.has_mask):
                    results[number] = launching.tensor(form.slot)
        elif not binding.has_mask:
            work = partial(pytorch, *arguments)
            return _timed(router, work, route, part, target) if target else _counted(work, [(route, part)])
        elif target:
            gradients = _timed(router, partial(pytorch, *arguments[:-1], own), route, part, target)
            results = [new if is_own else old for old, new, is_own in zip(results, gradients, own, strict=True)]
        else:
            left = [is_left or is_own for is_left, is_own in zip(left, own, strict=True)]
            theirs.append((route, part))
    if any(left):
        gradients = _counted(partial(pytorch, *arguments[:-1], left), theirs)
        results = [new if is_left else old for old, new, is_left in zip(results, gradients, left, strict=True)]
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def _launched(router: Router, route: Route, launching: Launching, part: Part, kernel: Kernel) -> bool:
    try:
        if launching.launch(part, kernel):
            tally.count(native.Count(route.number, part.sizes, True, 1, 0.0, 0.0))
            return True
    except HipfindError as error:
        router.warn(f"cannot launch {part.title()}: {error}")
    route.refused_calls += 1
    return False


def _counted(work: Callable[[], Any], parts: Sequence[tuple[Route, Part]]) -> Any:
    began_s = time.perf_counter()
    result = work()
    each_us = (time.perf_counter() - began_s) * 1e6 / max(len(parts), 1)
    tally.count(*(native.Count(route.number, part.sizes, False, 1, each_us, each_us) for route, part in parts))
    return result


def _timed(router: Router, work: Callable[[], Any], route: Route, part: Part, target: Size | Kernel) -> Any:
    was_timing, _this_thread.is_timing = _this_thread.is_timing, True
    try:
        return router.time(work, route, part.sizes, target)
    finally:
        _this_thread.is_timing = was_timing
