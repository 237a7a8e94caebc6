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
from hipfind.solvers.common.reference import HardData, Reference, Selection, Uniform, Values
from hipfind.solvers.find.data_set import Probe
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


def what_is_wrong(runtime: EmulatedRuntime, problem: Problem, plan: Plan, hard: bool) -> str | None:
    """With `hard`, the plan also runs on each set of the operation's hard data."""
    invoker, reference = load(runtime, problem, plan), OPERATIONS[problem.operation].reference(problem)
    random = np.random.default_rng(1)
    for data in (HardData("random values", scalars=problem.scalars), *(reference.hard_data(random) if hard else ())):
        if wrong := _wrong_with(data, runtime, invoker, problem, plan, random):
            return f"with {data.name}, {wrong}"
    return None


@np.errstate(all="ignore")
def _wrong_with(
    data: HardData,
    runtime: EmulatedRuntime,
    invoker: NativeInvoker,
    problem: Problem,
    plan: Plan,
    random: np.random.Generator,
) -> str | None:
    """Outputs, gaps and the workspace start as NaNs, and whatever is not an output must stay as it was."""
    reference, scalars = OPERATIONS[problem.operation].reference(problem), data.scalars_for(problem.scalars, random)
    sizes = {name: tensor.span_bytes for name, (tensor, _) in problem.operands.items()}
    blocks = {}
    for name, size in (sizes | {_WORKSPACE: plan.workspace_bytes}).items():
        blocks[name] = runtime.memory.view(runtime.allocate(size), round_up(size, 16))
        blocks[name][:] = _POISON
    given = {}
    for name, (tensor, access) in problem.operands.items():
        if access != "out":
            _elements(blocks[name], tensor)[...] = _input(reference, data, name, tensor, random)
            given[name] = _elements(blocks[name], tensor).astype(np.float64)
    before = {name: block.copy() for name, block in blocks.items()}

    invoker({name: blocks[name].ctypes.data for name in sizes}, blocks[_WORKSPACE].ctypes.data, scalars)

    blocks[_WORKSPACE][: plan.workspace_bytes] = _POISON
    for name, (tensor, access) in problem.operands.items():
        if access != "in":
            got, whole = _elements(blocks[name], tensor), tuple(map(np.arange, tensor.lengths))
            probe = Probe.of(data.reference or reference, HostInputs(scalars, given), name, tensor, whole)
            if mismatch := probe.mismatch(got.astype(np.float64)):
                return mismatch
            _elements(before[name], tensor)[...] = got
            given.setdefault(name, got.astype(np.float64))  # statistics are judged by the output that they follow
    changed = next((name for name in blocks if not np.array_equal(blocks[name], before[name])), None)
    return changed and f"it wrote to an input, to a gap or past the end: {changed} has changed"


def _elements(block: NDArray[np.uint8], tensor: Tensor) -> NDArray[Any]:
    strides = [stride * tensor.dtype.size for stride in tensor.strides]
    return np.ndarray(tensor.lengths, tensor.dtype.numpy, block.data, strides=strides)


def _input(reference: Reference, data: HardData, name: str, tensor: Tensor, random: np.random.Generator) -> Values:
    values = None if name in data.distributions else reference.contents(name)
    if values is None:
        values = _drawn(data.distributions.get(name) or reference.distribution(name), tensor.lengths, random)
    values = np.array(np.broadcast_to(values if tensor.dtype in _FLOATS else np.floor(values), tensor.lengths))
    if placed := data.placed.get(name):
        values[tuple(placed.indices.T)] = placed.values
    return values


def _drawn(uniform: Uniform, lengths: tuple[int, ...], random: np.random.Generator) -> Values:
    values, draws = random.uniform(uniform.low, uniform.high, lengths), random.random(lengths)
    values = np.trunc(values) if uniform.whole else values
    values *= 2.0 ** np.minimum(random.geometric(0.5, lengths) - 1, uniform.doublings)
    values[draws < uniform.nan_share + uniform.infinity_share] = np.inf
    values[draws < uniform.nan_share] = np.nan
    return np.where((uniform.either_sign | np.isinf(values)) & (random.random(lengths) < 0.5), -values, values)
