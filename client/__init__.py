"""The Python client: ask a service for the fastest kernel, and run it on your own tensors."""

from hipfind.client.api import Client
from hipfind.client.base import Candidate, Found
from hipfind.client.errors import ServiceError, TensorError
from hipfind.client.invoker import Invoker
from hipfind.kernels.errors import DeviceError, HipfindError

__all__ = ["Candidate", "Client", "DeviceError", "Found", "HipfindError", "Invoker", "ServiceError", "TensorError"]
