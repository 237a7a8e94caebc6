"""The steps in a kernel whose tiles are boxes of pixels that TMA moves (kernels/src/steps/in_boxes.h)."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from hipfind.kernels.build import BuildValue
from hipfind.kernels.invoker import Arg
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.plan import Step, Workspace, ceil_div
from hipfind.solvers.steps.arguments import epilogue_args, epilogue_params, prologue_args, prologue_params
from hipfind.solvers.steps.element_wise import Activate, Gate
from hipfind.solvers.steps.gradients import Mask, NormSums
from hipfind.solvers.steps.launches import merging_step, statistics_params, summing_inputs, take_partials
from hipfind.solvers.steps.problem import FusedProblem, element_wise, step_of, summing_step
from hipfind.solvers.steps.reshaping import AxisWindows, Glu, MaxPool

MOST_POOL_TAPS = 9
_SIMPLE_ACTIVATIONS = ("none", "relu", "relu6", "leaky_relu")
_BOX_CYCLES, _ROW_CYCLES, _LONE_GROUP_COST = 400, 4.5, 1.5
"""What a scale, a bias and a SiLU as load steps add to the products of a box, and to each of its rows, and how much
longer one group of waves takes over the rows than two. They were fitted to trials on an H200."""
_SIMPLE_SHARE = 0.4
"""Of those cycles, for load steps with no exponential. A guess."""


class BoxAxis(NamedTuple):
    box: int
    """In pixels of one phase."""
    phases: int
    input_step: int
    """From one pixel's place in the input to the next one's."""
    input_length: int
    length: int
    """Of the sums."""
    per_image: int
    """The input's places in each image, on the axis along which the images follow each other. Elsewhere 0."""
    pooling: AxisWindows

    @property
    def windows(self) -> int:
        """The outputs in a box."""
        return self.pooling.within(self.box)

    @property
    def fields(self) -> tuple[int, ...]:
        return *self[:6], *self.pooling[1:], self.windows, self.pooling.boxes(self.box)


class StepsInBoxes:
    """What a problem's steps add to such a kernel's launch."""

    def __init__(self, problem: FusedProblem) -> None:
        self._problem, self._loads, stores = problem, element_wise(problem.loads), problem.stores
        self.glu, self.pool, self.statistics = (
            step_of(Glu, stores),
            step_of(MaxPool, stores),
            summing_step(stores),
        )

    @property
    def by_image(self) -> bool:
        """Whether a box must lie in one image."""
        return self.statistics is not None and self.statistics.by_image

    @property
    def needs_registers(self) -> bool:
        """Whether they hold many values while all the sums of a panel, or more, are live."""
        return bool(self._loads or self.pool or set(self._problem.element_terms) - {"residual"})

    @property
    def boxes_per_slot(self) -> int:
        """The tensors of the store steps arrive where a panel leaves, and the output takes the place of the first."""
        return max(1, len(self._problem.element_terms))

    @property
    def lds_bytes_per_channel(self) -> int:
        """For each of the input's channels."""
        return 8 * any(step.terms and step != Gate() for step in self._loads)

    def load_cycles(self, rows: int, groups: int) -> float:
        """For a box of the input that one or two groups of waves share."""
        if not self._loads:
            return 0
        activate = step_of(Activate, self._loads)
        share = 1 if activate and activate.activation not in _SIMPLE_ACTIVATIONS else _SIMPLE_SHARE
        return share * (_BOX_CYCLES + rows * _ROW_CYCLES * (_LONE_GROUP_COST if groups == 1 else 1))

    def gate_rows(self, axes: Sequence[BoxAxis]) -> int:
        """The most images that a box touches, if their gates are loaded with it."""
        if Gate() not in self._loads:
            return 0
        [axis] = (each for each in axes if each.per_image)
        return min(ceil_div(axis.box - 1, axis.per_image) + 1, axis.input_length // axis.per_image)

    @property
    def cycles_per_column(self) -> int:
        """Of writing a panel."""
        cycles = 2 + len(self._problem.element_terms) + 4 * (self._problem.activation not in _SIMPLE_ACTIVATIONS)
        return cycles + bool(self.glu or self.pool) + (len(self.statistics.names("out")) if self.statistics else 0)

    def build_params(self, axes: Sequence[BoxAxis], reads_padding: bool) -> dict[str, BuildValue]:
        return {
            **prologue_params(self._problem),
            **epilogue_params(self._problem),
            **(self.glu.build_params if self.glu else {}),
            **(statistics_params(self.statistics) if self.statistics else {}),
            "WITH_RESIDUAL": self._problem.residual,
            "WITH_MASK": step_of(Mask, self._problem.stores) is not None,
            "WITH_NORM_INPUT": isinstance(self.statistics, NormSums),
            "WITH_GATE": Gate() in self._loads,
            "GATE_ROWS": self.gate_rows(axes),
            "READS_PADDING": reads_padding,
            "POOL_TAPS": prod(self.pool.window) if self.pool else 0,
            "BOX_AXES": tuple(number for axis in axes for number in axis.fields),
            "BOX_ROWS": prod(axis.box for axis in axes),
            "WINDOWS": prod(axis.windows for axis in axes),
        }

    def args_and_launches(self, output: Tensor, parts: int, workspace: Workspace) -> tuple[list[Arg], list[Step]]:
        """The kernel's last arguments, and the launches that follow it. The statistics have so many parts in all."""
        args = [*prologue_args(self._problem), *epilogue_args(self._problem)]
        if not self.statistics:
            return args, []
        parts //= output.lengths[0] if self.by_image else 1
        partials = take_partials(workspace, self.statistics, output, parts)
        args += [partials, *summing_inputs(self.statistics)]
        return args, [merging_step(self.statistics, output, partials, parts)]
