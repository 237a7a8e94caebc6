"""Winograd's minimal filtering for fp32: a 3x3 filter costs a quarter of the multiplies.

Each tensor is cut into windows, and each window transformed to 6x6 points. There the convolution is one product per
point, which implicit GEMM runs as a grouped 1x1 convolution. Depth is not transformed, and stays with that product.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from itertools import chain, product
from math import gcd, prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Arg
from hipfind.kernels.tensor import Tensor
from hipfind.solvers import roofline
from hipfind.solvers.common.wrapper import Wrapper, redirected
from hipfind.solvers.conv.gemm_view import Operands
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import Plan, Step, Workspace, ceil_div, divisor, index_type, integers, tensor_arg
from hipfind.solvers.solver import Config, Solver
from hipfind.solvers.steps import ELEMENT_WISE_STORES
from hipfind.solvers.steps.arguments import epilogue_args, epilogue_params

_FILE = SOURCE_ROOT / "conv" / "winograd.hip"
_THREADS = 128
_POINTS = (0.0, 0.75, -0.75, 1.5, -1.5)
"""With infinity. They give a third of the rounding error of the usual 0, 1, -1, 2 and -2.

Two more would halve the multiplies of a 5x5 filter, but with 3.5 times the error, which verification refuses.
"""
_LEAST_CHANNELS = 16
_MOST_WINDOWS = 2**31 - 2**16

Part = Literal["image", "filter", "result"]
"""The image has overlapping windows. In backward data it is y, and else x."""
_PARTS: tuple[Part, ...] = ("image", "filter", "result")


class ConvWinograd(Wrapper[ConvProblem]):
    """Winograd's transform around an implicit GEMM, which saves multiplies on small fp32 filters."""

    def __init__(self, id: str, solver: Solver[ConvProblem], listed: int) -> None:
        super().__init__(id, solver, _FILE, listed)
        self.steps = ELEMENT_WISE_STORES

    def computes(self, problem: ConvProblem) -> bool:
        return problem.step_kinds <= self.steps

    def stands_by(self, version: int, problem: ConvProblem, device: Device) -> bool:
        """Version 1 spread outliers."""
        return version == self.version

    def _inner(self, problem: ConvProblem) -> ConvProblem:
        return _view(problem.geometry).inner

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        g = problem.geometry
        if problem.dtype != DType.FP32:
            return "its transforms would lose too much in a 16-bit type"
        if g.strides[1:] + g.dilations[1:] != (1, 1, 1, 1):
            return "it takes no stride and no dilation in height or width"
        if not 1 < max(g.filter[1:]) <= len(_POINTS):
            return f"its filters are larger than 1x1 and at most {len(_POINTS)} high and wide"
        if min(g.c_per_group, g.k_per_group) < _LEAST_CHANNELS:
            return f"with under {_LEAST_CHANNELS} channels per group the transforms cost more than they save"
        # An output that sums few of the filter's taps would still get the rounding errors of them all.
        view = _view(g)
        sides = zip(g.filter[1:], view.pads, view.tensors["image"].lengths[3:], strict=True)
        if any(2 * pad > taps or length < taps for taps, pad, length in sides):
            return "it would lose too much where most of the filter lies on padding"
        if max(planes.elements for planes in view.planes.values()) // view.points > _MOST_WINDOWS:
            return "its windows cannot be counted in 31 bits"
        return super().reject(problem, device)

    def estimate_us(self, problem: ConvProblem, device: Device, config: Config) -> float:
        inner = self._inner(problem)
        transforms_us = 3 * roofline.LAUNCH_US + roofline.memory_us(device, problem.moved_bytes + inner.moved_bytes)
        return self._solver.estimate_us(inner, device, config) + transforms_us

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        view = _view(problem.geometry)
        inner = self._solver.plan(view.inner, device, config)
        workspace = Workspace()
        workspace.take(inner.workspace_bytes)
        places = {part: workspace.take(planes.span_bytes) for part, planes in view.planes.items()}
        inner_names = _names(view.inner.geometry)
        inputs = {
            part: view.transform(part, place, problem.bare) for part, place in places.items() if part != view.written
        }
        if "filter" in inputs:
            inputs["filter"] = inputs["filter"].preparing(places["filter"], view.planes["filter"].span_bytes)
        steps = [
            *inputs.values(),
            *redirected(inner.steps, {inner_names[part]: place for part, place in places.items()}),
            view.transform(view.written, places[view.written], problem),
        ]
        return replace(inner, steps=steps, workspace_bytes=workspace.size_bytes)


def _names(g: Geometry) -> dict[Part, str]:
    operands = Operands.of(g)
    return {"image": operands.image_name, "filter": g.w_name, "result": operands.result_name}


