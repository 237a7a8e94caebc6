"""How many windows each padding mode gives. A PyTorch job imports this, so it must stay quick to load."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

from hipfind.kernels.formulas import least, most

PadMode = Literal["default", "same", "valid", "ceil"]
PAD_MODES: tuple[PadMode, ...] = get_args(PadMode)


def output_counts(
    sizes: Sequence[int], window: Sequence[int], pads: Sequence[int], strides: Sequence[int], pad_mode: PadMode
) -> tuple[int, ...]:
    """For options that are valid."""
    counts = []
    for size, taps, pad, stride in zip(sizes, window, pads, strides, strict=True):
        last_starts = {
            "default": size + 2 * pad - taps,
            "same": size - 1,
            "valid": most(size - taps, 0),
            "ceil": least(size + 2 * pad - taps + stride, size + pad) - 1,
        }
        counts.append(last_starts[pad_mode] // stride + 1)
    return tuple(counts)
