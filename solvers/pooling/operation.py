"""The pooling operation."""

from hipfind.solvers.operation import MiopenSpellings, Operation
from hipfind.solvers.pooling.miopen import read_line, write_key, write_line
from hipfind.solvers.pooling.problem import PoolingProblem

POOLING = Operation(PoolingProblem, MiopenSpellings(("pool",), read_line, write_line, write_key))
