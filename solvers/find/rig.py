"""A problem's tensors on the device, between guard bands, with the kernels that fill and inspect them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfind.kernels.backends.base import Runtime
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import ConstantArg, Invoker, Launch
from hipfind.kernels.launch import LoadedInvoker
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.reference import Reference, Selection, Values
from hipfind.solvers.find.messages import VERIFY_THREADS
from hipfind.solvers.plan import ceil_div, integers, round_up
from hipfind.solvers.problem import Problem

GUARD_BYTES = 16 * 1024
WORKSPACE = "the workspace"
_POISON = 0xFF
_GATHER_ELEMENTS = 2**21
_LEAST_SWEEP_BYTES = 256 * 2**20
"""Reading this much gives the host time to queue all of an invoker's launches, so that few samples are taken twice."""
_FRACTION_BITS = {DType.FP16: 10, DType.BF16: 7, DType.FP32: 23, DType.FP64: 52}
_FLOAT_KINDS = tuple(_FRACTION_BITS)
"""In the order of the kernels' `Kind`, where signed and unsigned integers follow."""
_REPORT_WORDS = 8


class Finding(NamedTuple):
    elements: int
    last_offset: int


@dataclass(frozen=True)
class Audit:
    """What a pass over a whole tensor and its guard bands saw."""

    stray: Finding
    """Writes to a guard band or a gap."""
    changed: Finding
    unwritten: Finding
    """Elements that are NaN or still poison."""
    difference: float
    """The largest difference from the baseline, beyond what rounding explains."""
    difference_offset: int


def rounding(dtype: DType) -> float:
    """The relative size of a unit in the last place. 0 for integers."""
    return 2.0 ** -_FRACTION_BITS[dtype] if dtype in _FRACTION_BITS else 0.0


def _real(value: float) -> ConstantArg:
    return ConstantArg(dtype=DType.FP64, value=float(value))


def _words(*values: int) -> ConstantArg:
    return integers(DType.INT64, *values)


