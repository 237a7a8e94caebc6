"""The native launcher (hipfind.h), and its binding for Python. Importing this needs only the standard library."""

from hipfind.kernels.runtime.binding import library, library_is_built, library_path
from hipfind.kernels.runtime.invoker import (
    FilledLaunch,
    LauncherStatus,
    NativeInvoker,
    Prepared,
    last_error,
    unload_unused_code,
)

__all__ = [
    "FilledLaunch",
    "LauncherStatus",
    "NativeInvoker",
    "Prepared",
    "last_error",
    "library",
    "library_is_built",
    "library_path",
    "unload_unused_code",
]
