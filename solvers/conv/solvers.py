"""The built-in convolution solvers."""

from dataclasses import replace
from functools import lru_cache

from hipfind.kernels.tensor import Tensor, channels_last
from hipfind.solvers.common.transposing import Transposing
from hipfind.solvers.conv.boxes.data import ConvBoxes
from hipfind.solvers.conv.boxes.planes import ConvBoxesPlanes
from hipfind.solvers.conv.boxes.weights import ConvBoxesWeights
from hipfind.solvers.conv.direct.dynamic import ConvDirectDynamic
from hipfind.solvers.conv.direct.solver import ConvDirect, ConvDirectWeights
from hipfind.solvers.conv.igemm.solver import ConvIgemm, ConvIgemm3xTf32, ConvIgemmDynamic
from hipfind.solvers.conv.naive import ConvNaive
from hipfind.solvers.conv.patch.solver import ConvPatch
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.conv.then_epilogue import ThenEpilogue
from hipfind.solvers.conv.winograd import ConvWinograd


@lru_cache(maxsize=256)
def with_channels_last(problem: ConvProblem) -> ConvProblem:
    layout = channels_last(problem.x.rank)
    x, w, y = (Tensor.packed(tensor.lengths, tensor.dtype, layout) for tensor in (problem.x, problem.w, problem.y))
    return replace(problem, x=x, w=w, y=y)


SOLVERS = (
    ConvIgemm(),
    ConvIgemmDynamic(),
    ConvIgemm3xTf32(),
    ConvPatch(),
    ConvBoxes(),
    ConvBoxesPlanes(),
    ConvBoxesWeights(),
    ConvDirect(),
    ConvDirectWeights(),
    ConvDirectDynamic(),
    ConvWinograd("conv_winograd", ConvIgemm(), listed=2),
    ConvWinograd("conv_winograd_3xtf32", ConvIgemm3xTf32(), listed=2),
    Transposing("conv_igemm_transposed", ConvIgemm(), with_channels_last, listed=2),
    Transposing("conv_boxes_transposed", ConvBoxes(), with_channels_last, listed=2),
    Transposing("conv_boxes_weights_transposed", ConvBoxesWeights(), with_channels_last, listed=2),
    ConvNaive(),
)
FUSING_WRAPPER = ThenEpilogue