@lru_cache
def _matrices(taps: int) -> dict[Part, NDArray[np.float64]]:
    """From each part's window to the points, along one axis. The transpose leads back to the part that is written."""
    if taps == 1:
        return dict.fromkeys(_PARTS, np.ones((1, 1)))
    points = len(_POINTS) + 1

    def values_of(terms: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    # Scaled so, the image's matrix holds short binary fractions, which rounding makes exact.
    scales = np.array([[prod(point - other for other in _POINTS if other != point)] for point in _POINTS] + [[1.0]])
    image = np.round(np.linalg.inv(values_of(points)).T * scales * 2**20) / 2**20
    return {"image": image, "filter": values_of(taps) / scales, "result": values_of(points + 1 - taps)}


class _WinogradView:
    def __init__(self, g: Geometry) -> None:
        self.geometry, self.backward, operands = g, g.direction == "backward_data", Operands.of(g)
        self.written: Part = "filter" if g.direction == "backward_weights" else "result"
        self.tensors = dict(zip(_PARTS, (operands.image_tensor, g.w, operands.result_tensor), strict=True))
        self.points = prod(len(_matrices(taps)["image"]) for taps in g.filter[1:])
        sides = zip(g.filter[1:], g.pads[1:], strict=True)
        self.pads = [taps - 1 - pad if self.backward else pad for taps, pad in sides]
        """Of the image, down and across."""
        self.steps = [_matrices(taps)["result"].shape[1] for taps in g.filter[1:]]
        """From one window to the next, down and across."""
        down, across = map(ceil_div, operands.result_tensor.lengths[3:], self.steps)
        counts = product(range(down, down + 4), range(across, across + 4))
        self.windows = min((pair for pair in counts if g.batch * prod(pair) % 4 == 0), key=prod)
        """Down and across, with empty ones added where that lets the product use 16-byte accesses."""

        self.planes = {part: self._planes_of(part) for part in _PARTS}
        image, w, result = self.planes.values()
        x, y = (result, image) if self.backward else (image, result)
        along_depth = (g.pads[0], 0, 0), (g.strides[0], 1, 1), (g.dilations[0], 1, 1)
        self.inner = ConvProblem(g.direction, x, w, y, *along_depth, groups=self.points * g.groups)

    def _planes_of(self, part: Part) -> Tensor:
        """The inner problem's tensor. Points come before channels, and all windows lie along the width."""
        outer, channels, depth = self.tensors[part].lengths[:3]
        if part == "filter":
            return Tensor.packed((self.points * outer, channels, depth, 1, 1), DType.FP32, "NDHWC")
        layout = "NDHWC" if self.tensors[part].strides[1] == 1 else "NCDHW"
        return Tensor.packed((1, self.points * channels, depth, 1, outer * prod(self.windows)), DType.FP32, layout)

    def transform(self, part: Part, place: Arg, problem: ConvProblem) -> Step:
        """The launch between a part and its planes, which lie at `place`. It applies the problem's epilogue."""
        g, tensor, planes, inverse = self.geometry, self.tensors[part], self.planes[part], part == self.written
        matrices = [_matrices(taps)[part] for taps in g.filter[1:]]
        # Along each of the tensor's axes: how many windows there are, and how far apart they lie in a plane.
        if part == "filter":
            counts, apart, plane = (*tensor.lengths[:3], 1, 1), planes.strides, tensor.lengths[0] * planes.strides[0]
            matrices = [matrix[:, :: -1 if self.backward else 1] for matrix in matrices]
        else:
            counts, plane = (*tensor.lengths[:3], *self.windows), tensor.lengths[1] * planes.strides[1]
            across = planes.strides[4]
            apart = (prod(self.windows) * across, *planes.strides[1:3], self.windows[1] * across, across)

        (plane_rows, rows), (plane_columns, columns) = (matrix.shape for matrix in matrices)
        left, right = (tuple((matrix.T if inverse else matrix).ravel().tolist()) for matrix in matrices)
        runs = inverse and tensor.strides[4] == 1
        # Offsets are worked out for the windows' overhang too.
        reached = self.tensors.values() if inverse else [tensor]
        index = index_type(*(each.span + 32 * sum(each.strides[3:]) for each in reached), planes.span)
        params = BuildParams(
            **epilogue_params(problem),
            T=DType.FP32,
            INDEX=index,
            ORDER=(1, 2, 0, 3, 4) if part == "filter" else (1, 4, 3, 0, 2) if apart[1] == 1 else (4, 3, 0, 2, 1),
            INVERSE=inverse,
            BACKWARD=inverse and self.backward,
            WEIGHT_GRADIENT=inverse and part == "filter",
            WINDOW_ROWS=rows,
            WINDOW_COLUMNS=columns,
            PLANE_ROWS=plane_rows,
            PLANE_COLUMNS=plane_columns,
            DOWN=left,
            ACROSS=right,
            WIDTH=gcd(4, columns, tensor.lengths[4], *tensor.strides[:4]) if runs else 1,
        )
        firsts = [-pad if part == "image" else 0 for pad in self.pads]
        windows = (*chain(*map(divisor, counts)), prod(counts), *tensor.lengths[3:], *firsts, *self.steps)
        names = _names(g)
        args: list[Arg] = [place, tensor_arg(names[part])] if inverse else [tensor_arg(names[part]), place]
        args += [integers(DType.INT32, *windows), integers(index, *tensor.strides, *apart, plane)]
        if inverse:  # winograd_guard.h may compute a window again from the two inputs
            args += [tensor_arg(name) for other, name in names.items() if other != part]
            args += [integers(index, *g.fields), *epilogue_args(problem)]
        return Step(Program(_FILE, params), "transform", (ceil_div(prod(counts), _THREADS),), _THREADS, args)


_view = lru_cache(maxsize=256)(_WinogradView)
