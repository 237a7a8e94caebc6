"""dispatcher.cpp as Python sees it. Until it has been built, and where it cannot be, every call goes through Python."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hipfind.kernels import runtime
from hipfind.kernels.backends.cpu import load_library
from hipfind.kernels.forks import at_fork

NONE = -1
PYTORCH, PYTHON = -1, -2
"""In a route's table, the choices that are no kernel's number."""
MOST_NAMES = 48
_MOST_AXES = 8
_COUNT = struct.Struct(f"{2 + _MOST_AXES + 3}q")
_COUNTS_AT_ONCE = 1024
_NUMBER, _POINTER, _TEXT = ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "new_hook": (_POINTER, _TEXT, _TEXT, _TEXT, _TEXT),
    "install": (None, _POINTER),
    "uninstall": (None, _POINTER),
    "set_functions": (None, _TEXT),
    "set_session": (None, _NUMBER),
    "want_python": (None, _NUMBER),
    "wants_recipe": (_NUMBER,),
    "keep_recipe": (None, _TEXT),
    "keep_sequence": (None, _TEXT, _TEXT),
    "forget_recipes": (None,),
    "set_route": (None, _NUMBER, _TEXT),
    "set_prepared": (None, _POINTER, _POINTER, _POINTER),
    "take_counts": (_NUMBER, _POINTER, _NUMBER),
    "start_after_fork": (None,),
}

library: Any = None
"""Once it is loaded."""
why_missing = ""
_names: dict[str, int] = {}


class Count(NamedTuple):
    """Calls of one problem since the counts were last taken. The times are the host's, in calls that PyTorch ran."""

    route: int
    sizes: tuple[int, ...]
    is_ours: bool
    calls: int
    first_us: float
    total_us: float


def load(code: bytes) -> None:
    global library
    launcher = runtime.library()
    loaded = ctypes.PyDLL(None, handle=load_library(code)._handle)  # its calls are short, so they keep Python's lock
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, parameters
    names = ("invoker_retain", "invoker_release", "workspace_bytes", "launch")
    functions = [getattr(launcher, f"hipfind_{name}") for name in names]
    if torch.backends.cuda.is_built():
        gpu_library = ctypes.CDLL(f"libtorch_{'hip' if torch.version.hip else 'cuda'}.so")
        functions.append(gpu_library.aoti_torch_get_current_cuda_stream)
    loaded.set_functions(flat([*(ctypes.cast(each, _POINTER).value or 0 for each in functions), 0]))
    at_fork(after_in_child=loaded.start_after_fork)
    library = loaded


def flat(items: Sequence[Any]) -> bytes:
    """Numbers as the C++ `Reader` takes them. A list gets its length in front, and a tuple is only its items."""
    numbers = array("q")

    def add(item: Any) -> None:
        if isinstance(item, list | tuple):
            numbers.extend([len(item)] if isinstance(item, list) else [])
            for each in item:
                add(each)
        else:
            numbers.append(struct.unpack("q", struct.pack("d", item))[0] if isinstance(item, float) else item)

    add(tuple(items))
    return numbers.tobytes()


def name_number(name: str) -> int:
    """Of an operand or a scalar."""
    return _names.setdefault(name, len(_names))


def take_counts() -> Iterator[Count]:
    records = ctypes.create_string_buffer(_COUNT.size * _COUNTS_AT_ONCE)
    taken = _COUNTS_AT_ONCE if library else 0
    while taken == _COUNTS_AT_ONCE:
        taken = library.take_counts(records, _COUNTS_AT_ONCE)
        for route, is_ours, *sizes, calls, first_ns, total_ns in _COUNT.iter_unpack(records.raw[: taken * _COUNT.size]):
            yield Count(route, tuple(filter(None, sizes)), is_ours, calls, first_ns / 1e3, total_ns / 1e3)
