"""The group norm operation."""

from hipfind.solvers.groupnorm.miopen import read_line, write_line
from hipfind.solvers.groupnorm.problem import GroupnormProblem
from hipfind.solvers.operation import MiopenSpellings, Operation

GROUPNORM = Operation(GroupnormProblem, MiopenSpellings(("groupnorm",), read_line, write_line))
