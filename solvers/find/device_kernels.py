"""Launching verification's own kernels (`find/verify.hip`), and reading what they report."""

from __future__ import annotations

import json
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hipfind.kernels.backends.base import Runtime
from hipfind.kernels.dtypes import DType
from hipfind.solvers.find.messages import REPORT_SLOTS, VERIFY_THREADS
from hipfind.solvers.plan import ceil_div

POISON = 0xFF
"""A byte of all ones: a NaN in every floating-point type."""
REPORT_WORDS = 6 + 2 * REPORT_SLOTS
_FRACTION_BITS = {DType.FP16: 10, DType.BF16: 7, DType.FP32: 23, DType.FP64: 52}
"""In the order of the kernels' `Kind`, where signed and unsigned integers follow."""
_VIEW = struct.Struct("11q4d3q")
_JOBS = {
    name: struct.Struct(form) for name, form in {"fill": "q", "audit": "5qd", "gather": "5q", "sweep": "q"}.items()
}


def rounding(dtype: DType) -> float:
    """The relative size of a unit in the last place. 0 for integers."""
    return 2.0 ** -_FRACTION_BITS[dtype] if dtype in _FRACTION_BITS else 0.0


def kind(dtype: DType) -> int:
    """The type's number in the kernels."""
    if dtype in _FRACTION_BITS:
        return list(_FRACTION_BITS).index(dtype)
    return len(_FRACTION_BITS) + (dtype.numpy.kind != "i")


class View(NamedTuple):
    """The kernels' struct of that name: a tensor on the device, and how its values are made."""

    address: int
    kind: int = len(_FRACTION_BITS)
    size: int = 1
    span: int = 0
    axes: int = 0
    rank: int = 0
    filler: int = POISON
    table: int = 0
    seed: int = 0
    placed: int = 0
    placed_count: int = 0
    low: float = 0.0
    high: float = 0.0
    nan_share: float = 0.0
    infinity_share: float = 0.0
    either_sign: bool = False
    doublings: int = 0
    whole: bool = False


class Finding(NamedTuple):
    elements: int
    last_offset: int


class Difference(NamedTuple):
    """How far an element is from the agreed result, beyond what rounding explains."""

    size: float
    offset: int


@dataclass(frozen=True)
class Audit:
    """What a pass over a whole tensor saw."""

    stray: Finding
    """Writes to a guard band or a gap."""
    changed: Finding
    unwritten: Finding
    """Elements that are NaN, or that hold what was there before the run."""
    digest: int
    """A hash of an output's bits."""
    differences: list[Difference]
    """The largest, and some other large ones after it."""

    @classmethod
    def read(cls, words: list[int], start: int) -> Audit:
        """`start` is the offset at which the pass began."""
        stray, changed, unwritten = (Finding(words[at], words[at + 1] + start) for at in (0, 2, 4))
        furthest = sorted(filter(None, words[6 + REPORT_SLOTS :]), reverse=True)
        sizes = np.array([word >> 48 << 15 for word in furthest], np.uint32).view(np.float32).tolist()
        differences = [Difference(size, word % 2**48) for size, word in zip(sizes, furthest, strict=True)]
        return cls(stray, changed, unwritten, sum(words[6 : 6 + REPORT_SLOTS]) % 2**64, differences)


class DeviceKernels:
    def __init__(self, runtime: Runtime, code: bytes) -> None:
        self.runtime = runtime
        self._invokers = {kernel: runtime.invoker(_invoker_json(kernel, runtime), {"verify": code}) for kernel in _JOBS}
        # On the cpu a thread's loop strides over the whole grid's width, which stays in cache only if threads are many.
        self._most_blocks = 32 * runtime.device.compute_units if runtime.device.is_gpu else 2**20

    def launch(self, kernel: str, items: int, view: View, *job: float) -> None:
        """Queues a kernel over that many items. `job` holds the fields of its second argument."""
        blocks = min(ceil_div(items, VERIFY_THREADS), self._most_blocks)
        words = memoryview(_VIEW.pack(*view) + _JOBS[kernel].pack(*job)).cast("q")
        self._invokers[kernel].launch((), None, 0, 0, (blocks, *words))


def _invoker_json(kernel: str, runtime: Runtime) -> str:
    """A family's invoker, whose sizes are the number of blocks and then the 64-bit words of both arguments."""
    view_words = _VIEW.size // 8
    blocks, *words = ({"at": place} for place in range(1 + view_words + _JOBS[kernel].size // 8))
    args = [{"dtype": "int64", "value": part} for part in (words[:view_words], words[view_words:])]
    shape = {"grid": [blocks, 1, 1], "block": [VERIFY_THREADS, 1, 1], "lds_bytes": 0}
    return json.dumps(
        {
            "format": 3,
            "formulas": {"inputs": 1 + len(words), "steps": [], "conditions": []},
            "backend": runtime.target.backend,
            "arch": runtime.target.arch,
            "tensors": {},
            "scalars": {},
            "workspace_bytes": 0,
            "launches": [{"code": "verify", "kernel": kernel, **shape, "args": args}],
        }
    )