class Rig:
    """It is the reference's `Inputs` too. Whoever makes one must `open` it, and `close` it even if that fails."""

    def __init__(self, runtime: Runtime, kernels: object, problem: Problem) -> None:
        self.runtime = runtime
        self.operands = dict(problem.operands)
        self.scalars = problem.scalars
        self.addresses: dict[str, int] = {}
        self._kernels = kernels
        self._device = runtime.device
        self._owned: list[int] = []
        self._views: dict[str, tuple[ConstantArg, ...]] = {}
        self._fills: dict[str, Callable[[], None]] = {}
        self._workspace_base = self._workspace_capacity = self._workspace_bytes = 0

    def open(self, reference: Reference, seed: int) -> None:
        sizes = [round_up(tensor.span_bytes, 256) + 2 * GUARD_BYTES for tensor, _ in self.operands.values()]
        self._arena_bytes = sum(sizes)
        self._arena = start = self.allocate(self._arena_bytes)
        for (name, (tensor, access)), size in zip(self.operands.items(), sizes, strict=True):
            self.addresses[name] = start + GUARD_BYTES
            start += size
            self._views[name] = self._view(name, tensor, None if access == "out" else reference, seed)
            if access != "out":
                self._fills[name] = self._prepare("fill", tensor.span, *self._views[name])
        self._report = self.allocate(8 * _REPORT_WORDS * (len(self.operands) + 2))
        self._offsets = self.allocate(8 * (_GATHER_ELEMENTS + 1))
        self._gathered = self.allocate(8 * _GATHER_ELEMENTS)
        sweep_bytes = max(_LEAST_SWEEP_BYTES, 2 * self._device.l2_bytes) if self._device.is_gpu else GUARD_BYTES
        zeros = self.allocate(sweep_bytes)
        self.runtime.fill(zeros, 0, sweep_bytes)
        self._sweep = self._prepare("sweep", sweep_bytes // 16, _words(zeros, sweep_bytes // 16))

    def close(self) -> None:
        self.runtime.synchronize()
        while self._owned:
            self.runtime.free(self._owned.pop())

    def allocate(self, size_bytes: int) -> int:
        self._owned.append(self.runtime.allocate(size_bytes))
        return self._owned[-1]

    @property
    def workspace(self) -> int:
        return self._workspace_base + GUARD_BYTES

    def reset(self, workspace_bytes: int) -> None:
        """Poisons everything and makes the inputs anew."""
        guarded_bytes = workspace_bytes + 2 * GUARD_BYTES
        if guarded_bytes > self._workspace_capacity:
            if self._workspace_capacity:
                self._owned.remove(self._workspace_base)
                self.runtime.free(self._workspace_base)
                self._workspace_capacity = 0
            self._workspace_base, self._workspace_capacity = self.allocate(guarded_bytes), guarded_bytes
        self._workspace_bytes = workspace_bytes
        self.runtime.fill(self._workspace_base, _POISON, guarded_bytes)
        self.runtime.fill(self._arena, _POISON, self._arena_bytes)
        for fill in self._fills.values():
            fill()

    def make_cold(self) -> None:
        """Restores the tensors that a run both reads and writes, and empties the caches."""
        for name, (_, access) in self.operands.items():
            if access == "inout":
                self._fills[name]()
        self._sweep()

    def audit(self, baselines: dict[str, int], keep: bool) -> dict[str, Audit]:
        """Inspects every tensor and the workspace's guard bands. With `keep`, outputs are copied to their baselines."""
        reports = np.empty((len(self.operands) + 2, _REPORT_WORDS), np.uint64)
        slots = iter(range(self._report, self._report + reports.nbytes, 8 * _REPORT_WORDS))
        self.runtime.fill(self._report, 0, reports.nbytes)
        starts = []
        for name, (tensor, access) in self.operands.items():
            guard = GUARD_BYTES // tensor.dtype.size
            job = _words(guard, int(access == "in"), baselines.get(name, 0), int(keep), next(slots))
            self._prepare("audit", tensor.span + 2 * guard, *self._views[name], job, _real(rounding(tensor.dtype)))()
            starts.append(-guard)
        for start in (self._workspace_bytes, -GUARD_BYTES):  # each band is the two guards of an empty tensor of bytes
            empty = _words(self.workspace + start + GUARD_BYTES // 2, len(_FLOAT_KINDS), 1, 0, 0, 0, 0, 0)
            job = _words(GUARD_BYTES // 2, 1, 0, 0, next(slots))
            self._prepare("audit", GUARD_BYTES, empty, _real(0), _real(0), job, _real(0))()
            starts.append(start)
        self.runtime.download(self._report, reports)
        *tensors, after, before = (_audit(row, start) for row, start in zip(reports.tolist(), starts, strict=True))
        return dict(zip(self.operands, tensors, strict=True)) | {WORKSPACE: after if after.stray.elements else before}

    def take(self, name: str, selection: Selection) -> Values:
        return self._gather(name, self._views[name], selection, as_made=True)

    def result(self, name: str, selection: Selection, address: int | None = None) -> Values:
        """What an output holds now, or what a copy of it at `address` does."""
        view, *bounds = self._views[name]
        assert isinstance(view.value, tuple)
        moved = _words(address or self.addresses[name], *view.value[1:])
        return self._gather(name, (moved, *bounds), selection, as_made=False)

    def _gather(self, name: str, view: tuple[ConstantArg, ...], selection: Selection, as_made: bool) -> Values:
        """The axes are folded into rows and columns, so that few offsets are uploaded for many elements."""
        tensor = self.operands[name].tensor
        axes = [np.asarray(indices, np.int64).ravel() for indices in selection]
        for indices, length in zip(axes, tensor.lengths, strict=True):
            if indices.size and not 0 <= indices.min() <= indices.max() < length:
                raise IndexError(f"a selection of {name} lies outside its lengths {tensor.lengths}")
        shape = [indices.size for indices in axes]
        if 0 in shape:
            return np.empty(shape)
        steps = [indices * stride for indices, stride in zip(axes, tensor.strides, strict=True)]
        split = min(range(len(shape) + 1), key=lambda axis: prod(shape[:axis]) + prod(shape[axis:]))
        rows, columns = _offsets(steps[:split]), _offsets(steps[split:])
        values = np.empty((rows.size, columns.size))
        width = min(columns.size, _GATHER_ELEMENTS)
        height = _GATHER_ELEMENTS // width
        for top in range(0, rows.size, height):
            for left in range(0, columns.size, width):
                part = values[top : top + height, left : left + width]
                offsets = np.concatenate([rows[top : top + height], columns[left : left + width]])
                self.runtime.upload(self._offsets, offsets)
                job = _words(self._offsets, *part.shape, int(as_made), self._gathered)
                self._prepare("gather", part.size, *view, job)()
                self.runtime.download(self._gathered, part)
        return values.reshape(shape)

    def _view(self, name: str, tensor: Tensor, source: Reference | None, seed: int) -> tuple[ConstantArg, ...]:
        """The first three arguments of the kernels: a View, and the bounds of its random values."""
        table, table_strides = 0, [0] * tensor.rank
        if source and (contents := source.contents(name)) is not None:
            values = np.array(contents, np.float64, order="C", ndmin=1)
            table = self._copy(values)
            table_strides = [stride // 8 for stride in np.broadcast_to(values, tensor.lengths).strides]
        axes = sorted(zip(tensor.strides, tensor.lengths, table_strides, strict=True), reverse=True)
        axes = [(stride, length, step) for stride, length, step in axes if stride and length > 1]
        # Elements that overlap cannot be told from gaps, so the whole span of such an input is filled.
        if not table and (tensor.span == tensor.elements or tensor.overlaps):
            axes = []
        if tensor.dtype in _FLOAT_KINDS:
            kind = _FLOAT_KINDS.index(tensor.dtype)
        else:
            kind = len(_FLOAT_KINDS) + (tensor.dtype.numpy.kind != "i")
        stream = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])
        layout = (self._copy(np.array(axes, np.int64)) if axes else 0, len(axes))
        view = _words(self.addresses[name], kind, tensor.dtype.size, tensor.span, *layout, table, stream)
        bounds = source.distribution(name) if source else None
        return view, _real(bounds.low if bounds else 0), _real(bounds.high if bounds else 0)

    def _copy(self, array: NDArray[Any]) -> int:
        address = self.allocate(array.nbytes)
        self.runtime.upload(address, array)
        return address

    def _prepare(self, kernel: str, items: int, *args: ConstantArg) -> Callable[[], None]:
        # On the cpu a thread's loop strides over the whole grid's width, which stays in cache only if threads are many.
        most_blocks = 32 * self._device.compute_units if self._device.is_gpu else 2**20
        grid = (min(ceil_div(items, VERIFY_THREADS), most_blocks), 1, 1)
        launch = Launch(code="", kernel=kernel, grid=grid, block=(VERIFY_THREADS, 1, 1), lds_bytes=0, args=args)
        target = self._device.target
        invoker = Invoker(
            backend=target.backend, arch=target.arch, tensors={}, scalars={}, workspace_bytes=0, launches=(launch,)
        )
        loaded = LoadedInvoker(self.runtime, invoker, {"": self._kernels})
        return lambda: loaded({})


def _offsets(steps: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    return reduce(lambda outer, inner: np.add.outer(outer, inner).ravel(), steps, np.zeros(1, np.int64))


def _audit(words: list[int], start: int) -> Audit:
    stray, changed, unwritten = (Finding(words[at], words[at + 1] + start) for at in (0, 2, 4))
    difference = float(np.uint32(words[6] >> 48 << 15).view(np.float32))
    return Audit(stray, changed, unwritten, difference, words[6] % 2**48)
