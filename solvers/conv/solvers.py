"""The built-in convolution solvers."""

from dataclasses import replace
from functools import lru_cache

from hipfind.kernels.tensor import Tensor, channels_last
from hipfind.solvers.common.transposing import Transposing
from hipfind.solvers.conv.direct.dynamic import ConvDirectDynamic
from hipfind.solvers.conv.direct.solver import ConvDirect, ConvDirectWeights
from hipfind.solvers.conv.igemm.solver import ConvIgemm, ConvIgemm3xTf32, ConvIgemmDynamic
from hipfind.solvers.conv.naive import ConvNaive
from hipfind.solvers.conv.patch.solver import ConvPatch
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.conv.tma.data import ConvTma
from hipfind.solvers.conv.tma.planes import ConvTmaPlanes
from hipfind.solvers.conv.winograd import ConvWinograd
from hipfind.solvers.steps.then_epilogue import ThenEpilogue


@lru_cache(maxsize=256)
def with_channels_last(problem: ConvProblem) -> ConvProblem:
    layout = channels_last(problem.x.rank)
    x, w, y = (Tensor.packed(tensor.lengths, tensor.dtype, layout) for tensor in (problem.x, problem.w, problem.y))
    return replace(problem, x=x, w=w, y=y)


_DATA_SOLVERS = (
    ConvIgemm(),
    ConvIgemmDynamic(),
    ConvIgemm3xTf32(),
    ConvPatch(),
    ConvTma(),
    ConvTmaPlanes(),
    ConvDirect(),
    ConvDirectDynamic(),
    ConvWinograd("conv_winograd", ConvIgemm(), listed=2),
    ConvWinograd("conv_winograd_3xtf32", ConvIgemm3xTf32(), listed=2),
    Transposing("conv_igemm_transposed", ConvIgemm(), with_channels_last, listed=2),
    Transposing("conv_boxes_transposed", ConvTma(), with_channels_last, listed=2),
)
"""Those that compute forward and backward data, whatever else they do."""
SOLVERS = (*_DATA_SOLVERS, ConvDirectWeights(), ConvNaive(), *map(ThenEpilogue, _DATA_SOLVERS))
FUSING_WRAPPER = ThenEpilogue
