"""The convolution problem, with its network config and its JSON spelling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import log2, prod
from operator import add
from typing import Annotated, Any, ClassVar, get_args

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor, channels_last
from hipfind.solvers.common.shape import lies_in
from hipfind.solvers.conv.geometry import (
    Direction,
    Geometry,
    output_length,
    transposed_length,
    triple,
    with_spatial_axes,
)
from hipfind.solvers.problem import Operand, ProblemError
from hipfind.solvers.spelling.declared import INFERRED, JsonDefault, Written
from hipfind.solvers.spelling.values import joined, make_tensor, shown
from hipfind.solvers.steps import FusedStep, Mask, MaxPool, NormSums, Pad, Residual, StepList
from hipfind.solvers.steps.problem import FusedProblem, lengths_after, step_of
from hipfind.solvers.steps.reshaping import with_height

DIRECTIONS: tuple[Direction, ...] = get_args(Direction)
SUPPORTED_TYPES = (DType.FP32, DType.FP16, DType.BF16)
_NAMES = {"forward": ("x", "w", "y"), "backward_data": ("dx", "w", "dy"), "backward_weights": ("x", "dw", "dy")}
_OUTPUT = {"forward": "y", "backward_data": "dx", "backward_weights": "dw"}
_MIRRORED: dict[Direction, Direction] = {"forward": "backward_data", "backward_data": "forward"}


@dataclass(frozen=True)
class ConvProblem(FusedProblem):
    """A 2D or 3D convolution. `x`, `w` and `y` are those of the forward operation, whatever the direction."""

    operation: ClassVar[str] = "conv"
    _backward_data_steps: ClassVar[tuple[type[FusedStep], ...]] = (Residual, Mask, NormSums)

    direction: Annotated[Direction, JsonDefault("forward")]
    x: Tensor
    w: Tensor
    """K x C/groups x filter, or if transposed C x K/groups x filter."""
    y: Annotated[Tensor, INFERRED]
    pads: Annotated[tuple[int, ...], INFERRED]
    strides: Annotated[tuple[int, ...], INFERRED]
    dilations: Annotated[tuple[int, ...], INFERRED]
    groups: int = 1
    transposed: Annotated[bool, Written.IN_JSON_OR_WHEN_SET] = False
    vector_length: Annotated[int, Written.WHEN_SET] = 1
    """Above 1 in MIOpen's vectorised layouts."""
    x_cast: Annotated[DType | None, Written.WHEN_SET] = None
    w_cast: Annotated[DType | None, Written.WHEN_SET] = None
    y_cast: Annotated[DType | None, Written.WHEN_SET] = None
    stated_layout: Annotated[str | None, Written.NEVER] = field(default=None, compare=False)
    """The layout as the user named it. Where axes of length 1 let several fit, MIOpen's keys still tell them apart."""

    def __post_init__(self) -> None:
        if self.direction not in DIRECTIONS:
            raise ProblemError(f"the direction must be one of {', '.join(DIRECTIONS)}, not {shown(self.direction)}")
        self._check_steps(self.x.dtype, self.y.dtype)
        if self.transposed and (step := step_of(Pad, self.loads) or step_of(MaxPool, self.stores)):
            raise ProblemError(f"a transposed convolution cannot have the step {step.name}")
        least = self.least_y_lengths(self.x.lengths)
        slack = (1, 1, *self.strides) if self.transposed else (1,) * len(least)
        if self.y.rank != len(least) or any(
            not 0 <= length - low < room for length, low, room in zip(self.y.lengths, least, slack, strict=True)
        ):
            extra = ", plus an output padding below the stride" if self.transposed else ""
            raise ProblemError(f"y must have the lengths {joined(least)}{extra}, not {joined(self.y.lengths)}")
        if self.vector_length < 1:
            raise ProblemError(f"the vector length must be at least 1, not {self.vector_length}")
        if self.math == "tf32" and self.x.dtype != DType.FP32:
            raise ProblemError(f"math tf32 is for fp32 tensors, not {self.x.dtype}")
        output = self.output_name
        if self.output.overlaps:
            raise ProblemError(f"{output} is written, so its strides must not let two elements share an address")

    @cached_property
    def operands(self) -> Mapping[str, Operand]:
        tensors = zip(_NAMES[self.direction], (self.x, self.w, self.y), strict=True)
        own = {name: Operand(tensor, "out" if name == self.output_name else "in") for name, tensor in tensors}
        return own | dict(self._step_operands(self.x, self._sums if self.direction == "forward" else self.x))

    @property
    def output_name(self) -> str:
        return _OUTPUT[self.direction]

    @property
    def output(self) -> Tensor:
        return self.operands[self.output_name].tensor

    def _least_sum_lengths(self, x: tuple[int, ...]) -> tuple[int, ...]:
        options = (self.pads, self.strides, self.dilations, self.groups, self.transposed)
        return output_lengths(lengths_after(self.loads, x), self.w.lengths, *options)

    def least_y_lengths(self, x: tuple[int, ...]) -> tuple[int, ...]:
        """For an x of those lengths, and before any output padding."""
        return lengths_after(self.stores, self._least_sum_lengths(x))

    @cached_property
    def sum_lengths(self) -> tuple[int, ...]:
        """Those of the convolution's own result, which the store steps are given."""
        least = self._least_sum_lengths(self.x.lengths)
        return (*least[:2], *self.y.lengths[2:]) if self.transposed else least

    @cached_property
    def _sums(self) -> Tensor:
        """y itself, unless a store step changes the lengths."""
        if not self.stores or self.sum_lengths == self.y.lengths:
            return self.y
        return Tensor.packed(self.sum_lengths, self.y.dtype, self.layouts[2])

    def with_steps(self, loads: StepList, stores: StepList) -> ConvProblem:
        x, padded = self.x, lengths_after(self.loads, self.x.lengths)
        if loads != self.loads:
            x = Tensor.packed(x.lengths if step_of(Pad, loads) else padded, x.dtype, self.layouts[0])
        return replace(self, x=x, y=self.y if stores == self.stores else self._sums, loads=loads, stores=stores)

    @cached_property
    def geometry(self) -> Geometry:
        x, w, y = (with_spatial_axes(tensor, 3) for tensor in (self.x, self.w, self._sums))
        x_name, w_name, y_name = _NAMES[self.direction]
        direction = self.direction
        if self.transposed:
            x, y, x_name, y_name, direction = y, x, y_name, x_name, _MIRRORED.get(direction, direction)
        pad = step_of(Pad, self.loads)
        sides = (tuple(map(add, self.pads, side)) for side in (pad.before, pad.after)) if pad else (self.pads,) * 2
        pads, end_pads = (triple(side, depth=0) for side in sides)
        options = (pads, triple(self.strides), triple(self.dilations), self.groups, end_pads)
        return Geometry(direction, x, w, y, x_name, w_name, y_name, *options)

    @property
    def output_pads(self) -> tuple[int, ...]:
        """How far a transposed convolution's y passes its least size on each axis. Zeros for an ordinary one."""
        least = self.least_y_lengths(self.x.lengths)
        return tuple(length - low for length, low in zip(self.y.lengths[2:], least[2:], strict=True))

    @cached_property
    def shared_layouts(self) -> list[str]:
        """The usual layouts in whose order all three tensors lie, the stated one first."""
        first = "NCHW" if self.x.rank == 4 else "NCDHW"
        usual = sorted(
            (first, channels_last(self.x.rank), first[1:] + "N"), key=lambda name: name != self.stated_layout
        )
        return [name for name in usual if all(lies_in(tensor, name) for tensor in (self.x, self.w, self.y))]

    @property
    def layouts(self) -> tuple[str, str, str]:
        """The names of the layouts of x, w and y: one name for all three wherever one fits."""
        for name in self.shared_layouts:
            return name, name, name
        return self.x.layout, self.w.layout, self.y.layout

    @property
    def flops(self) -> int:
        return 2 * self.geometry.macs

    def unsupported(self) -> str | None:
        types = list(dict.fromkeys(tensor.dtype for tensor in (self.x, self.w, self.y)))
        if len(types) > 1 or types[0] not in SUPPORTED_TYPES:
            return f"convolution in {' with '.join(types)} is unsupported: x, w and y must all be fp32, fp16 or bf16"
        if self.vector_length > 1:
            return f"vectorised layouts (here with a vector length of {self.vector_length}) are unsupported"
        if self.x_cast or self.w_cast or self.y_cast:
            return "cast types are unsupported"
        return None

    def features(self) -> dict[str, float]:
        g = self.geometry
        sizes = {
            "batch": g.batch,
            "groups": g.groups,
            "c_per_group": g.c_per_group,
            "k_per_group": g.k_per_group,
            "element_bytes": g.x.dtype.size,
            "c_alignment": min(g.c_per_group & -g.c_per_group, 64),
            "k_alignment": min(g.k_per_group & -g.k_per_group, 64),
            "width_alignment": min(g.x.lengths[4] & -g.x.lengths[4], 8),
            "pixels": g.batch * prod(g.y.lengths[2:]),
            "macs": g.macs,
            "stride": prod(g.strides),
            "dilation": prod(g.dilations),
            **dict(zip(("depth", "height", "width"), g.x.lengths[2:], strict=True)),
            **dict(zip(("filter_d", "filter_h", "filter_w"), g.filter, strict=True)),
        }
        flags = {
            "padded": any(g.pads),
            "bf16": g.x.dtype == DType.BF16,
            "backward_data": g.direction == "backward_data",
            "backward_weights": g.direction == "backward_weights",
            "x_channels_last": self.layouts[2 if self.transposed else 0].endswith("C"),
            "w_channels_last": self.layouts[1].endswith("C"),
            "y_channels_last": self.layouts[0 if self.transposed else 2].endswith("C"),
        }
        return {name: log2(size) for name, size in sizes.items()} | {name: float(on) for name, on in flags.items()}

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        x, w, y = (given[name] and given[name].tensor(name) for name in "xwy")
        usual = {"pads": 0, "strides": 1, "dilations": 1}
        axes = {name: (each,) * (x.rank - 2) if given[name] is None else given[name] for name, each in usual.items()}
        if x.rank == w.rank == 3 and all(len(each) == 1 for each in axes.values()):
            x, w, y = with_spatial_axes(x, 2), with_spatial_axes(w, 2), y and with_spatial_axes(y, 2)
            axes = {name: (usual[name], *each) for name, each in axes.items()}
            given |= {name: tuple(map(with_height, given[name])) for name in ("loads", "stores")}
        stated = given["x"].layout and given["x"].layout.upper()
        if y is None:
            read = lengths_after(given["loads"], x.lengths)
            sums = output_lengths(read, w.lengths, **axes, groups=given["groups"], transposed=given["transposed"])
            layout = stated if stated and len(stated) == x.rank else x.layout
            y = make_tensor("y", lengths_after(given["stores"], sums), x.dtype, layout)
        return given | axes | {"x": x, "w": w, "y": y, "stated_layout": stated}


