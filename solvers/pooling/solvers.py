"""The pooling solvers."""

from functools import lru_cache

from hipfind.kernels.tensor import channels_last
from hipfind.solvers.common.transposing import Transposing
from hipfind.solvers.pooling.direct import Direct, DirectStatic
from hipfind.solvers.pooling.problem import PoolingProblem
from hipfind.solvers.pooling.separable import Separable
from hipfind.solvers.pooling.tiled import Staged, Tiled
from hipfind.solvers.pooling.wide import Wide


@lru_cache(maxsize=256)
def _channels_last(problem: PoolingProblem) -> PoolingProblem:
    return problem.in_layout(channels_last(problem.x.rank))


SOLVERS = (
    Direct(),
    DirectStatic(),
    Tiled(),
    Staged(),
    Wide(),
    Separable(),
    Transposing("pool_tiled_transposed", Tiled(), _channels_last),
    Transposing("pool_wide_transposed", Wide(), _channels_last),
)
