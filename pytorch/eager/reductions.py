"""Large sums, means, minima and maxima."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hipfind.client import problems
from hipfind.torch.sites import Described, run

LEAST_ELEMENTS = 2**20
"""A smaller reduction takes the GPU less time than it takes Python to launch one."""


def reduce(
    name: str,
    _: object,
    x: Tensor,
    dims: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    if x.numel() < LEAST_ELEMENTS or not x.is_floating_point():
        return None
    tensors = {"x": x}
    return tensors["y"] if run(describe_reduction, (name, tuple(dims or ()), keepdim, dtype), None, tensors) else None


def describe_reduction(
    name: str, dims: Sequence[int], keepdim: bool, dtype: torch.dtype | None, *, x: Tensor
) -> Described:
    problem = problems.reduce(name, x, dims, dtype or x.dtype)
    kept = [1 if axis in problem["axes"] else length for axis, length in enumerate(x.shape)]
    lengths = [length for axis, length in enumerate(kept) if keepdim or axis not in problem["axes"]]
    return Described(problem, {"y": problems.blank(lengths, x.dtype)})


OVERRIDES: dict[str, Callable[..., Any]] = {
    overload: partial(reduce, overload.partition(".")[0])
    for overload in ("sum.dim_IntList", "mean.dim", "amin", "amax")
}
