"""The float64 reference for convolutions.

Every direction is a sum of the products that the definition links: x at i, y at o and w at f meet wherever
i = o * stride - pad + f * dilation. So each output is a row of one input, gathered along those links, times a row of
the other.

An infinity or a NaN reaches only the sums that it is a term of. Where it meets the zeros around the image, a NaN is
right too: PyTorch's own kernels differ in whether they multiply those.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod, sqrt

import numpy as np
from numpy.typing import NDArray

from hipfind.kernels.dtypes import DType
from hipfind.solvers.common.reference import Expected, HardData, Inputs, Reference, Selection, Values
from hipfind.solvers.conv.hard_data import hard_data
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.steps.problem import element_wise
from hipfind.solvers.steps.reference import FusedReference

Indices = NDArray[np.int64]

_FP32_ROUNDING = 2.0**-24
_TF32_ERROR = 2.0**-8
"""Cutting both factors to TF32 shrinks a product by up to 2^-9. A short sum can be off by somewhat more of its size."""
_FP16_SUBNORMALS = 2.0**-13
"""gfx90a's matrix cores read fp16 inputs below 2^-14 as zero. As in MIOpen, only a forward pass may let them."""
_MACS_PER_OPERATION = 8
"""A matrix product does about this many multiply-adds in the time that NumPy takes for one element elsewhere."""


