"""Reading the description in a DLPack capsule, without taking the tensor over."""

from __future__ import annotations

import ctypes
from typing import Any

DEVICE_KINDS = {1: "cpu", 2: "cuda", 10: "hip", 13: "cuda"}
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    """Valid while its capsule lives."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("lengths", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset_bytes", ctypes.c_uint64),
    )

    @classmethod
    def inside(cls, capsule: Any) -> DLTensor:
        return cls.from_address(_capsule_pointer(capsule, b"dltensor"))

    @property
    def type_name(self) -> str:
        """As NumPy spells it."""
        name = f"{_TYPE_CODES.get(self.type_code, 'unknown')}{self.type_bits}"
        return name if self.type_lanes == 1 else f"{name}x{self.type_lanes}"
