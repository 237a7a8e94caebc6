"""A small invoker for the tests of the native launcher: y = x * (w[0] * w[1]) + shift, with the product prepared."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from hipfind.kernels.backends import backend, open_device
from hipfind.kernels.build import BuildParams, Program

SOURCE = """
HF_KERNEL(multiply, 64, const float* w, float* product) { *product = w[0] * w[1]; }
HF_KERNEL(scale, 64, const float* x, const float* product, float* y, int length, float shift) {
    const int at = blockIdx.x * 64 + threadIdx.x;
    if (at < length) y[at] = x[at] * *product + shift;
}
"""


@cache
def scaling_code(selector="cpu"):
    target = open_device(selector).target
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "scaling.hip")).write_text(SOURCE)
        return backend(target.backend).compile_source(Program(file, BuildParams()).source(target), target)


def at(place):
    return {"at": place}


def scaling_plan(length=None):
    """Without a length it is a family's, for up to 1000 elements. Its prepared part then moves with the length."""
    if length:
        blocks = -(-length // 64)
        offset, size_bytes, more = 256 * blocks, 256 * blocks + 256, {}
    else:
        steps = [["const", 63, 0], ["add", 0, 1], ["const", 64, 0], ["div", 2, 3], ["const", 256, 0], ["mul", 4, 5]]
        steps += [["add", 6, 5], ["const", 1000, 0], ["le", 0, 8]]
        length, blocks, offset, size_bytes = at(0), at(4), at(6), at(7)
        more = {"format": 3, "formulas": {"inputs": 1, "steps": steps, "conditions": [9]}}

    def slot(length, access):
        return {"lengths": [length], "strides": [1], "dtype": "fp32", "access": access, "alignment_bytes": 16}

    def launch(kernel, blocks, *args):
        shape = {"grid": [blocks, 1, 1], "block": [64, 1, 1], "lds_bytes": 0}
        return {"code": "scaling", "kernel": kernel, **shape, "args": list(args)}

    product = {"workspace_offset": offset}
    numbers = {"dtype": "int32", "value": length}, {"dtype": "fp32", "scalar": "shift"}
    return more | {
        "backend": "cpu",
        "arch": "cpu",
        "tensors": {"x": slot(length, "in"), "w": slot(2, "in"), "y": slot(length, "out")},
        "scalars": {"shift": 0.5},
        "workspace_bytes": size_bytes,
        "launches": [
            launch("multiply", 1, {"tensor": "w"}, product) | {"prepares": product | {"size_bytes": 4}},
            launch("scale", blocks, {"tensor": "x"}, product, {"tensor": "y"}, *numbers),
        ],
    }


def aligned(values):
    """An array of fp32 that starts where a workspace may."""
    room = np.zeros(len(values) + 64, np.float32)
    array = room[-room.ctypes.data % 256 // 4 :][: len(values)]
    array[:] = values
    return array