class ConvReference(Reference):
    """Of the sums alone."""

    def __init__(self, problem: ConvProblem) -> None:
        self._problem = problem
        self._geometry = g = problem.geometry
        self._has_depth = problem.x.rank == 5
        self._terms = {
            "forward": g.c_per_group * g.taps,
            "backward_data": g.k_per_group * g.taps,
            "backward_weights": g.batch * prod(g.y.lengths[2:]),
        }[g.direction]

    def hard_data(self, random: np.random.Generator) -> Sequence[HardData]:
        return hard_data(self._problem, self._terms, self.cost)

    def cost(self, name: str, counts: tuple[int, ...]) -> int:
        g = self._geometry
        rows, columns = (counts[1], counts[0]) if g.direction == "backward_weights" else counts[:2]
        rows *= prod(counts[2:])
        return self._terms * (rows * min(columns, g.groups) + columns + rows * columns // _MACS_PER_OPERATION)

    def expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        first, second, *places = selection
        links = self._links(places if self._has_depth else [np.arange(1), *places])
        if self._geometry.direction == "backward_weights":
            sums = self._weight_sums(first, second, links, inputs)
        else:
            sums = self._data_sums(first, second, links, inputs)
        values, squares, with_padding = sums.reshape(3, *map(len, selection))
        size = np.sqrt(squares) + np.abs(values)
        spoilt = np.isnan(with_padding)
        also_right = [np.where(spoilt, np.nan, values)] if spoilt.any() else []
        return Expected(values, self._tolerance(np.where(np.isfinite(size), size, 0.0)), also_right)

    def _tolerance(self, size: Values) -> Values:
        """The error allowed where partial sums are about `size`.

        In any order of fp32 additions the roundings add up like a random walk, so they grow as the root of the number
        of terms. That refuses TF32, which is off by 3e-4 of the size, unless the problem allows it. One missing term is
        far larger still. Matrix cores cut their sums of 16-bit and TF32 products towards zero, which adds an error that
        grows linearly. In exact fp32 there is twice the room, which Winograd's transforms need.
        """
        dtype = self._geometry.x.dtype
        roundings = 16 + 6 * sqrt(self._terms)
        if self._problem.math == "tf32":
            return size * (_TF32_ERROR + (roundings + self._terms / 2) * _FP32_ROUNDING)
        may_flush = dtype == DType.FP16 and self._problem.direction == "forward"
        roundings += roundings if dtype == DType.FP32 else self._terms / 2
        return size * (roundings * _FP32_ROUNDING) + _FP16_SUBNORMALS * may_flush

    def _links(self, places: list[Indices]) -> list[Indices]:
        """Per axis, for each selected place and each term of its sum, the gathered input's place, or -1 for none."""
        g, links = self._geometry, []
        for axis, selected in enumerate(places):
            pad, stride, dilation = g.pads[axis], g.strides[axis], g.dilations[axis]
            x_length, y_length, taps = g.x.lengths[2 + axis], g.y.lengths[2 + axis], np.arange(g.filter[axis])
            if g.direction == "backward_data":
                o, rest = np.divmod(selected[:, None] + pad - taps * dilation, stride)
                links.append(np.where((rest == 0) & (o >= 0) & (o < y_length), o, -1))
                continue
            o, f = (selected[:, None], taps) if g.direction == "forward" else (np.arange(y_length), selected[:, None])
            i = o * stride - pad + f * dilation
            links.append(np.where((i >= 0) & (i < x_length), i, -1))
        return links

    def _data_sums(self, batch: Indices, channels: Indices, links: list[Indices], inputs: Inputs) -> Values:
        g = self._geometry
        forward = g.direction == "forward"
        written, summed = (g.k_per_group, g.c_per_group) if forward else (g.c_per_group, g.k_per_group)
        groups = np.unique(channels // written)
        read = (groups[:, None] * summed + np.arange(summed)).ravel()
        taps = [np.arange(length) for length in g.filter]
        data, links = self._take_linked(inputs, g.x_name if forward else g.y_name, batch, read, links)
        if forward:
            weights = self._take(inputs, g.w_name, channels, np.arange(summed), *taps)
        else:
            weights = self._take(inputs, g.w_name, read, np.arange(written), *taps)
        parts = []
        for position, group in enumerate(groups):
            mine, its_reads = channels // written == group, slice(position * summed, (position + 1) * summed)
            columns = weights[mine] if forward else weights[its_reads, channels[mine] % written].swapaxes(0, 1)
            parts.append(_sums(data[:, its_reads], links, columns))
        return np.concatenate(parts, axis=2)

    def _weight_sums(self, ks: Indices, cs: Indices, links: list[Indices], inputs: Inputs) -> Values:
        g = self._geometry
        groups, batch = np.unique(ks // g.k_per_group), np.arange(g.batch)
        x, links = self._take_linked(inputs, g.x_name, batch, (groups[:, None] * g.c_per_group + cs).ravel(), links)
        y = self._take(inputs, g.y_name, batch, ks, *map(np.arange, g.y.lengths[2:])).swapaxes(0, 1)
        parts = [
            _sums(its_x, links, y[ks // g.k_per_group == group])
            for group, its_x in zip(groups, np.split(x.swapaxes(0, 1), len(groups)), strict=True)
        ]
        return np.concatenate(parts, axis=2).swapaxes(1, 2)

    def _take_linked(
        self, inputs: Inputs, name: str, batch: Indices, channels: Indices, links: list[Indices]
    ) -> tuple[Values, list[Indices]]:
        """The places of an input that the links reach, and the links renumbered so that those to nowhere find 0."""
        reached = [np.unique(np.maximum(link, 0)) for link in links]
        data = np.pad(self._take(inputs, name, batch, channels, *reached), [(0, 0)] * 2 + [(0, 1)] * 3)
        pairs = zip(links, reached, strict=True)
        return data, [np.where(link < 0, -1, np.searchsorted(places, link)) for link, places in pairs]

    def _take(self, inputs: Inputs, name: str, *selection: Indices) -> Values:
        if self._has_depth:
            return inputs.take(name, selection)
        return inputs.take(name, selection[:2] + selection[3:])[:, :, None]


def _sums(data: Values, links: list[Indices], columns: Values) -> Values:
    """[0, p, q, place] is the sum over r and t of data[p, r, links[place, t]] * columns[q, r, t].

    [1] sums the squares of those terms, and [2] is [0] with the zeros that the links to nowhere find multiplied too.
    """
    d, h, w = links
    linked = (d[:, None, None, :, None, None], h[:, None, None, :, None], w[:, None, None, :])
    gathered = np.ascontiguousarray(np.moveaxis(data, 1, -1))[:, *linked]
    rows = gathered.reshape(len(data) * len(d) * len(h) * len(w), -1)
    weights = np.moveaxis(columns, 1, -1).reshape(len(columns), -1).T
    with_padding = rows @ weights
    sums = np.stack([with_padding, np.square(rows) @ np.square(weights), with_padding])
    if not (is_finite := np.isfinite(weights)).all():
        is_linked = ((linked[0] >= 0) & (linked[1] >= 0) & (linked[2] >= 0)).reshape(len(rows) // len(data), -1)
        finite = np.where(is_finite, weights, 0.0)
        sums[:2] = rows @ finite, np.square(rows) @ np.square(finite)
        for term, column in np.argwhere(~is_finite):
            met = np.tile(is_linked[:, term // data.shape[1]], len(data))
            sums[0, met, column] += rows[met, term] * weights[term, column]
    return sums.reshape(3, len(data), -1, len(columns)).swapaxes(2, 3)


def conv_reference(problem: ConvProblem) -> Reference:
    if not problem.is_fused:
        return ConvReference(problem)
    padding = problem.loads[len(element_wise(problem.loads)) :]
    return FusedReference(problem, ConvReference(problem.with_steps(padding, ())))


REFERENCE = conv_reference
