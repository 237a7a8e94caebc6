"""The built-in solvers of Linear layers: those convolution solvers that suit a plain matrix product."""

from __future__ import annotations

import sys
from typing import Any

from hipfind.kernels.device import Device
from hipfind.solvers.common.wrapper import Wrapper
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.conv.solvers import SOLVERS as CONV_SOLVERS
from hipfind.solvers.linear.problem import LinearProblem
from hipfind.solvers.plan import Plan
from hipfind.solvers.solver import Config, Solver
from hipfind.solvers.steps.then_epilogue import ID_SUFFIX

_SUITABLE = ("conv_igemm", "conv_igemm_dynamic", "conv_igemm_3xtf32", "conv_boxes", "conv_naive")


class AsConvolution(Wrapper[Any]):
    """The convolution's operands have the same names and lie in the same memory, so its plan serves unchanged."""

    def __init__(self, solver: Solver[ConvProblem]) -> None:
        super().__init__(solver.id.replace("conv", "linear", 1), solver, file=None, listed=sys.maxsize)
        self.operation = LinearProblem.operation  # type: ignore[misc]
        self.__doc__ = f"{solver.id}, on the layer as a 1x1 convolution."

    def _inner(self, problem: LinearProblem) -> ConvProblem:
        return problem.convolution

    def stands_by(self, version: int, problem: LinearProblem, device: Device) -> bool:
        return self._solver.stands_by(version, problem.convolution, device)

    def estimate_us(self, problem: LinearProblem, device: Device, config: Config) -> float:
        return self._solver.estimate_us(problem.convolution, device, config)

    def plan(self, problem: LinearProblem, device: Device, config: Config) -> Plan:
        return self._solver.plan(problem.convolution, device, config)


SOLVERS = tuple(AsConvolution(solver) for solver in CONV_SOLVERS if solver.id.removesuffix(ID_SUFFIX) in _SUITABLE)
