"""Winograd's minimal filtering for fp32: a 3x3 filter costs a quarter of the multiplies.

Each tensor is cut into windows, and each window transformed to 6x6 points. There the convolution is one product per
point, which implicit GEMM runs as a grouped 1x1 convolution. Depth is not transformed, and stays with that product.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, product
from math import gcd, prod
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Arg
from hipfind.kernels.tensor import Tensor
from hipfind.solvers import roofline
from hipfind.solvers.common.wrapper import Wrapper, redirected
from hipfind.solvers.conv.gemm_view import Operands, dimensions_of
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import Plan, Step, Workspace, ceil_div, divisor, index_type, integers, tensor_arg
from hipfind.solvers.solver import Config, Solver
from hipfind.solvers.steps import ELEMENT_WISE_STORES
from hipfind.solvers.steps.arguments import epilogue_args, epilogue_params

_FILE = SOURCE_ROOT / "conv" / "winograd.hip"
_THREADS = 128
_POINTS = (0.0, 0.75, -0.75, 1.5, -1.5)
"""With infinity. They give a third of the rounding error of the usual 0, 1, -1, 2 and -2."""
_LEAST_CHANNELS = 16
_MOST_WINDOWS = 2**31 - 2**16

Part = Literal["image", "filter", "result"]
"""The image has overlapping windows. In backward data it is y, and else x."""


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
        sides = zip(g.filter[1:], _view(g).pads, _view(g).tensors["image"].lengths[3:], strict=True)
        if any(2 * pad > taps or length < taps for taps, pad, length in sides):
            return "it would lose too much where most of the filter lies on padding"
        if max(planes.elements for planes in _view(g).planes.values()) // _view(g).points > _MOST_WINDOWS:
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
        return {"image": np.ones((1, 1)), "filter": np.ones((1, 1)), "result": np.ones((1, 1))}
    points = len(_POINTS) + 1

    def values_of(terms: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    # Scaled so, the image's matrix holds short binary fractions, which rounding makes exact.
    scales = np.array([[prod(point - other for other in _POINTS if other != point)] for point in _POINTS] + [[1.0]])
    image = np.round(np.linalg.inv(values_of(points)).T * scales * 2**20) / 2**20
    return {"image": image, "filter": values_of(taps) / scales, "result": values_of(points + 1 - taps)}


class _Window(NamedTuple):
    """The kernel's struct of that name: where a window lies in its tensor."""

    outer: int = 0
    channel: int = 0
    depth: int = 0
    top: int = 0
    left: int = 0


class _Digit(NamedTuple):
    radix: int
    tensor_stride: int
    planes_stride: int
    step: _Window = _Window()


