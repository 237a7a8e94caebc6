"""What the ranking of MIOpen's solvers knows of a convolution: numbers worked out from its find-db key."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hipfind.solvers.conv.geometry import triple
from hipfind.solvers.conv.miopen_key import FindKey

_TYPE_BYTES = {"FP32": 4, "FP64": 8, "FP16": 2, "BF16": 2}
Column = NDArray[np.float64]


def key_numbers(key: FindKey) -> tuple[int, ...]:
    """A key's fields, as a row for `features`. Backward data counts as a convolution from dy to dx."""
    a, b = (key.a_channels, *triple(key.a_size)), (key.b_channels, *triple(key.b_size))
    x, y = (a, b) if key.letter != "W" else (b, a)
    return (
        *(*x, *y, *triple(key.filter), *triple(key.pads, 0), *triple(key.strides), *triple(key.dilations)),
        *(key.batch, key.groups, len(key.filter), _TYPE_BYTES.get(key.types, 1), key.types == "BF16"),
        *(key.layout.endswith("C"), "FBW".index(key.letter)),
    )


def traits(key: FindKey) -> list[str]:
    """What commonly decides whether a solver applies, in words. The first is the number of dimensions."""
    return [
        f"{len(key.filter)} dimensions",
        f"the type {key.types}",
        f"the layout {key.layout}",
        "a 1x1 filter" if max(key.filter) == 1 else "a filter above 1x1",
        "one group" if key.groups == 1 else "several groups",
        "no stride" if max(key.strides) == 1 else "a stride",
        "no dilation" if max(key.dilations) == 1 else "a dilation",
        "no padding" if max(key.pads) == 0 else "padding",
    ]


def features(numbers: Sequence[Sequence[int]] | Column) -> NDArray[np.float32]:
    """One row for each row of `key_numbers`. Trees cannot multiply, so the products that decide a time are given."""
    given = np.asarray(numbers, dtype=np.float64).T
    x, y, taps, pads, strides, dilations = np.split(given[:20], [4, 8, 11, 14, 17])
    batch, groups, rank, size, bf16, channels_last, direction = given[20:]
    x, y, taps, batch, groups = (np.maximum(values, 1) for values in (x, y, taps, batch, groups))
    c, k = np.ceil(x[0] / groups), np.ceil(y[0] / groups)
    x_pixels, y_pixels, tap_count = x[1:].prod(axis=0), y[1:].prod(axis=0), taps.prod(axis=0)

    # The convolution as a matrix product of m x depth by depth x n, for each group.
    for_weights, windows = direction == 2, np.where(direction == 1, x_pixels, y_pixels)
    m = k
    n = np.where(for_weights, c * tap_count, batch * y_pixels)
    depth = np.where(for_weights, batch * y_pixels, c * tap_count)
    macs = groups * c * k * tap_count * batch * windows
    x_bytes, y_bytes = size * batch * x[0] * x_pixels, size * batch * y[0] * y_pixels
    w_bytes = size * groups * c * k * tap_count
    moved = x_bytes + y_bytes + w_bytes
    columns = [
        *(*x, *y[1:], *taps, *pads, *strides, *dilations[1:], batch, groups, rank, size, bf16, channels_last),
        direction,
        *(c, k, c * k, c / k, x_pixels, y_pixels, tap_count, m, n, depth, m * n * groups, depth / (m * n * groups)),
        *(macs, macs / batch, macs * size, x_bytes, y_bytes, w_bytes, moved, moved / batch, macs / moved),
        *(batch * groups, batch * y_pixels, size * c * tap_count * windows, strides.prod(axis=0), pads.sum(axis=0)),
        *map(_alignment, (c, k, batch, y_pixels, x[3], n, depth)),
        *(_padded(length, tile) / length for length, tile in ((m, 32), (m, 128), (n, 128), (depth, 32))),
        *(groups * _padded(m, tile) * _padded(n, tile) / tile**2 for tile in (32, 128)),
        groups * _padded(m, 64) * _padded(n, 64) * _padded(depth, 16),
        # Winograd kernels work on filters in pieces of 3 x 3 or 2 x 2.
        *(_padded(taps[1], piece) * _padded(taps[2], piece) / tap_count for piece in (2, 3)),
    ]
    return np.asarray(np.log2(np.array(columns) + 2.0**-40), dtype=np.float32).T


def _alignment(lengths: Column) -> Column:
    """The largest power of two, up to 256, that divides each."""
    low = (lengths % 256).astype(np.int64) | 256
    return (low & -low).astype(np.float64)


def _padded(lengths: Column, tile: int) -> Column:
    return np.ceil(lengths / tile) * tile
