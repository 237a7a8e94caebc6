"""Putting hipfind's functions in the place of PyTorch's kernels, and taking them out again.

Each function takes PyTorch's own kernel and then the operator's arguments. It returns None to have that kernel run.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hipfind.torch import session
from hipfind.torch.eager import conv, norms, pooling, reductions
from hipfind.torch.settings import TorchSettings

_OVERRIDES: dict[str, Callable[..., Any]] = conv.OVERRIDES | norms.OVERRIDES | pooling.OVERRIDES | reductions.OVERRIDES
_libraries: list[torch.library.Library] = []


def switch(settings: TorchSettings | None) -> TorchSettings | None:
    """Enables eager mode with these settings, or disables it. Returns what held before."""
    before = session.current().settings if session.is_enabled else None
    while _libraries:
        _libraries.pop()._destroy()
    session.is_enabled = settings is not None
    if settings is None:
        session.end()
        return before
    active = session.start(settings)
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in ("CPU", "CUDA"):  # ROCm's GPUs have CUDA's key
            for name, ours in _OVERRIDES.items() if active.serves(key.lower()) else ():
                if torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", key):
                    theirs = torch.library.get_kernel(f"aten::{name}", key).call_boxed
                    library.impl(name, _kernel(ours, theirs), key, with_keyset=True, allow_override=True)
    return before


def _kernel(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: object, *args: Any, **kwargs: Any) -> Any:
        result = ours(partial(theirs, keys), *args, **kwargs)
        return theirs(keys, *args, **kwargs) if result is None else result

    # Between two graphs of a compiled model, Dynamo tries to compile every Python function that starts.
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return kernel
