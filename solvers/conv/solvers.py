"""The built-in convolution solvers."""

from hipfind.solvers.conv.direct import ConvDirect, ConvDirectWeights
from hipfind.solvers.conv.naive import ConvNaive

SOLVERS = (
    ConvDirect(),
    ConvDirectWeights(),
    ConvNaive(),
)  # fmt: skip
