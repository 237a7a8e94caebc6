"""The linear operation."""

from hipfind.solvers.linear.problem import LinearProblem
from hipfind.solvers.operation import Operation

LINEAR = Operation(LinearProblem)
