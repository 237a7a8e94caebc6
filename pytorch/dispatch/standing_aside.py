"""Leaving a job alone while the dispatcher is being built, which happens once for each build of PyTorch.

Until then every call goes through Python, and a job that the host limits would run at half its speed. So once enough
calls have shown what there is to tune, eager mode's hooks are taken out. They come back with the dispatcher.

PyTorch has no lock round its table of kernels, so the hooks change only in the main thread, and only in a job where no
other Python thread has made a call.
"""

from __future__ import annotations

import ctypes
import threading
import time

from hipfind.torch.dispatch import hooks

CALLS_TO_WATCH = 1200
"""They cost a job 0.1 to 0.4 s."""
DEVICE_TYPES = ("cuda",)

total_s = 0.0
"""For how long the hooks have been out."""
_calls_left = CALLS_TO_WATCH
_since_s: float | None = None


def is_aside() -> bool:
    return _since_s is not None


def count_call(device_type: str, is_only_watched: bool) -> None:
    """`is_only_watched` says that the call has no kernel of ours, and would not wait for one."""
    global _calls_left, _since_s
    thread = threading.current_thread()
    is_main = thread is threading.main_thread()
    is_autograd = isinstance(thread, threading._DummyThread)  # the main thread waits while that one works
    if not (is_only_watched and (is_main or is_autograd) and hooks.awaits_dispatcher()):
        _calls_left = -1
    elif _calls_left > 0 and device_type in DEVICE_TYPES:
        _calls_left -= 1
    elif _calls_left == 0 and is_main:
        _calls_left, _since_s = -1, time.monotonic()
        hooks.take_out_eager_hooks()
        if not hooks.awaits_dispatcher():  # it has come meanwhile
            come_back()


def come_back() -> None:
    global _since_s, total_s
    since_s, _since_s = _since_s, None
    if since_s is not None:
        total_s += time.monotonic() - since_s
        hooks.put_back_eager_hooks()


def come_back_soon() -> None:
    """For any thread. Python then calls `come_back` in the main thread, between two of its instructions."""
    if is_aside():
        ctypes.pythonapi.Py_AddPendingCall(_pending_call, None)


def _come_back_now(_: object) -> int:
    come_back()
    return 0


hooks.hide_from_dynamo(_come_back_now)
_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_come_back_now)