def output_lengths(
    x: Sequence[int],
    w: Sequence[int],
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    transposed: bool,
) -> tuple[int, ...]:
    """The lengths of y, before any output padding, from those of x and w. It checks that all these agree."""
    if len(x) not in (4, 5) or len(w) != len(x):
        raise ProblemError(f"x and w must both have 4 axes (2D) or 5 (3D), not {len(x)} and {len(w)}")
    for name, values, least in (("pads", pads, 0), ("strides", strides, 1), ("dilations", dilations, 1)):
        if len(values) != len(x) - 2 or min(values) < least:
            raise ProblemError(f"{name} must be {len(x) - 2} numbers of at least {least}, not {shown(list(values))}")
    if groups < 1 or x[1] % groups or w[0] % groups:
        raise ProblemError(f"the group count {groups} must be positive and divide the channels ({x[1]} and {w[0]})")
    if (taken := w[0] if transposed else w[1] * groups) != x[1]:
        raise ProblemError(f"x has {x[1]} channels, but w ({joined(w)}, in {groups} groups) takes {taken}")
    sizes = tuple(map(transposed_length if transposed else output_length, x[2:], w[2:], pads, strides, dilations))
    if not transposed and any(size < 1 for size in sizes):
        raise ProblemError(
            f"the filter {joined(w[2:])} with dilations {joined(dilations)} is larger than the input {joined(x[2:])}"
            f" with pads {joined(pads)}, so the output would be empty"
        )
    return x[0], w[1] * groups if transposed else w[0], *sizes
