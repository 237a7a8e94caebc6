"""One set of inputs for a problem, with the right outputs for it at the elements that are compared."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from math import prod

import numpy as np

from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.reference import HardData, Inputs, Placed, Reference, Selection, Values, spread_indices
from hipfind.solvers.find.device_kernels import View, kind, rounding
from hipfind.solvers.find.device_tensors import DeviceTensors

REFERENCE_BUDGET = 2 * 10**7
"""Element operations for one output's reference: some tens of milliseconds."""
MOST_SELECTED = 2**16


def select(
    reference: Reference, name: str, lengths: tuple[int, ...], random: np.random.Generator, share: float = 1.0
) -> Selection:
    """As many indices per axis as that share of the budget allows."""

    def affordable(counts: list[int], budget: float) -> bool:
        return prod(counts) <= share * MOST_SELECTED and reference.cost(name, tuple(counts)) <= budget

    counts = list(lengths)
    if not affordable(counts, share * REFERENCE_BUDGET):
        counts = [1] * len(lengths)
        # An axis may cost nothing more once the first element is paid for.
        budget = max(share * REFERENCE_BUDGET, 1.1 * reference.cost(name, tuple(counts)))
        growing = [axis for axis, length in enumerate(lengths) if length > 1]
        while growing:
            axis = growing.pop(0)
            grown = [*counts[:axis], min(counts[axis] * 3 // 2 + 1, lengths[axis]), *counts[axis + 1 :]]
            if affordable(grown, budget):
                counts = grown
                growing += [axis] * (counts[axis] < lengths[axis])
    return tuple(spread_indices(length, count, random) for length, count in zip(lengths, counts, strict=True))


@dataclass(frozen=True)
class Probe:
    """The right values of one output at one selection."""

    name: str
    selection: Selection
    values: Values
    exact: Sequence[Values]
    """What is right with no tolerance: the values in the output's type, which may overflow, and their alternatives."""
    allowed: Values
    tolerance: float
    """The most that any element may be off, before rounding to the output's type."""

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, reference: Reference, inputs: Inputs, name: str, tensor: Tensor, selection: Selection) -> Probe:
        expected, dtype = reference.expected(name, selection, inputs), tensor.dtype
        values = np.asarray(expected.values, np.float64).reshape([len(indices) for indices in selection])
        allowed = expected.tolerance + rounding(dtype) * np.abs(values)
        rounded = values
        if rounding(dtype):
            allowed = allowed + float(np.ones(1, f"u{dtype.size}").view(dtype.numpy)[0])  # the least subnormal
            rounded = values.astype(dtype.numpy).astype(np.float64)
        tolerance = np.broadcast_to(expected.tolerance, values.shape)
        exact = [rounded, *(np.reshape(other, values.shape) for other in expected.also_right)]
        return cls(name, selection, values, exact, allowed, tolerance[np.isfinite(tolerance)].max(initial=0.0))

    @np.errstate(all="ignore")
    def mismatch(self, got: Values) -> str | None:
        """Names the first wrong element, if there is one."""
        right = np.isfinite(self.values) & np.isfinite(got) & (np.abs(got - self.values) <= self.allowed)
        for values in self.exact:
            right |= (got == values) | (np.isnan(got) & np.isnan(values))
        if right.all():
            return None
        first = tuple(np.argwhere(~right)[0])
        index = ", ".join(str(indices[at]) for indices, at in zip(self.selection, first, strict=True))
        text = f"{self.name}[{index}] is {got[first]:.9g}, not {self.values[first]:.9g}"
        if np.isfinite(self.values[first]):
            text += f" within {self.allowed[first]:.3g}"
        if np.isnan(got[first]):
            text += ": it was never written, or comes from values that it does not depend on"
        return text + (f" ({np.count_nonzero(~right)} of {right.size} checked are wrong)" if right.size > 1 else "")

    @np.errstate(all="ignore")
    def error(self, got: Values) -> float:
        """The largest error, over the largest magnitude."""
        finite = np.isfinite(got) & np.isfinite(self.values)
        return float(np.abs(got - self.values)[finite].max(initial=0.0) / (self.largest or 1.0))

    @property
    def largest(self) -> float:
        return float(np.abs(self.values[np.isfinite(self.values)]).max(initial=0.0))


def plain_views(tensors: DeviceTensors, reference: Reference, seed: int) -> dict[str, View]:
    """The operation's ordinary random inputs. The views have no address yet."""
    views = {}
    for name, (tensor, access) in tensors.operands.items():
        table, table_strides = 0, [0] * tensor.rank
        if access != "out" and (contents := reference.contents(name)) is not None:
            values = np.array(contents, np.float64, order="C", ndmin=1)
            table = tensors.copy(values)
            table_strides = [stride // 8 for stride in np.broadcast_to(values, tensor.lengths).strides]
        axes = sorted(zip(tensor.strides, tensor.lengths, table_strides, strict=True), reverse=True)
        axes = [(stride, length, step) for stride, length, step in axes if stride and length > 1]
        # Elements that overlap cannot be told from gaps, so the whole span of such an input is filled.
        if not table and (tensor.span == tensor.elements or tensor.overlaps):
            axes = []
        layout = tensors.copy(np.array(axes, np.int64)) if axes else 0, len(axes)
        view = View(0, kind(tensor.dtype), tensor.dtype.size, tensor.span, *layout, table=table, seed=_hash(seed, name))
        views[name] = view if access == "out" else view._replace(**asdict(reference.distribution(name)))
    return views


def hard_views(tensors: DeviceTensors, plain: Mapping[str, View], data: HardData, number: int) -> dict[str, View]:
    """`number` gives each set of hard data random values of its own."""
    views = {name: view._replace(seed=_hash(view.seed, number)) for name, view in plain.items()}
    for name, distribution in data.distributions.items():
        if name in views:
            views[name] = views[name]._replace(table=0, **asdict(distribution))
    for name, placed in data.placed.items():
        pairs = _by_offset(placed, tensors.operands[name].tensor)
        views[name] = views[name]._replace(placed=tensors.copy(pairs), placed_count=len(pairs))
    return views


class DataSet:
    """It is the reference's `Inputs` too. The reference is computed once, here, however many runs follow.

    Only the probes of outputs that follow others are made anew for each run, by `follow_outputs`.
    """

    def __init__(
        self,
        tensors: DeviceTensors,
        reference: Reference,
        views: Mapping[str, View],
        scalars: Mapping[str, float],
        selections: Mapping[str, Selection],
    ) -> None:
        self.views, self.scalars = views, scalars
        self._tensors, self._reference = tensors, reference
        self._elements: dict[tuple[str, int], Probe] = {}
        self._selections = selections
        self.followers = [name for name in tensors.outputs if reference.follows_outputs(name)]
        self.probes = {name: self._probe(name) for name in tensors.outputs if name not in self.followers}

    def _probe(self, name: str) -> Probe:
        return Probe.of(self._reference, self, name, self._tensors.outputs[name], self._selections[name])

    def follow_outputs(self) -> None:
        self.probes |= {name: self._probe(name) for name in self.followers}
        self._elements = {key: probe for key, probe in self._elements.items() if key[0] not in self.followers}

    def take(self, name: str, selection: Selection) -> Values:
        if self._tensors.operands[name].access == "out":
            return self._tensors.read(name, selection)
        return self._tensors.gather(name, self.views[name], selection, as_made=True)

    def is_sampled(self, name: str) -> bool:
        """Whether the output's probe leaves some of its elements out."""
        return prod(map(len, self._selections[name])) < self._tensors.outputs[name].elements

    def element(self, name: str, offset: int) -> Probe:
        """The probe for the one element of an output at that offset."""
        if (name, offset) not in self._elements:
            tensor = self._tensors.outputs[name]
            self._elements[name, offset] = Probe.of(self._reference, self, name, tensor, _element_at(tensor, offset))
        return self._elements[name, offset]


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:7])


def _by_offset(placed: Placed, tensor: Tensor) -> np.typing.NDArray[np.int64]:
    """The kernels' `Placed` structs."""
    offsets = placed.indices @ np.array(tensor.strides, np.int64)
    order = np.argsort(offsets)
    return np.stack([offsets[order], np.asarray(placed.values, np.float64)[order].view(np.int64)], axis=1)


def _element_at(tensor: Tensor, offset: int) -> Selection:
    index = [0] * tensor.rank
    for axis in sorted(range(tensor.rank), key=lambda axis: -tensor.strides[axis]):
        if tensor.lengths[axis] > 1:
            index[axis], offset = divmod(offset, tensor.strides[axis])
    return tuple(np.array([at], np.int64) for at in index)
