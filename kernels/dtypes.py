"""Element types, and the one mapping from each to its size, its C++ name and its NumPy name."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


class DType(StrEnum):
    FP16 = "fp16"
    BF16 = "bf16"
    FP32 = "fp32"
    FP64 = "fp64"
    FP8 = "fp8"
    BF8 = "bf8"
    INT8 = "int8"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"

    @property
    def size(self) -> int:
        """Bytes per element."""
        return _TYPES[self][0]

    @property
    def c_name(self) -> str:
        """The type's name in kernel source. The 8-bit floats are only ever moved, as bytes."""
        return _TYPES[self][1]

    @property
    def numpy(self) -> np.dtype[Any]:
        import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and the 8-bit floats)
        import numpy as np

        return np.dtype(_TYPES[self][2])


_TYPES = {
    DType.FP16: (2, "hf::f16", "float16"),
    DType.BF16: (2, "hf::bf16", "bfloat16"),
    DType.FP32: (4, "float", "float32"),
    DType.FP64: (8, "double", "float64"),
    DType.FP8: (1, "hf::u8", "float8_e4m3fnuz"),
    DType.BF8: (1, "hf::u8", "float8_e5m2fnuz"),
    DType.INT8: (1, "hf::i8", "int8"),
    DType.INT32: (4, "hf::i32", "int32"),
    DType.INT64: (8, "hf::i64", "int64"),
    DType.UINT8: (1, "hf::u8", "uint8"),
    DType.UINT16: (2, "hf::u16", "uint16"),
    DType.UINT32: (4, "hf::u32", "uint32"),
    DType.UINT64: (8, "hf::u64", "uint64"),
}