@dataclass(frozen=True)
class _WinogradView:
    geometry: Geometry

    @property
    def backward(self) -> bool:
        return self.geometry.direction == "backward_data"

    @property
    def written(self) -> Part:
        return "filter" if self.geometry.direction == "backward_weights" else "result"

    @cached_property
    def tensors(self) -> dict[Part, Tensor]:
        operands = Operands.of(self.geometry)
        return {"image": operands.image_tensor, "filter": self.geometry.w, "result": operands.result_tensor}

    @property
    def pads(self) -> list[int]:
        """Of the image, down and across."""
        sides = zip(self.geometry.filter[1:], self.geometry.pads[1:], strict=True)
        return [taps - 1 - pad if self.backward else pad for taps, pad in sides]

    @property
    def points(self) -> int:
        return prod(len(_matrices(taps)["image"]) for taps in self.geometry.filter[1:])

    @cached_property
    def steps(self) -> list[int]:
        """From one window to the next, down and across."""
        return [_matrices(taps)["result"].shape[1] for taps in self.geometry.filter[1:]]

    @cached_property
    def windows(self) -> tuple[int, int]:
        """Down and across, with empty ones added where that lets the product use 16-byte accesses."""
        down, across = map(ceil_div, self.tensors["result"].lengths[3:], self.steps)
        counts = product(range(down, down + 4), range(across, across + 4))
        return min((pair for pair in counts if self.geometry.batch * prod(pair) % 4 == 0), key=prod)

    @cached_property
    def planes(self) -> dict[Part, Tensor]:
        """The inner problem's tensors. Points come before channels, and all windows lie along the width."""
        windows = self.geometry.batch * prod(self.windows)
        planes: dict[Part, Tensor] = {}
        for part, tensor in self.tensors.items():
            outer, channels, depth = tensor.lengths[:3]
            if part == "filter":
                planes[part] = Tensor.packed((self.points * outer, channels, depth, 1, 1), DType.FP32, "NDHWC")
            else:
                layout = "NDHWC" if tensor.strides[1] == 1 else "NCDHW"
                planes[part] = Tensor.packed((1, self.points * channels, depth, 1, windows), DType.FP32, layout)
        return planes

    @cached_property
    def inner(self) -> ConvProblem:
        g, (image, w, result) = self.geometry, self.planes.values()
        x, y = (result, image) if self.backward else (image, result)
        along_depth = (g.pads[0], 0, 0), (g.strides[0], 1, 1), (g.dilations[0], 1, 1)
        return ConvProblem(g.direction, x, w, y, *along_depth, groups=self.points * g.groups)

    def transform(self, part: Part, place: Arg, problem: ConvProblem) -> Step:
        """The launch between a part and its planes, which lie at `place`. It applies the problem's epilogue."""
        g, tensor, planes, inverse = self.geometry, self.tensors[part], self.planes[part], part == self.written
        plane_axis, origins = int(part != "filter"), [-pad if part == "image" else 0 for pad in self.pads]
        outer, *digits = (
            _Digit(tensor.lengths[axis], tensor.strides[axis], planes.strides[axis], step)
            for axis, step in enumerate((_Window(outer=1), _Window(channel=1), _Window(depth=1)))
        )
        if part == "filter":
            digits += [outer, *[_Digit(1, 0, 0)] * 2]
        else:
            (down, across), window = self.windows, planes.strides[4]
            digits += [
                _Digit(across, 0, window, _Window(left=self.steps[1])),
                _Digit(down, 0, window * across, _Window(top=self.steps[0])),
                outer._replace(planes_stride=window * across * down),
            ]
        digits.sort(key=lambda digit: digit.planes_stride)
        radices, tensor_strides, planes_strides, moves = zip(*digits, strict=True)

        matrices = [_matrices(taps)[part] for taps in g.filter[1:]]
        if part == "filter" and self.backward:
            matrices = [matrix[:, ::-1] for matrix in matrices]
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
            INVERSE=inverse,
            WEIGHT_GRADIENT=inverse and part == "filter",
            WINDOW_ROWS=rows,
            WINDOW_COLUMNS=columns,
            PLANE_ROWS=plane_rows,
            PLANE_COLUMNS=plane_columns,
            DOWN=left,
            ACROSS=right,
            WIDTH=gcd(4, columns, tensor.lengths[4], *tensor.strides[:4]) if runs else 1,
        )
        sizes = (*chain(*map(divisor, radices)), *chain(*moves), prod(radices), *tensor.lengths[3:])
        plane = tensor.lengths[plane_axis] * planes.strides[plane_axis]
        ends = [tensor_arg(_names(g)[part]), place][:: -1 if inverse else 1]
        strides = integers(index, *tensor_strides, *planes_strides, *tensor.strides[3:], plane)
        args = [*ends, integers(DType.INT32, *sizes, *origins), strides]
        args += [*(self._guard_args(index) if inverse else ()), *epilogue_args(problem)]
        return Step(Program(_FILE, params), "transform", (ceil_div(prod(radices), _THREADS),), _THREADS, args)

    def _guard_args(self, index: DType) -> list[Arg]:
        """What winograd_guard.h needs to compute a window directly: both inputs, its `Inputs` and its `Items`."""
        g, operands, origin = self.geometry, Operands.of(self.geometry), 0
        other: Part = "result" if self.written == "filter" else "filter"
        if other == "result":
            strides, lengths = operands.result, self.tensors["result"].lengths
            down, across = map(ceil_div, lengths[3:], self.steps)
            count, radices = g.batch * lengths[2] * down * across, (across, down, lengths[2])
        else:
            strides = operands.filter
            count, radices = operands.reduced * g.filter[0], (operands.reduced, 1, 1)
        deep = dimensions_of(g)[0]
        depth_steps = (deep.image_step, deep.tap_distance, deep.phases)
        if self.backward:
            origin = (g.filter[1] - 1) * strides.height + (g.filter[2] - 1) * strides.width
            strides = strides._replace(height=-strides.height, width=-strides.width)
        image = (*self.tensors["image"].lengths[2:], deep.origin, *(-pad for pad in self.pads))
        return [
            *(tensor_arg(_names(g)[part]) for part in ("image", other)),
            integers(index, *operands.image, *strides, origin),
            integers(
                DType.INT32, count, *radices, operands.channels, *image, *depth_steps, *self.tensors[other].lengths[3:]
            ),
        ]


_view = lru_cache(maxsize=256)(_WinogradView)
