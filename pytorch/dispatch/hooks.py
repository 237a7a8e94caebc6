"""Standing in for operators' kernels. A hook stays when eager mode is turned off, and then passes calls on.

PyTorch's dispatcher has no lock against the threads that are calling, so taking a kernel out again would crash them.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from hipfind.kernels import runtime
from hipfind.kernels.errors import HipfindError
from hipfind.torch.dispatch import building, native
from hipfind.torch.operations.binding import Binding

Run = Callable[[Binding, Callable[..., Any], Sequence[Any]], Any]
"""Takes a binding, PyTorch's kernel, and all the operator's arguments in order."""

_TAKEN_BACK = "SafeKernelFunction has been invalidated"
"""PyTorch's error where the kernel below a hook was another library's, which has since removed it."""

_changing = threading.RLock()
_hooks: dict[tuple[str, str], _Hook] = {}
_offered: bytes | None = None
_has_looked_in_the_cache = False
_session_number = 0


class _Hook:
    def __init__(self, binding: Binding, key: str, run: Run) -> None:
        self._binding, self._key, self._run = binding, key, run
        self._operator, _, self._overload = binding.name.partition(".")
        self._parameters = torch._C._get_schema(self._operator, self._overload).arguments
        self._retired: list[object] = []
        self._library: Any = None
        self._native_hook: int | None = None
        self._register()

    def remove(self) -> None:
        """Calls may still be inside its kernels, so those are kept alive."""
        if self._library is None:
            return
        if self._native_hook:
            self._retired.append(torch.library.get_kernel(self._binding.name, self._key))
            native.library.uninstall(self._native_hook)
        self._retired.append(torch.library.get_kernel(self._binding.name, self._key))
        self._library._destroy()
        self._library = None

    def renew(self) -> None:
        """Stands in for whichever kernel is below it now, and natively if the dispatcher has been loaded."""
        self.remove()
        self._register()

    def _register(self) -> None:
        binding, self._native_hook = self._binding, None
        if native.library:
            masks = (sum(1 << slot for slot in slots) for slots in (binding.weights, binding.open_integers))
            facts = native.flat([not binding.is_compiled, binding.pytorch is not None, *masks])
            names = map(str.encode, (self._operator, self._overload, self._key))
            self._native_hook = native.library.new_hook(*names, facts)
        self._theirs = torch.library.get_kernel(binding.name, self._key).call_boxed
        self._library = torch.library.Library(self._operator.partition("::")[0], "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(binding.name, self._kernel(), self._key, with_keyset=True, allow_override=True)
        if self._native_hook:
            native.library.install(self._native_hook)

    def _kernel(self) -> Callable[..., Any]:
        binding, run = self._binding, self._run
        defaults = [(each.name, each.default_value) for each in self._parameters]
        by_name = [each.name for each in self._parameters if each.kwarg_only]
        first_by_name = len(defaults) - len(by_name)

        def call_theirs(keys: object, *arguments: Any) -> Any:
            named = dict(zip(by_name, arguments[first_by_name:], strict=True))
            try:
                return self._theirs(keys, *arguments[:first_by_name], **named)
            except RuntimeError as error:
                if not str(error).startswith(_TAKEN_BACK):
                    raise
            with _changing:
                self.renew()
            return self._theirs(keys, *arguments[:first_by_name], **named)

        def kernel(keys: object, *args: Any, **kwargs: Any) -> Any:
            if _offered:
                _take_up_dispatcher()
            pytorch = partial(call_theirs, keys)
            if binding.pytorch:
                pytorch = partial(binding.pytorch, pytorch)
            return run(binding, pytorch, [*args, *(kwargs.get(*each) for each in defaults[len(args) :])])

        hide_from_dynamo(kernel)
        return kernel


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Between two graphs of a compiled model, Dynamo tries to compile every Python function that starts."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))


def install(bindings: Iterable[Binding], keys: Sequence[str], run: Run) -> None:
    """It does nothing for a hook that is there. ROCm's GPUs have the dispatch key CUDA."""
    global _has_looked_in_the_cache, _offered
    with _changing:
        if not _has_looked_in_the_cache:
            _has_looked_in_the_cache = True
            _offered = next(iter(building.cached().values()), None) if runtime.library_is_built() else None
            _take_up_dispatcher()
        has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
        for binding in bindings:
            for key in keys:
                if binding.stand_in and not has_kernel(binding.name, key):
                    torch.library.impl(binding.name, key, binding.stand_in)
                if (binding.name, key) not in _hooks and has_kernel(binding.name, key):
                    _hooks[binding.name, key] = _Hook(binding, key, run)


def take_out_eager_hooks() -> None:
    with _changing:
        for hook in _eager_hooks():
            hook.remove()


def put_back_eager_hooks() -> None:
    with _changing:
        if not _take_up_dispatcher():
            for hook in _eager_hooks():
                hook.renew()


def _eager_hooks() -> list[_Hook]:
    return [hook for hook in _hooks.values() if not hook._binding.is_compiled]


def set_eager_session(number: int) -> None:
    """0 turns eager mode off."""
    global _session_number
    _session_number = number
    if native.library:
        native.library.set_session(number)


def awaits_dispatcher() -> bool:
    return not (native.library or _offered or native.why_missing)


def offer_dispatcher(code: bytes | None, cause: str) -> None:
    """The next call takes it up, since that thread at least is then not in the midst of dispatching."""
    global _offered
    if not native.library:
        _offered, native.why_missing = code, cause


def _take_up_dispatcher() -> bool:
    """Returns whether it did, and so renewed every hook."""
    global _offered
    with _changing:
        code, _offered = _offered, None
        if not code or native.library:
            return False
        try:
            native.load(code)
        except (HipfindError, OSError) as error:
            native.why_missing = str(error).partition("\n")[0]
            return False
        native.library.set_session(_session_number)
        for hook in _hooks.values():
            hook.renew()
        return True
