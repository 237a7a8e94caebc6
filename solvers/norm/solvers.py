"""The solvers of all the norms."""

from hipfind.solvers.norm.batch import solvers as batch
from hipfind.solvers.norm.group import solvers as group

SOLVERS = (*batch.SOLVERS, *group.SOLVERS)
