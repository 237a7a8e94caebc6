"""The solvers of all the norms."""

from hipfind.solvers.norm.batch import solvers as batch
from hipfind.solvers.norm.group import solvers as group
from hipfind.solvers.norm.layer import solvers as layer

SOLVERS = (*batch.SOLVERS, *group.SOLVERS, *layer.SOLVERS)
