"""The operations that hipfind knows, and what each says of its problems."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hipfind.solvers.conv.operation import CONV
from hipfind.solvers.linear.operation import LINEAR
from hipfind.solvers.norm.operation import NORMS
from hipfind.solvers.operation import AnyOperation
from hipfind.solvers.pooling.operation import POOLING
from hipfind.solvers.problem import Problem, ProblemError
from hipfind.solvers.reduce.operation import REDUCE
from hipfind.solvers.spelling.driver_line import DriverLine
from hipfind.solvers.spelling.values import shown

if TYPE_CHECKING:
    from hipfind.solvers.common.reference import Reference

_ALL: tuple[AnyOperation, ...] = (CONV, LINEAR, POOLING, *NORMS, REDUCE)
OPERATIONS = {operation.name: operation for operation in _ALL}
_BY_BASE_START = {start: each.miopen for each in _ALL if each.miopen for start in each.miopen.base_starts}
BASE_COMMAND_STARTS = tuple(_BY_BASE_START)


class OtherOperationError(ProblemError):
    """The text names an operation that hipfind does not have."""


def problem_class(operation: object) -> type[Problem]:
    if not isinstance(operation, str) or operation not in OPERATIONS:
        raise OtherOperationError(f"the operation must be one of {', '.join(OPERATIONS)}, not {shown(operation)}")
    return OPERATIONS[operation].problem


def operation_of(problem: Problem) -> AnyOperation:
    return OPERATIONS[problem.operation]


def reference_for(problem: Problem) -> Reference:
    return operation_of(problem).reference(problem)


def read_driver_line(line: DriverLine) -> list[Problem]:
    """One problem for each direction that the line names."""
    for start, miopen in _BY_BASE_START.items():
        if line.base.startswith(start):
            return miopen.read_line(line)
    raise OtherOperationError(
        f"{shown(line.base)} is not a base command that hipfind handles: those start with {', '.join(_BY_BASE_START)}"
    )


def driver_command(problem: Problem) -> str | None:
    """The MIOpenDriver line, or None where no line can express the problem."""
    miopen = operation_of(problem).miopen
    return miopen.write_line(problem) if miopen else None


def miopen_key(problem: Problem) -> str | None:
    """MIOpen's key for the problem. It loses information, so it is an alias only."""
    miopen = operation_of(problem).miopen
    return miopen.write_key(problem) if miopen and miopen.write_key else None
