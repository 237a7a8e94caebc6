"""A convolution as solvers see it: always 3D, and never transposed."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Literal

from hipfind.kernels.tensor import Tensor

Direction = Literal["forward", "backward_data", "backward_weights"]
Triple = tuple[int, int, int]
"""Depth, height and width."""


@dataclass(frozen=True)
class Geometry:
    """y[n, k, o] is the sum over c and f of x[n, g * c_per_group + c, o * stride - pad + f * dilation] * w[k, c, f].

    Here g is k // k_per_group. Forward writes y, backward_data writes x and backward_weights writes w. On each axis y
    has the length (i + pad + end_pad - dilation * (f - 1) - 1) // stride + 1, so the last few x may reach no y at all.
    """

    direction: Direction
    x: Tensor
    """N, C, D, H, W."""
    w: Tensor
    """K, C / groups, D, H, W."""
    y: Tensor
    """N, K, D, H, W."""
    x_name: str
    """The name under which the invoker takes `x`: x or dx, or for a transposed problem y or dy."""
    w_name: str
    y_name: str
    pads: Triple
    strides: Triple
    dilations: Triple
    groups: int
    end_pads: Triple
    """The zeros after the image. They differ from `pads`, those before it, only with the load step `Pad`."""

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of y meets just that pixel of x."""
        return self.taps == 1 and not any(self.pads + self.end_pads) and prod(self.strides) == 1

    @property
    def batch(self) -> int:
        return self.x.lengths[0]

    @property
    def c_per_group(self) -> int:
        return self.w.lengths[1]

    @property
    def k_per_group(self) -> int:
        return self.w.lengths[0] // self.groups

    @property
    def filter(self) -> Triple:
        return triple(self.w.lengths[2:])

    @property
    def taps(self) -> int:
        return prod(self.filter)

    @property
    def macs(self) -> int:
        """Multiply-adds, those on padding included. The same in every direction."""
        return self.y.elements * self.c_per_group * self.taps

    @property
    def fields(self) -> tuple[int, ...]:
        """The initialiser of the kernels' `Definition` (conv/definition.h)."""
        tensors = (value for tensor in (self.x, self.w, self.y) for value in tensor.lengths + tensor.strides)
        return *tensors, *self.pads, *self.strides, *self.dilations, self.k_per_group


def triple(values: tuple[int, ...], depth: int = 1) -> Triple:
    """Height and width with a depth put before them, or three values as they are."""
    d, h, w = (depth, *values)[-3:]
    return d, h, w


def with_spatial_axes(tensor: Tensor, count: int) -> Tensor:
    """The same memory with axes of length 1 put after N and C, until it has that many spatial axes."""
    ones = (1,) * (count + 2 - tensor.rank)
    lengths, strides = tensor.lengths, tensor.strides
    return Tensor(lengths[:2] + ones + lengths[2:], strides[:2] + ones + strides[2:], tensor.dtype)


def output_length(length: int, taps: int, pad: int, stride: int, dilation: int) -> int:
    """Below 1 where the filter does not fit the padded input."""
    return (length + 2 * pad - dilation * (taps - 1) - 1) // stride + 1


def transposed_length(length: int, taps: int, pad: int, stride: int, dilation: int) -> int:
    """A transposed convolution's output length, before any output padding."""
    return stride * (length - 1) + dilation * (taps - 1) + 1 - 2 * pad
