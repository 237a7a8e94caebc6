"""The devices that this process has opened."""

from functools import cache

from hipfind.kernels.backends import open_device

open_runtime = cache(open_device)
