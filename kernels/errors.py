"""The errors that hipfind raises on purpose. Each message names its cause and can be shown to a user as it is."""


class HipfindError(Exception):
    """The base of them all."""


class CompileError(HipfindError):
    """A kernel did not compile. The message holds the compiler's log."""


class DeviceError(HipfindError):
    """A device is missing, or its runtime reported a failure."""


class OutOfMemoryError(DeviceError):
    """The device could not supply the memory that was asked for."""
