"""The native launcher (hipfind.h), and its binding for Python. Importing this needs only the standard library."""

from hipfind.kernels.runtime.binding import library, library_is_built, library_path
from hipfind.kernels.runtime.invoker import LauncherStatus, NativeInvoker, Prepared, last_error

__all__ = ["LauncherStatus", "NativeInvoker", "Prepared", "last_error", "library", "library_is_built", "library_path"]
