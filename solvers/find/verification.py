"""Deciding whether a run was right.

Outputs are compared with the reference at a selection, which is all of a small output. A pass on the device then looks
at every element for suspects: a NaN, poison, or the largest difference from the first result that passed. The
reference is asked about those elements too, so it alone ever calls a result wrong.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import numpy as np

from hipfind.kernels.errors import OutOfMemoryError
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.reference import Reference, Selection, Values
from hipfind.solvers.find.messages import Verdict
from hipfind.solvers.find.rig import Audit, Rig, rounding

REFERENCE_BUDGET = 2 * 10**7
"""Element operations for one output's reference: some tens of milliseconds."""
MOST_SELECTED = 2**16


def select(reference: Reference, name: str, lengths: tuple[int, ...], random: np.random.Generator) -> Selection:
    """As many indices per axis as the budget allows: the last, the first, their neighbours, and random ones."""

    def affordable(counts: list[int], budget: int) -> bool:
        return prod(counts) <= MOST_SELECTED and reference.cost(name, tuple(counts)) <= budget

    counts = list(lengths)
    if not affordable(counts, REFERENCE_BUDGET):
        counts = [1] * len(lengths)
        # An axis may cost nothing more once the first element is paid for.
        budget = max(REFERENCE_BUDGET, reference.cost(name, tuple(counts)) * 11 // 10)
        growing = [axis for axis, length in enumerate(lengths) if length > 1]
        while growing:
            axis = growing.pop(0)
            grown = [*counts[:axis], min(counts[axis] * 3 // 2 + 1, lengths[axis]), *counts[axis + 1 :]]
            if affordable(grown, budget):
                counts = grown
                growing += [axis] * (counts[axis] < lengths[axis])
    return tuple(_indices(length, count, random) for length, count in zip(lengths, counts, strict=True))


def _indices(length: int, count: int, random: np.random.Generator) -> np.typing.NDArray[np.int64]:
    if count == length:
        return np.arange(length, dtype=np.int64)
    edges = [length - 1, 0, length - 2, 1][: 4 if count >= 8 else 2]
    wanted = dict.fromkeys([*edges, *random.choice(length, count, replace=False).tolist()])
    return np.array(sorted(list(wanted)[:count]), np.int64)


@dataclass(frozen=True)
class Probe:
    """The right values of one output at one selection."""

    name: str
    selection: Selection
    values: Values
    rounded: Values
    """The values in the output's type, which may overflow to infinity."""
    allowed: Values
    tolerance: float

    def mismatch(self, got: Values) -> str | None:
        close = np.isfinite(self.values) & (np.abs(got - self.values) <= self.allowed)
        right = close | (got == self.rounded) | (np.isnan(got) & np.isnan(self.values))
        if right.all():
            return None
        first = tuple(np.argwhere(~right)[0])
        index = ", ".join(str(indices[at]) for indices, at in zip(self.selection, first, strict=True))
        text = (
            f"{self.name}[{index}] is {got[first]:.9g}, not {self.values[first]:.9g} within {self.allowed[first]:.3g}"
        )
        if np.isnan(got[first]):
            text += ": it was never written, or comes from memory outside the tensors"
        return text + (f" ({np.count_nonzero(~right)} of {right.size} checked are wrong)" if right.size > 1 else "")

    def error(self, got: Values) -> float:
        finite = np.isfinite(got) & np.isfinite(self.values)
        largest = np.abs(self.values[finite]).max(initial=0.0)
        return float(np.abs(got - self.values)[finite].max(initial=0.0) / (largest or 1.0))


class Verifier:
    """Judges runs on one rig. The reference is computed once, here, however many runs follow."""

    def __init__(self, rig: Rig, reference: Reference, seed: int) -> None:
        self._rig, self._reference = rig, reference
        random = np.random.default_rng(seed % 2**64)
        outputs = {name: tensor for name, (tensor, access) in rig.operands.items() if access != "in"}
        self._sampled = {
            name: self._probe(name, select(reference, name, tensor.lengths, random)) for name, tensor in outputs.items()
        }
        self._trouble_spots: list[Probe] = []
        self._baselines: dict[str, int] = {}
        self._has_baseline = False
        with suppress(OutOfMemoryError):  # the rest of the check needs no copy
            for name, tensor in outputs.items():
                if self._sampled[name].values.size < tensor.elements:
                    self._baselines[name] = rig.allocate(tensor.span_bytes)

    @np.errstate(all="ignore")
    def judge(self) -> Verdict:
        audits = self._rig.audit(self._baselines, keep=not self._has_baseline)
        if damage := next(_damage(audits), None):
            return Verdict(damage, damaged=True)
        max_error = 0.0
        for probe in (*self._sampled.values(), *self._trouble_spots):
            got = self._rig.result(probe.name, probe.selection)
            if probe is self._sampled[probe.name]:
                max_error = max(max_error, probe.error(got))
            if wrong := probe.mismatch(got):
                return Verdict(wrong, max_error)
        overturned = False
        for probe in self._suspects(audits):
            wrong = probe.mismatch(self._rig.result(probe.name, probe.selection))
            if self._has_baseline and probe.name in self._baselines:
                earlier = self._rig.result(probe.name, probe.selection, self._baselines[probe.name])
                if probe.mismatch(earlier):
                    self._trouble_spots.append(probe)
                    self._has_baseline, overturned = False, True
            if wrong:
                return Verdict(wrong, max_error, overturned=overturned)
        if overturned:
            self._rig.audit(self._baselines, keep=True)
        self._has_baseline = True
        return Verdict(None, max_error, overturned=overturned)

    def _suspects(self, audits: dict[str, Audit]) -> Iterator[Probe]:
        for name, sampled in self._sampled.items():
            audit, tensor = audits[name], self._rig.operands[name].tensor
            if audit.unwritten.elements:
                yield self._probe(name, _element_at(tensor, audit.unwritten.last_offset))
            if audit.difference > sampled.tolerance:
                yield self._probe(name, _element_at(tensor, audit.difference_offset))

    @np.errstate(all="ignore")
    def _probe(self, name: str, selection: Selection) -> Probe:
        expected = self._reference.expected(name, selection, self._rig)
        dtype = self._rig.operands[name].tensor.dtype
        values = np.asarray(expected.values, np.float64).reshape([len(indices) for indices in selection])
        allowed = expected.tolerance + rounding(dtype) * np.abs(values)
        rounded = values
        if rounding(dtype):
            allowed = allowed + float(np.ones(1, f"u{dtype.size}").view(dtype.numpy)[0])  # the least subnormal
            rounded = values.astype(dtype.numpy).astype(np.float64)
        tolerance = np.broadcast_to(expected.tolerance, values.shape)
        return Probe(name, selection, values, rounded, allowed, tolerance[np.isfinite(tolerance)].max(initial=0.0))


def _damage(audits: dict[str, Audit]) -> Iterator[str]:
    for name, audit in audits.items():
        if audit.stray.elements:
            yield "it wrote outside {}: {} elements, the last at offset {}".format(name, *audit.stray)
        if audit.changed.elements:
            yield "it changed the input {}: {} elements, the last at offset {}".format(name, *audit.changed)


def _element_at(tensor: Tensor, offset: int) -> Selection:
    index = [0] * tensor.rank
    for axis in sorted(range(tensor.rank), key=lambda axis: -tensor.strides[axis]):
        if tensor.lengths[axis] > 1:
            index[axis], offset = divmod(offset, tensor.strides[axis])
    return tuple(np.array([at], np.int64) for at in index)
