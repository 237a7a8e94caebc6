"""Between a max pooling's two kinds of indices, for the calls that PyTorch runs in the place of our operations.

Both are row-major positions: PyTorch's in the image, and ours in the window, where one byte is enough.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from hipfind.torch.operations.pooling import PoolOptions


def from_image(indices: Tensor, image: Sequence[int], options: PoolOptions) -> Tensor:
    positions = torch.zeros_like(indices)
    for axis, (length, taps) in enumerate(zip(image, options.window, strict=True)):
        along_axis = indices // prod(image[axis + 1 :]) % length
        positions.mul_(taps).add_(along_axis).sub_(_window_starts(indices, axis, options))
    return positions.to(torch.uint8)


def to_image(indices: Tensor, image: Sequence[int], options: PoolOptions) -> Tensor:
    positions = torch.zeros_like(indices, dtype=torch.int64)
    for axis, (length, taps) in enumerate(zip(image, options.window, strict=True)):
        along_axis = indices // prod(options.window[axis + 1 :]) % taps
        positions.mul_(length).add_(along_axis).add_(_window_starts(indices, axis, options))
    return positions


def _window_starts(indices: Tensor, axis: int, options: PoolOptions) -> Tensor:
    """Along that axis of the image, in a shape that broadcasts against the indices."""
    count, *later = indices.shape[2 + axis :]
    starts = torch.arange(count, device=indices.device) * options.strides[axis] - options.pads[axis]
    return starts.view(count, *[1] * len(later))
