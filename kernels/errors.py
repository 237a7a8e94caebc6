"""The errors that hipfind raises on purpose. Each message names its cause and can be shown to a user as it is."""

from signal import SIGINT, SIGTERM

_SIGKILL = 9  # Windows has no name for it
STOPPING_SIGNALS = (_SIGKILL, SIGTERM, SIGINT)
"""A process that one of these ended was stopped from outside, and did not crash."""


class HipfindError(Exception):
    """The base of them all."""


class CompileError(HipfindError):
    """A kernel did not compile. The message holds the compiler's log."""


class CompilerStoppedError(CompileError):
    """The compiler was killed or ran out of time, so the kernel may not be to blame."""


class DeviceError(HipfindError):
    """A device is missing, or its runtime reported a failure."""


class OutOfMemoryError(DeviceError):
    """The device could not supply the memory that was asked for."""
