"""The steps as tile/loader.h and tile/writer.h compute them: their LDS, their cost and their arguments."""

from __future__ import annotations

from math import gcd
from typing import Any

from hipfind.kernels.build import BuildValue
from hipfind.kernels.chips import Feature
from hipfind.kernels.device import Target
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Arg
from hipfind.solvers import steps
from hipfind.solvers.common.tiling import FRAGMENT, Tiling
from hipfind.solvers.plan import ACCESS_BYTES, Step, Workspace, round_up
from hipfind.solvers.steps.arguments import epilogue_args, epilogue_params, prologue_args, prologue_params
from hipfind.solvers.steps.launches import MOMENTS_BYTES, merging_step, statistics_params, take_partials
from hipfind.solvers.steps.problem import element_wise, step_of

TILE_STEPS = (
    steps.ELEMENT_WISE_LOADS | steps.PADDING | steps.ELEMENT_WISE_STORES | steps.GATED_ACTIVATION | steps.STATISTICS
)
TERM_BYTES = 8
"""Of one channel's scale and bias."""
_MOST_TERM_CHANNELS = 4096
"""Their terms leave half of the smallest LDS to the tiles."""
_LEAST_TILE_M = 64
_SIMPLE_ACTIVATIONS = ("relu", "relu6", "leaky_relu")


class TileSteps:
    def __init__(self, problem: Any) -> None:
        """`problem` is a FusedProblem with tensors `x` and `y`, whose second axis is the channels, and `groups`."""
        self.problem, last = problem, problem.stores[-1] if problem.stores else None
        self.loads = element_wise(problem.loads) if problem.loads else ()
        """Those that change x, which must then pass through registers."""
        self.statistics = last if type(last) is steps.Statistics else None
        self.glu = last if type(last) is steps.Glu else None
        self.halves = 2 if self.glu else 1
        """How many of the product's columns make one channel of y."""

    @property
    def needs_whole_sums(self) -> bool:
        """Whether only the writer can finish the sums, and neither a split's second launch nor a kernel's rare path."""
        return bool(self.statistics or self.glu)

    @property
    def images(self) -> int:
        """How many have statistics of their own."""
        return self.problem.y.lengths[0] if self.statistics and self.statistics.per == "image" else 1

    def are_computed(self, pixels: int) -> bool:
        """Whether some tile computes them all, in a product of so many pixels."""
        problem = self.problem
        has_halves = not self.glu or (problem.groups == 1 and problem.y.lengths[1] >= FRAGMENT)
        fits = self._term_channels <= _MOST_TERM_CHANNELS and self._keeps_images_apart(pixels, _LEAST_TILE_M)
        return problem.step_kinds <= TILE_STEPS and has_halves and fits

    def _keeps_images_apart(self, pixels: int, tile_m: int) -> bool:
        return self.images == 1 or pixels // self.images % tile_m == 0

    def misfit(self, tiling: Tiling, pixels: int, has_loading_waves: bool) -> str | None:
        if tiling.wave_n % (FRAGMENT * self.halves):
            return "a wave must have both halves of a gated activation"
        if self.statistics and has_loading_waves:
            return "a tile's statistics need a barrier that loading waves would not meet"
        if not self._keeps_images_apart(pixels, tiling.tile_m):
            return "a tile would have pixels of two images, each with its own statistics"
        return None

    @property
    def _term_channels(self) -> int:
        has_terms = self.loads and any(term.per == "channel" for step in self.loads for term in step.terms.values())
        return round_up(self.problem.x.lengths[1], 4) if has_terms else 0

    @property
    def _run_elements(self) -> int:
        return int(ACCESS_BYTES // self.problem.dtype.size)

    def _moments_bytes(self, tiling: Tiling) -> int:
        return tiling.waves_m * tiling.tile_n * MOMENTS_BYTES if self.statistics else 0

    def lds_bytes(self, tiling: Tiling) -> int:
        return self._moments_bytes(tiling) + self._term_channels * TERM_BYTES

    def load_registers(self, runs: int, target: Target) -> int:
        """What they add for so many runs of x: the runs, if those were not held, their gates, and one in fp32."""
        if not self.loads:
            return 0
        held = target.has(Feature.ASYNC_COPY) + bool(step_of(steps.Gate, self.loads))
        return 4 * runs * held + 3 * self._run_elements

    @property
    def load_instructions(self) -> int:
        """For each element of x: about one for each step, two to convert and mask it, and more for a curve."""
        activate = step_of(steps.Activate, self.loads)
        is_curved = activate is not None and activate.activation not in _SIMPLE_ACTIVATIONS
        return len(self.loads) + 2 * bool(self.loads) + 8 * is_curved

    def build_params(self, tiling: Tiling, first_byte: int, group_channels: int) -> dict[str, BuildValue]:
        """Their LDS starts at `first_byte`. A group has that many channels of x."""
        terms_at = (first_byte + self._moments_bytes(tiling)) // DType.FP32.size
        return {
            **prologue_params(self.problem),
            **epilogue_params(self.problem),
            **(self.glu.build_params if self.glu else {}),
            **(statistics_params(self.statistics) if self.statistics else {}),
            "MOMENTS_AT": first_byte // MOMENTS_BYTES if self.statistics else 0,
            "TERMS_AT": terms_at if self._term_channels else 0,
            "TERM_WIDTH": gcd(group_channels, self._run_elements) if self.loads else 1,
        }

    def arguments(self, workspace: Workspace, parts: int) -> tuple[list[Arg], list[Step]]:
        """The kernel's last arguments, and the launches after it. A channel's pixels lie in so many tiles."""
        args = [*prologue_args(self.problem), *epilogue_args(self.problem)]
        if not self.statistics:
            return args, []
        partials = take_partials(workspace, self.statistics, self.problem.y, parts // self.images)
        return [*args, partials], [merging_step(self.statistics, self.problem.y, partials, parts // self.images)]
