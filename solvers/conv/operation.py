"""The conv operation."""

from hipfind.solvers.conv.fused_driver import FUSED_BASE_STARTS, read_line, write_line
from hipfind.solvers.conv.miopen_key import write_key
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.operation import MiopenSpellings, Operation

CONV = Operation(ConvProblem, MiopenSpellings(("conv", *FUSED_BASE_STARTS), read_line, write_line, write_key))
