"""From an MIOpen key to its row in `problems`."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any

from hipfind.perfdb.results import rows
from hipfind.solvers.conv.geometry import output_length
from hipfind.solvers.conv.miopen_key import DIRECTION_OF, FindKey
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.values import MAX_ELEMENTS, joined

_Sizes = tuple[int, ...]
_USUAL_LAYOUTS = {
    (2, "NCHW"): ("NCHW", "NCHW"),
    (2, "NHWC-NHWC-NHWC"): ("NHWC", "NCHW"),
    (3, "NCDHW"): ("NCDHW", "NCDHW"),
    (3, "NDHWC-NDHWC-NDHWC"): ("NDHWC", "NCDHW"),
}
"""A tensor's layout, and its layout where it has one channel or one pixel."""
_USUAL_TYPES = ("FP32", "FP16", "BF16")


def problem_row(text: str, key: FindKey) -> dict[str, Any]:
    """A key that names no valid problem, as some shipped ones do not, stands in for its own network config."""
    forward = key.letter == "F"
    a, b = (key.batch, key.a_channels, key.a_size), (key.batch, key.b_channels, key.b_size)
    x, y = (a, b) if forward else (b, a)
    w = (y[1], x[1] // max(key.groups, 1), key.filter)
    direction, dtype = DIRECTION_OF[key.letter], key.types.lower()
    network_config, layout = text, key.layout.split("-")[0 if forward else -1]
    # Building the problem takes ten times as long as writing its network config here, and a file has 200,000.
    names = _USUAL_LAYOUTS.get((len(key.filter), key.layout))
    options = _options(x[2], key.filter, y[2], key.pads, key.strides, key.dilations)
    usual = names and key.types in _USUAL_TYPES and not (key.casts or key.bias or key.suffix)
    tensors = [_tensor(*lengths, names) for lengths in (x, w, y)] if usual else [""]
    if options and all(tensors) and key.groups and x[1] % key.groups == y[1] % key.groups == 0:
        operands = f"x:{tensors[0]}:{dtype}-w:{tensors[1]}:{dtype}-y:{tensors[2]}:{dtype}"
        network_config = f"conv-{direction}-{operands}-{options}-groups:{key.groups}"
        layout = tensors[0].partition(":")[2]
    elif not key.bias:
        with suppress(ProblemError):
            return rows.problem_row(key.problem())
    flops = 2.0 * y[0] * y[1] * w[1] * prod(y[2] + key.filter)
    facets = {"operation": "conv", "direction": direction, "dtype": dtype, "layout": layout, "flops": flops}
    return {"network_config": network_config, **facets}


@lru_cache(maxsize=4096)
def _tensor(first: int, channels: int, size: _Sizes, layouts: tuple[str, str]) -> str:
    """Lengths and layout, or nothing for an invalid tensor."""
    valid = 0 < first * channels * prod(size) <= MAX_ELEMENTS
    return f"{first}x{channels}x{joined(size)}:{layouts[1 in (channels, prod(size))]}" if valid else ""


@lru_cache(maxsize=4096)
def _options(x: _Sizes, taps: _Sizes, y: _Sizes, pads: _Sizes, strides: _Sizes, dilations: _Sizes) -> str:
    """That part of a network config, or nothing unless these sizes agree."""
    valid = (
        len(pads) == len(strides) == len(dilations) == len(taps)
        and 0 not in strides + dilations
        and max(pads + strides + dilations) <= MAX_ELEMENTS
        and tuple(map(output_length, x, taps, pads, strides, dilations)) == y
    )
    return f"pads:{joined(pads)}-strides:{joined(strides)}-dilations:{joined(dilations)}" if valid else ""
