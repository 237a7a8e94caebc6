"""Hopper's tensor maps. The driver is called through ctypes, which lets a map be made once and then only re-aimed."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from hipfind.kernels.errors import DeviceError
from hipfind.kernels.invoker import TensorMap

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
# From cuda.h's CUtensorMap enumerations.
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 1, 0, 3, 2, 0


@cache
def driver_library() -> ctypes.PyDLL:
    """These calls take well under a microsecond, so they keep Python's lock."""
    driver = ctypes.PyDLL("libcuda.so.1")
    driver.cuTensorMapReplaceAddress.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
    return driver


class EncodedMap:
    def __init__(self, tensor_map: TensorMap, in_context: Callable[..., Any]) -> None:
        """`in_context(function, *args)` calls a function with the device's context current."""
        memory = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
        self.cell = (ctypes.c_char * _MAP_BYTES).from_buffer(memory, -ctypes.addressof(memory) % _MAP_ALIGNMENT)
        self._map, self._in_context = tensor_map, in_context
        self._address: int | None = None
        self._replace = driver_library().cuTensorMapReplaceAddress

    def point_at(self, address: int) -> None:
        # Replacing fails in a thread that has no context, and encoding then gives it one.
        if address != self._address and (self._address is None or self._replace(self.cell, address)):
            self._address = None
            self._encode(address)
        self._address = address

    def _encode(self, address: int) -> None:
        given, rank = self._map, len(self._map.lengths)
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        spans = (count * step for count, step in zip(given.box, given.steps, strict=True))
        status = self._in_context(
            driver_library().cuTensorMapEncodeTiled,
            *(self.cell, _UINT16, rank, ctypes.c_void_p(address)),
            *(wide(*given.lengths), wide(*given.strides[1:]), narrow(*spans), narrow(*given.steps)),
            *(_NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_WITH_ZEROS),
        )
        if status:
            raise DeviceError(f"the driver refused the tensor map {given} at {address:#x}, with error {status}")
