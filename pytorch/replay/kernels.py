"""Putting Python functions in the place of operators' kernels, each behind a replayer once that can be had."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from hipfind.torch.replay import library
from hipfind.torch.replay.recording import recorded

Override = Callable[..., Any]
"""Takes the kernel that it replaces, and then the operator's arguments. It returns None to have that kernel run."""

_retired: list[object] = []
"""Kernels that were taken out while one of them was running."""


class Overrides:
    """They hold from when this is made until `remove`."""

    def __init__(self, namespace: str, overrides: Mapping[str, Override], keys: Iterable[str]) -> None:
        self._namespace = namespace
        has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
        self._overrides = {
            (name, key): ours for key in keys for name, ours in overrides.items() if has_kernel(self._full(name), key)
        }
        self._replayers: list[int] = []
        self._register()

    def remove(self) -> None:
        while self._replayers:
            library.loaded.uninstall(self._replayers.pop())
        self._library._destroy()

    def _full(self, name: str) -> str:
        return f"{self._namespace}::{name}"

    def _register(self) -> None:
        self._library, self._native = torch.library.Library(self._namespace, "IMPL"), library.loaded
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for (name, key), ours in self._overrides.items():
                operator, _, overload = self._full(name).partition(".")
                replayer = self._native and self._native.new_replayer(*map(str.encode, (operator, overload, key)))
                count = len(torch._C._get_schema(operator, overload).arguments)
                kernel = self._kernel(ours, torch.library.get_kernel(self._full(name), key).call_boxed, count)
                self._library.impl(name, kernel, key, with_keyset=True, allow_override=True)
                if replayer:
                    self._native.install(replayer)
                    self._replayers.append(replayer)

    def _add_replayers(self) -> None:
        """A replayer must see PyTorch's kernel, so the Python ones are taken out first."""
        self._native = library.loaded
        _retired.extend(torch.library.get_kernel(self._full(name), key) for name, key in self._overrides)
        self.remove()
        self._register()

    def _kernel(self, ours: Override, theirs: Callable[..., Any], argument_count: int) -> Callable[..., Any]:
        def kernel(keys: object, *args: Any, **kwargs: Any) -> Any:
            if (native := self._native) is not library.loaded:
                self._add_replayers()
            call = partial(ours, partial(theirs, keys), *args, **kwargs)
            result = recorded(call, args, argument_count) if native else call()
            return theirs(keys, *args, **kwargs) if result is None else result

        # Between two graphs of a compiled model, Dynamo tries to compile every Python function that starts.
        frames = torch._C._dynamo.eval_frame
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
        return kernel
