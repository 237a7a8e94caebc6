"""The two ways in which an emulated launch can fail."""


class NotEmulatedError(Exception):
    """The emulator cannot run this, which says nothing about the kernel."""


class KernelFaultError(Exception):
    """The launch breaks a rule of the hardware or of its code object."""
