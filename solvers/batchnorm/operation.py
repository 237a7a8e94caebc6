"""The batchnorm operation."""

from hipfind.solvers.batchnorm.miopen import read_line, write_key, write_line
from hipfind.solvers.batchnorm.problem import BatchnormProblem
from hipfind.solvers.operation import MiopenSpellings, Operation

BATCHNORM = Operation(BatchnormProblem, MiopenSpellings(("bnorm",), read_line, write_line, write_key))
