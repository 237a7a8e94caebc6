"""The built-in convolution solvers."""

from hipfind.solvers.conv.naive import ConvNaive

SOLVERS = (
    ConvNaive(),
)  # fmt: skip
