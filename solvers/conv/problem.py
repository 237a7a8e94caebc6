"""The convolution problem, with its network config and its JSON spelling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import log2, prod
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import StrictBool

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor, axis_order, channels_last
from hipfind.solvers.common.activation import ACTIVATIONS, Activation, activation_scalars
from hipfind.solvers.conv.geometry import (
    Direction,
    Geometry,
    output_length,
    transposed_length,
    triple,
    with_spatial_axes,
)
from hipfind.solvers.problem import Operand, Problem, ProblemError
from hipfind.solvers.spelling.values import (
    Integer,
    JsonModel,
    JsonTensor,
    joined,
    make_tensor,
    one_of,
    read_dtype,
    read_integer,
    read_integers,
    read_network_config,
    read_switch,
    read_tensor,
    shown,
    tensor_json,
    write_network_config,
)

Math = Literal["exact", "tf32"]
DIRECTIONS: tuple[Direction, ...] = get_args(Direction)
SUPPORTED_TYPES = (DType.FP32, DType.FP16, DType.BF16)
_NAMES = {"forward": ("x", "w", "y"), "backward_data": ("dx", "w", "dy"), "backward_weights": ("x", "dw", "dy")}
_OUTPUT = {"forward": "y", "backward_data": "dx", "backward_weights": "dw"}
_EPILOGUE = ("scale", "bias", "residual", "activation", "bias_type")
_MIRRORED: dict[Direction, Direction] = {"forward": "backward_data", "backward_data": "forward"}


@dataclass(frozen=True)
class ConvProblem(Problem):
    """A 2D or 3D convolution. `x`, `w` and `y` are those of the forward operation, whatever the direction."""

    operation: ClassVar[str] = "conv"

    direction: Direction
    x: Tensor
    w: Tensor
    """K x C/groups x filter, or if transposed C x K/groups x filter."""
    y: Tensor
    pads: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int = 1
    transposed: bool = False
    vector_length: int = 1
    """Above 1 in MIOpen's vectorised layouts."""
    x_cast: DType | None = None
    w_cast: DType | None = None
    y_cast: DType | None = None
    scale: bool = False
    bias: bool = False
    residual: bool = False
    activation: Activation = "none"
    """With the three above, the epilogue: y = activation(scale * conv + bias + residual), in fp32, rounded once."""
    bias_type: DType = DType.FP32
    """It may also be the type of y, as in a model whose weights are 16-bit."""
    math: Math = "exact"
    """With `tf32`, the operands of each product may be rounded to TF32."""
    stated_layout: str | None = field(default=None, compare=False)
    """The layout as the user named it. Where axes of length 1 let several fit, MIOpen's keys still tell them apart."""

    def __post_init__(self) -> None:
        if self.direction not in DIRECTIONS:
            raise ProblemError(f"the direction must be one of {', '.join(DIRECTIONS)}, not {shown(self.direction)}")
        least = output_lengths(
            self.x.lengths, self.w.lengths, self.pads, self.strides, self.dilations, self.groups, self.transposed
        )
        slack = (1, 1, *self.strides) if self.transposed else (1,) * len(least)
        if self.y.rank != len(least) or any(
            not 0 <= length - low < room for length, low, room in zip(self.y.lengths, least, slack, strict=True)
        ):
            extra = ", plus an output padding below the stride" if self.transposed else ""
            raise ProblemError(f"y must have the lengths {joined(least)}{extra}, not {joined(self.y.lengths)}")
        if self.vector_length < 1:
            raise ProblemError(f"the vector length must be at least 1, not {self.vector_length}")
        if self.is_fused and self.direction != "forward":
            raise ProblemError(f"scale, bias, residual and activation belong to forward, not to {self.direction}")
        if self.bias_type != DType.FP32 and not (self.bias and self.bias_type == self.y.dtype):
            raise ProblemError(f"bias_type {self.bias_type} needs a bias, and must be fp32 or the type of y")
        if self.math == "tf32" and self.x.dtype != DType.FP32:
            raise ProblemError(f"math tf32 is for fp32 tensors, not {self.x.dtype}")
        output = _OUTPUT[self.direction]
        if self.operands[output].tensor.overlaps:
            raise ProblemError(f"{output} is written, so its strides must not let two elements share an address")

    @cached_property
    def operands(self) -> Mapping[str, Operand]:
        tensors = zip(_NAMES[self.direction], (self.x, self.w, self.y), strict=True)
        scale, bias = (Tensor.packed(self.y.lengths[1:2], dtype) for dtype in (DType.FP32, self.bias_type))
        epilogue = {"scale": scale, "bias": bias, "residual": self.y}
        given = dict(tensors) | {name: tensor for name, tensor in epilogue.items() if getattr(self, name)}
        output = _OUTPUT[self.direction]
        return {name: Operand(tensor, "out" if name == output else "in") for name, tensor in given.items()}

    @property
    def scalars(self) -> Mapping[str, float]:
        return activation_scalars(self.activation)

    @property
    def is_fused(self) -> bool:
        return self.scale or self.bias or self.residual or self.activation != "none"

    @cached_property
    def bare(self) -> ConvProblem:
        if not self.is_fused:
            return self
        return replace(self, scale=False, bias=False, residual=False, activation="none", bias_type=DType.FP32)

    @cached_property
    def geometry(self) -> Geometry:
        x, w, y = (with_spatial_axes(tensor, 3) for tensor in (self.x, self.w, self.y))
        x_name, w_name, y_name = _NAMES[self.direction]
        direction = self.direction
        if self.transposed:
            x, y, x_name, y_name, direction = y, x, y_name, x_name, _MIRRORED.get(direction, direction)
        pads, strides, dilations = triple(self.pads, depth=0), triple(self.strides), triple(self.dilations)
        return Geometry(direction, x, w, y, x_name, w_name, y_name, pads, strides, dilations, self.groups)

    @property
    def output_pads(self) -> tuple[int, ...]:
        """How far a transposed convolution's y passes its least size on each axis. Zeros for an ordinary one."""
        least = output_lengths(
            self.x.lengths, self.w.lengths, self.pads, self.strides, self.dilations, self.groups, self.transposed
        )
        return tuple(length - low for length, low in zip(self.y.lengths[2:], least[2:], strict=True))

    @cached_property
    def shared_layouts(self) -> list[str]:
        """The usual layouts in whose order all three tensors lie, the stated one first."""
        first = "NCHW" if self.x.rank == 4 else "NCDHW"
        usual = sorted(
            (first, channels_last(self.x.rank), first[1:] + "N"), key=lambda name: name != self.stated_layout
        )
        return [name for name in usual if all(_lies_in(tensor, name) for tensor in (self.x, self.w, self.y))]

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

    @cached_property
    def network_config(self) -> str:
        return write_network_config(
            self.operation,
            self.direction,
            x=self.x,
            w=self.w,
            y=self.y,
            pads=self.pads,
            strides=self.strides,
            dilations=self.dilations,
            groups=self.groups,
            transposed=self.transposed or None,
            **self._rare_fields(),
        )

    @classmethod
    def from_network_config(cls, text: str) -> Self:
        direction: Any
        direction, fields = read_network_config(
            text,
            optional=("transposed", "vector_length", "x_cast", "w_cast", "y_cast", *_EPILOGUE, "math"),
            **dict.fromkeys(("x", "w", "y"), read_tensor),
            **dict.fromkeys(("pads", "strides", "dilations"), read_integers),
            **dict.fromkeys(("groups", "vector_length"), read_integer),
            **dict.fromkeys(("x_cast", "w_cast", "y_cast", "bias_type"), read_dtype),
            **dict.fromkeys(("transposed", "scale", "bias", "residual"), read_switch),
            activation=one_of({name: name for name in ACTIVATIONS}),
            math=one_of({name: name for name in get_args(Math)}),
        )
        return cls(direction, **fields)

    def to_json(self) -> dict[str, Any]:
        return {
            "operation": self.operation,
            "direction": self.direction,
            "x": tensor_json(self.x),
            "w": tensor_json(self.w),
            "y": tensor_json(self.y),
            "pads": list(self.pads),
            "strides": list(self.strides),
            "dilations": list(self.dilations),
            "groups": self.groups,
            "transposed": self.transposed,
            **self._rare_fields(),
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        given = _JsonConv.read(value)
        x, w = given.x.tensor("x"), given.w.tensor("w")
        axes = x.rank - 2
        pads = (0,) * axes if given.pads is None else tuple(given.pads)
        strides = (1,) * axes if given.strides is None else tuple(given.strides)
        dilations = (1,) * axes if given.dilations is None else tuple(given.dilations)
        y = given.y.tensor("y") if given.y else None
        if x.rank == w.rank == 3 and len(pads) == len(strides) == len(dilations) == 1:
            x, w, y = with_spatial_axes(x, 2), with_spatial_axes(w, 2), y and with_spatial_axes(y, 2)
            pads, strides, dilations = (0, *pads), (1, *strides), (1, *dilations)
        stated = given.x.layout and given.x.layout.upper()
        if y is None:
            lengths = output_lengths(x.lengths, w.lengths, pads, strides, dilations, given.groups, given.transposed)
            y = make_tensor("y", lengths, x.dtype, stated if stated and len(stated) == x.rank else x.layout)
        options = (given.groups, given.transposed, given.vector_length, given.x_cast, given.w_cast, given.y_cast)
        named = {name: getattr(given, name) for name in (*_EPILOGUE, "math")}
        return cls(given.direction, x, w, y, pads, strides, dilations, *options, **named, stated_layout=stated)

    def _rare_fields(self) -> dict[str, Any]:
        casts = {"x_cast": self.x_cast, "w_cast": self.w_cast, "y_cast": self.y_cast}
        vector = {"vector_length": self.vector_length} if self.vector_length > 1 else {}
        named = {name: getattr(self, name) for name in (*_EPILOGUE, "math")}
        given = {name: value for name, value in named.items() if value not in (False, "none", "exact", DType.FP32)}
        return vector | {name: dtype.value for name, dtype in casts.items() if dtype} | given


class _JsonConv(JsonModel):
    operation: Literal["conv"]
    direction: Direction = "forward"
    x: JsonTensor
    w: JsonTensor
    y: JsonTensor | None = None
    pads: list[Integer] | None = None
    strides: list[Integer] | None = None
    dilations: list[Integer] | None = None
    groups: Integer = 1
    transposed: StrictBool = False
    vector_length: Integer = 1
    x_cast: DType | None = None
    w_cast: DType | None = None
    y_cast: DType | None = None
    scale: StrictBool = False
    bias: StrictBool = False
    residual: StrictBool = False
    activation: Activation = "none"
    bias_type: DType = DType.FP32
    math: Math = "exact"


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
    if not transposed and min(sizes) < 1:
        raise ProblemError(
            f"the filter {joined(w[2:])} with dilations {joined(dilations)} is larger than the input {joined(x[2:])}"
            f" with pads {joined(pads)}, so the output would be empty"
        )
    return x[0], w[1] * groups if transposed else w[0], *sizes


def _lies_in(tensor: Tensor, layout: str) -> bool:
    strides = [tensor.strides[axis] for axis in axis_order(layout, tensor.rank) if tensor.lengths[axis] > 1]
    return strides == sorted(strides, reverse=True)
