"""What a solver builds: launches that still name their programs. A plan becomes an invoker without compiling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from pydantic import BaseModel

from hipfind.kernels.build import Program
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import Traced, least, most
from hipfind.kernels.invoker import (
    WORKSPACE_ALIGNMENT,
    Arg,
    ConstantArg,
    InvokerPlan,
    Launch,
    ScalarArg,
    TensorArg,
    TensorMap,
    TensorSlot,
    WorkspaceArg,
    WorkspacePart,
)
from hipfind.solvers.problem import Problem

ACCESS_BYTES = 16
"""The widest load or store of one thread, on every GPU."""

Value = TypeVar("Value", bound=BaseModel)


@dataclass(frozen=True)
class Step:
    """One launch. `grid` counts blocks, in up to three dimensions; blocks have one dimension."""

    program: Program
    kernel: str
    grid: tuple[int, ...]
    threads: int
    args: Sequence[Arg]
    lds_bytes: int = 0
    prepares: WorkspacePart | None = None
    """For a launch that reads only the weights: the part of the workspace that it fills for the other launches."""
    tensor_maps: tuple[TensorMap, ...] = ()

    def preparing(self, place: WorkspaceArg, size_bytes: int) -> Step:
        """This launch, marked as one that reads only the weights and fills that part of the workspace."""
        part = _value(WorkspacePart, workspace_offset=place.workspace_offset, size_bytes=size_bytes)
        return replace(self, prepares=part)

    @property
    def grid_xyz(self) -> tuple[int, int, int]:
        x, y, z = (*self.grid, 1, 1)[:3]
        return x, y, z


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step]
    workspace_bytes: int = 0
    alignment_bytes: int = ACCESS_BYTES
    """The widest access that the kernels make to the caller's tensors."""
    deterministic: bool = True
    """Whether the same inputs always give the same bits."""

    def fault(self, device: Device) -> str | None:
        """Why one of the launches cannot run on the device, or None."""
        faults = (device.target.launch_fault(s.grid_xyz, (s.threads, 1, 1), s.lds_bytes) for s in self.steps)
        return next(filter(None, faults), None)

    def programs(self, device: Device) -> dict[str, Program]:
        """What must be compiled, by code id."""
        return {step.program.code_id(device): step.program for step in self.steps}

    def scalars(self, problem: Problem) -> dict[str, float]:
        """The numbers that a call may pass, with their defaults."""
        taken = {arg.scalar for step in self.steps for arg in step.args if isinstance(arg, ScalarArg)}
        left_out = problem.optional_scalars - taken
        return {name: value for name, value in problem.scalars.items() if name not in left_out}

    def invoker(self, problem: Problem, device: Device) -> InvokerPlan:
        return InvokerPlan(
            format=2 if any(step.tensor_maps for step in self.steps) else 1,
            backend=device.target.backend,
            arch=device.target.arch,
            tensors={
                name: TensorSlot(
                    lengths=tensor.lengths,
                    strides=tensor.strides,
                    dtype=tensor.dtype,
                    access=access,
                    alignment_bytes=max(self.alignment_bytes, tensor.dtype.size),
                )
                for name, (tensor, access) in problem.operands.items()
            },
            scalars=self.scalars(problem),
            workspace_bytes=self.workspace_bytes,
            launches=tuple(
                Launch(
                    code=step.program.code_id(device),
                    kernel=step.kernel,
                    grid=step.grid_xyz,
                    block=(step.threads, 1, 1),
                    lds_bytes=step.lds_bytes,
                    args=tuple(step.args),
                    prepares=step.prepares,
                    tensor_maps=step.tensor_maps,
                )
                for step in self.steps
            ),
        )


class Workspace:
    """Hands out aligned parts of a plan's workspace."""

    def __init__(self) -> None:
        self.size_bytes = 0

    def take(self, size_bytes: int) -> WorkspaceArg:
        start = round_up(self.size_bytes, WORKSPACE_ALIGNMENT)
        self.size_bytes = start + size_bytes
        return workspace_arg(start)


def _value(kind: type[Value], **fields: int | DType | tuple[int, ...]) -> Value:
    """Validation would turn a traced integer into a plain one, and so hold a family's invoker to that value."""
    numbers = (number for each in fields.values() for number in (each if isinstance(each, tuple) else (each,)))
    return kind.model_construct(None, **fields) if Traced in map(type, numbers) else kind(**fields)


def workspace_arg(offset_bytes: int) -> WorkspaceArg:
    return _value(WorkspaceArg, workspace_offset=offset_bytes)


def tensor_arg(name: str) -> TensorArg:
    return TensorArg(tensor=name)


def index_type(*counts: int) -> DType:
    """32-bit indices where every count fits with room to run a little past its end, else 64-bit ones."""
    return DType.INT32 if most(*counts) < 2**31 - 2**24 else DType.INT64


def integers(dtype: DType, *values: int) -> ConstantArg:
    """One argument: an integer, or a struct of several. Refuses a value that the type would silently cut."""
    limits = {DType.INT32: range(-(2**31), 2**31), DType.UINT32: range(2**32), DType.UINT64: range(2**64)}
    fits = limits.get(dtype, range(-(2**63), 2**63))
    if least(*values) < fits.start or most(*values) >= fits.stop:
        raise OverflowError(f"{values} do not all fit {dtype}")
    return _value(ConstantArg, dtype=dtype, value=values[0] if len(values) == 1 else values)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def divisor(value: int) -> tuple[int, int, int]:
    """The three 32-bit fields of the platform header's `hf::Divisor`, for 0 < value < 2^31."""
    shift = (value - 1).bit_length()
    multiplier = 2**32 * ((1 << shift) - value) // value + 1
    return value, (multiplier + 2**31) % 2**32 - 2**31, shift
