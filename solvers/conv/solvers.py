"""The built-in convolution solvers."""

from hipfind.solvers.conv.direct import ConvDirect, ConvDirectWeights
from hipfind.solvers.conv.igemm import ConvIgemm, ConvIgemmDynamic
from hipfind.solvers.conv.naive import ConvNaive
from hipfind.solvers.conv.patch import ConvPatch

SOLVERS = (
    ConvIgemm(),
    ConvIgemmDynamic(),
    ConvPatch(),
    ConvDirect(),
    ConvDirectWeights(),
    ConvNaive(),
)  # fmt: skip
