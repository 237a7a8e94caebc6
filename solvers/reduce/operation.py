"""The reduce operation."""

from hipfind.solvers.operation import MiopenSpellings, Operation
from hipfind.solvers.reduce.miopen import read_line, write_key, write_line
from hipfind.solvers.reduce.problem import ReduceProblem

REDUCE = Operation(ReduceProblem, MiopenSpellings(("reduce",), read_line, write_line, write_key))
