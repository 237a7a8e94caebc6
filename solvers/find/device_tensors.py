"""A problem's tensors and a workspace on the device, between guard bands: filling, inspecting and reading them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipfind.kernels.device import Device
from hipfind.solvers.common.reference import Selection, Values
from hipfind.solvers.find.device_kernels import POISON, REPORT_WORDS, Audit, DeviceKernels, View, rounding
from hipfind.solvers.plan import ceil_div, round_up
from hipfind.solvers.problem import Problem

GUARD_BYTES = 16 * 1024
WORKSPACE = "the workspace"
_BASE_ALIGNMENT = 256
_GATHER_ELEMENTS = 2**21
_MOST_AUDITS = 2048
_MOST_COPY_BYTES = 128 * 2**20
"""A larger copy of an output lies in the host's memory. It is read once in a trial, and a job may need the GPU's."""
_LEAST_SWEEP_BYTES = 256 * 2**20
"""Reading this much gives the host time to queue all of an invoker's launches, so that few samples are taken twice."""


def sweep_bytes(device: Device) -> int:
    """How much memory is read before each timed run, to empty the caches. AMD's GPUs have a large one behind L2."""
    behind_l2_bytes = _LEAST_SWEEP_BYTES if device.target.backend == "hip" else 0
    return max(behind_l2_bytes, 2 * device.l2_bytes, 16) if device.is_gpu else 16


def sweeps(device: Device) -> int:
    """How often it is read."""
    return min(ceil_div(_LEAST_SWEEP_BYTES, sweep_bytes(device)), 4) if device.is_gpu else 1


