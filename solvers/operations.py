"""The operations that hipfind knows, by name and by MIOpenDriver base command."""

from hipfind.solvers.batchnorm.problem import BatchnormProblem
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.pooling.problem import PoolingProblem
from hipfind.solvers.problem import Problem, ProblemError
from hipfind.solvers.reduce.problem import ReduceProblem
from hipfind.solvers.spelling import shown

_BY_BASE_COMMAND: dict[str, type[Problem]] = {
    "conv": ConvProblem,
    "pool": PoolingProblem,
    "bnorm": BatchnormProblem,
    "reduce": ReduceProblem,
}
"""Each key is how the operation's base commands start."""

BASE_COMMAND_STARTS = tuple(_BY_BASE_COMMAND)
OPERATIONS: dict[str, type[Problem]] = {problem.operation: problem for problem in _BY_BASE_COMMAND.values()}


class OtherOperationError(ProblemError):
    """The text names an operation that hipfind does not have."""


def problem_class(operation: object) -> type[Problem]:
    if not isinstance(operation, str) or operation not in OPERATIONS:
        raise OtherOperationError(f"the operation must be one of {', '.join(OPERATIONS)}, not {shown(operation)}")
    return OPERATIONS[operation]


def problem_class_for_base(base: str) -> type[Problem]:
    for start, problem in _BY_BASE_COMMAND.items():
        if base.startswith(start):
            return problem
    raise OtherOperationError(
        f"{shown(base)} is not a base command that hipfind handles: those start with {', '.join(_BY_BASE_COMMAND)}"
    )
