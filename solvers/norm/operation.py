"""The norm operations."""

from hipfind.solvers.norm.batch import miopen as batch
from hipfind.solvers.norm.group import miopen as group
from hipfind.solvers.norm.problem import BatchnormProblem, GroupnormProblem, LayernormProblem, RmsnormProblem
from hipfind.solvers.operation import AnyOperation, MiopenSpellings, Operation

NORMS: tuple[AnyOperation, ...] = (
    Operation(BatchnormProblem, MiopenSpellings(("bnorm",), batch.read_line, batch.write_line, batch.write_key)),
    Operation(GroupnormProblem, MiopenSpellings(("groupnorm",), group.read_line, group.write_line)),
    Operation(LayernormProblem),
    Operation(RmsnormProblem),
)