class DeviceTensors:
    """Whoever makes one must `open` it, and `close` it even if that fails."""

    def __init__(self, kernels: DeviceKernels, problem: Problem) -> None:
        self.runtime = kernels.runtime
        self.operands = dict(problem.operands)
        self.outputs = {name: tensor for name, (tensor, access) in self.operands.items() if access != "in"}
        self.views: dict[str, View] = {}
        """The tensors as `load` last made them."""
        self._kernels = kernels
        self._owned: list[int] = []
        self._owned_on_host: list[int] = []
        self._bases: dict[str, int] = {}
        self._audit_starts: list[int] = []
        self._workspace_base = self._workspace_capacity = self._workspace_bytes = 0
        self._workspace_filler = POISON

    def open(self) -> None:
        self._arena_bytes = 0
        for name, (tensor, _) in self.operands.items():
            self._bases[name] = self._arena_bytes + GUARD_BYTES
            self._arena_bytes += round_up(tensor.span_bytes, _BASE_ALIGNMENT) + _BASE_ALIGNMENT + 2 * GUARD_BYTES
        self._arena = self.allocate(self._arena_bytes)
        self._reports = self.allocate(8 * REPORT_WORDS * _MOST_AUDITS)
        self.runtime.fill(self._reports, 0, 8 * REPORT_WORDS * _MOST_AUDITS)
        self._offsets = self.allocate(8 * (_GATHER_ELEMENTS + 1))
        self._gathered = self.allocate(8 * _GATHER_ELEMENTS)

    @cached_property
    def _zeros(self) -> int:
        """What is read to empty the caches. A problem that is only verified never needs it."""
        address = self.allocate(size_bytes := sweep_bytes(self.runtime.device))
        self.runtime.fill(address, 0, size_bytes)
        return address

    def close(self) -> None:
        self.runtime.synchronize()
        while self._owned:
            self.runtime.free(self._owned.pop())
        while self._owned_on_host:
            self.runtime.free_on_host(self._owned_on_host.pop())

    def allocate(self, size_bytes: int) -> int:
        """Memory that `close` gives back."""
        self._owned.append(self.runtime.allocate(size_bytes))
        return self._owned[-1]

    def allocate_copy(self, name: str) -> int:
        """Room for a copy of that output, which `close` gives back."""
        if (size_bytes := self.outputs[name].span_bytes) <= _MOST_COPY_BYTES:
            return self.allocate(size_bytes)
        self._owned_on_host.append(self.runtime.allocate_on_host(size_bytes))
        return self._owned_on_host[-1]

    def free(self, address: int) -> None:
        self._owned.remove(address)
        self.runtime.free(address)

    def copy(self, array: NDArray[Any]) -> int:
        """The address of a contiguous array's copy on the device."""
        address = self.allocate(array.nbytes)
        self.runtime.upload(address, array)
        return address

    @property
    def addresses(self) -> dict[str, int]:
        return {name: view.address for name, view in self.views.items()}

    @property
    def workspace(self) -> int:
        return self._workspace_base + GUARD_BYTES

    def load(self, views: Mapping[str, View], filler: int = POISON, alignments: Mapping[str, int] = {}) -> None:
        """Makes the inputs, and sets every other byte to `filler`.

        A tensor that has an entry in `alignments` gets an address with just that alignment.
        """
        self.runtime.fill(self._arena, filler, self._arena_bytes)
        for name, (_, access) in self.operands.items():
            address = self._arena + self._bases[name] + alignments.get(name, 0) % _BASE_ALIGNMENT
            self.views[name] = views[name]._replace(address=address, filler=filler)
            if access != "out":
                self._make(name)

    def fill_workspace(self, size_bytes: int, filler: int = POISON) -> None:
        guarded_bytes = size_bytes + 2 * GUARD_BYTES
        if guarded_bytes > self._workspace_capacity:
            if self._workspace_capacity:
                self._workspace_capacity = 0
                self.free(self._workspace_base)
            self._workspace_base, self._workspace_capacity = self.allocate(guarded_bytes), guarded_bytes
        self._workspace_bytes, self._workspace_filler = size_bytes, filler
        self.runtime.fill(self._workspace_base, filler, guarded_bytes)

    def make_cold(self) -> None:
        """Undoes what a run wrote, so that the next must do all its work, and empties the caches."""
        for name, tensor in self.outputs.items():
            if self.operands[name].access == "inout":
                self._make(name)
            else:
                self.runtime.fill(self.views[name].address, self.views[name].filler, tensor.span_bytes)
        if self._workspace_bytes:
            self.runtime.fill(self.workspace, self._workspace_filler, self._workspace_bytes)
        words = sweep_bytes(self.runtime.device) // 16
        for _ in range(sweeps(self.runtime.device)):
            self._kernels.launch("sweep", words, View(self._zeros), words)

    def audit(self, agreed: Mapping[str, int] = {}, keep: bool = False) -> dict[str, Audit]:
        """Inspects every tensor with its guard bands, and those of the workspace.

        An output is compared with its copy at the address in `agreed`, or with `keep` is copied there.
        """
        for name, view in self.views.items():
            self._queue_audit(name, GUARD_BYTES // view.size, agreed.get(name, 0), keep)
        for start in (self._workspace_bytes, -GUARD_BYTES):  # each band is the two guards of an empty tensor of bytes
            empty = View(self.workspace + start + GUARD_BYTES // 2, filler=self._workspace_filler)
            self._kernels.launch("audit", GUARD_BYTES, empty, GUARD_BYTES // 2, 1, 0, 0, self._report(start), 0.0)
        *tensors, after, before = self._read_audits()
        return dict(zip(self.views, tensors, strict=True)) | {WORKSPACE: after if after.stray.elements else before}

    def queue_output_audit(self, agreed: Mapping[str, int]) -> None:
        """Inspects the outputs alone, and does not wait."""
        for name in self.outputs:
            self._queue_audit(name, 0, agreed.get(name, 0), keep=False)

    def output_audits(self) -> list[dict[str, Audit]]:
        """What each `queue_output_audit` since the last call saw."""
        audits, count = self._read_audits(), len(self.outputs)
        return [dict(zip(self.outputs, audits[at : at + count], strict=True)) for at in range(0, len(audits), count)]

    def read(self, name: str, selection: Selection, address: int | None = None) -> Values:
        """What a tensor holds now, or what a copy of it at `address` does."""
        view = self.views[name]
        return self.gather(name, view._replace(address=address or view.address), selection, as_made=False)

    def gather(self, name: str, view: View, selection: Selection, as_made: bool) -> Values:
        """With `as_made`, the values that the view stands for, which need not be in memory.

        The axes are folded into rows and columns, so that few offsets are uploaded for many elements.
        """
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
                self._kernels.launch("gather", part.size, view, self._offsets, *part.shape, as_made, self._gathered)
                self.runtime.download(self._gathered, part)
        return values.reshape(shape)

    def _make(self, name: str) -> None:
        self._kernels.launch("fill", self.views[name].span, self.views[name], 0)

    def _queue_audit(self, name: str, guard: int, agreed: int, keep: bool) -> None:
        view, (tensor, access) = self.views[name], self.operands[name]
        job = guard, access == "in", agreed, keep, self._report(-guard), rounding(tensor.dtype)
        self._kernels.launch("audit", view.span + 2 * guard, view, *job)

    def _report(self, start: int) -> int:
        """The address of an empty report, for a pass that begins at the offset `start`."""
        assert len(self._audit_starts) < _MOST_AUDITS
        self._audit_starts.append(start)
        return self._reports + 8 * REPORT_WORDS * (len(self._audit_starts) - 1)

    def _read_audits(self) -> list[Audit]:
        starts, self._audit_starts = self._audit_starts, []
        reports = np.empty((len(starts), REPORT_WORDS), np.uint64)
        if starts:
            self.runtime.download(self._reports, reports)
            self.runtime.fill(self._reports, 0, reports.nbytes)
        return [Audit.read(row, start) for row, start in zip(reports.tolist(), starts, strict=True)]


def _offsets(steps: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    return reduce(lambda outer, inner: np.add.outer(outer, inner).ravel(), steps, np.zeros(1, np.int64))
