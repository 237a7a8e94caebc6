"""The client's own errors."""

from hipfind.kernels.errors import HipfindError


class ServiceError(HipfindError):
    """The service refused a request, could not be reached, or sent something damaged."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status of a refusal."""


class TensorError(HipfindError, ValueError):
    """An invoker's arguments are not those it was built for. Nothing was launched."""
