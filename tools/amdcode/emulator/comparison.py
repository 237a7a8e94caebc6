"""Runs a plan in the emulator, and compares every element of its outputs with the operation's float64 reference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amdcode.building import build
from amdcode.emulator.runtime import EmulatedRuntime
from hipfind.kernels.dtypes import DType
from hipfind.kernels.runtime import NativeInvoker
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.reference import Expected, Reference, Selection, Values
from hipfind.solvers.operations import OPERATIONS
from hipfind.solvers.plan import Plan, round_up
from hipfind.solvers.problem import Problem

_POISON = 0xFF
_FLOATS = (DType.FP16, DType.BF16, DType.FP32, DType.FP64)
_WORKSPACE = "the workspace"


@dataclass(eq=False)
class HostInputs:
    scalars: Mapping[str, float]
    values: Mapping[str, Values]

    def take(self, name: str, selection: Selection) -> Values:
        return self.values[name][np.ix_(*selection)]


def load(runtime: EmulatedRuntime, problem: Problem, plan: Plan) -> NativeInvoker:
    """The code objects and the arguments are those that a real device would get."""
    device = runtime.device
    codes = {code_id: build(program, device) for code_id, program in plan.programs(device).items()}
    return runtime.invoker(plan.invoker(problem, device).model_dump_json(), codes)


def what_is_wrong(runtime: EmulatedRuntime, problem: Problem, plan: Plan) -> str | None:
    """Outputs, gaps and the workspace start as NaNs, and whatever is not an output must stay as it was."""
    invoker, reference = load(runtime, problem, plan), OPERATIONS[problem.operation].reference(problem)
    sizes = {name: tensor.span_bytes for name, (tensor, _) in problem.operands.items()}
    blocks = {}
    for name, size in (sizes | {_WORKSPACE: plan.workspace_bytes}).items():
        blocks[name] = runtime.memory.view(runtime.allocate(size), round_up(size, 16))
        blocks[name][:] = _POISON
    random, given = np.random.default_rng(1), {}
    for name, (tensor, access) in problem.operands.items():
        if access != "out":
            _elements(blocks[name], tensor)[...] = _input(reference, name, tensor, random)
            given[name] = _elements(blocks[name], tensor).astype(np.float64)
    before = {name: block.copy() for name, block in blocks.items()}

    invoker({name: blocks[name].ctypes.data for name in sizes}, blocks[_WORKSPACE].ctypes.data)

    blocks[_WORKSPACE][: plan.workspace_bytes] = _POISON
    for name, (tensor, access) in problem.operands.items():
        if access != "in":
            got, whole = _elements(blocks[name], tensor), tuple(map(np.arange, tensor.lengths))
            expected = reference.expected(name, whole, HostInputs(problem.scalars, given))
            if mismatch := _mismatch(got, expected, tensor.dtype):
                return name + mismatch
            _elements(before[name], tensor)[...] = got
    changed = next((name for name in blocks if not np.array_equal(blocks[name], before[name])), None)
    return changed and f"it wrote to an input, to a gap or past the end: {changed} has changed"


def _elements(block: NDArray[np.uint8], tensor: Tensor) -> NDArray[Any]:
    strides = [stride * tensor.dtype.size for stride in tensor.strides]
    return np.ndarray(tensor.lengths, tensor.dtype.numpy, block.data, strides=strides)


def _input(reference: Reference, name: str, tensor: Tensor, random: np.random.Generator) -> NDArray[Any]:
    if (contents := reference.contents(name)) is not None:
        return contents
    bounds = reference.distribution(name)
    values = random.uniform(bounds.low, bounds.high, tensor.lengths)
    return values if tensor.dtype in _FLOATS else np.floor(values)


@np.errstate(all="ignore")
def _mismatch(stored: NDArray[Any], expected: Expected, dtype: DType) -> str | None:
    """The reference's tolerance comes on top of one step of the output's type."""
    got, values = stored.astype(np.float64), np.reshape(expected.values, stored.shape)
    rounded = values.astype(dtype.numpy)
    step = np.spacing(np.abs(rounded)).astype(np.float64) if dtype in _FLOATS else 0.0
    right = (
        (np.abs(got - values) <= expected.tolerance + step) | (stored == rounded) | (np.isnan(got) & np.isnan(values))
    )
    if right.all():
        return None
    first = tuple(np.argwhere(~right)[0].tolist())
    return f"{list(first)} is {got[first]:.7g}, not {values[first]:.7g} ({np.sum(~right)} of {right.size} differ)"
