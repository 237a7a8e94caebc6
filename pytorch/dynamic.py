"""Kernels for shapes that have not been measured: planned in this process, on binaries that many shapes share."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import chain, takewhile
from typing import Any, NamedTuple

from hipfind.kernels.compiler import Compiler
from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.plan import Plan
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import solvers_for
from hipfind.solvers.solver import Config, Solver
from hipfind.torch.launching import Kernel

_FAR_FROM_THE_ROOF = 4
_ALLOWANCE_US = {"conv": 500.0, "batchnorm": 100.0}
"""A vendor's library spends at least about this long on a new shape, and PyTorch's own kernels nothing."""
_LEAST_ALLOWANCE_US = 20.0
_WORTH_A_COMPILE = 1.5
"""A binary that is already here is taken unless another is estimated to be this many times as fast."""


class _Option(NamedTuple):
    estimate_us: float
    solver: Solver[Any]
    config: Config


class DynamicKernels:
    """A family is the problems that differ only in batch and image size. Its first problem chooses the binary, and the
    others keep to that one wherever it fits, even if another would be a little faster."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._compiler: Compiler | None = None
        self._codes: dict[str, bytes] = {}
        self._firsts: dict[Hashable, _Option] = {}

    def kernel(self, problem: Problem, deterministic: bool, only_if_fast: bool) -> Kernel | str:
        """The kernel, or why there is none."""
        family, device = _family(problem), self._device
        first = self._firsts.get(family)
        if first and first.solver.why_inapplicable(problem, device) is None:
            options = sorted(self._options(problem, first.solver), key=lambda option: option.estimate_us)
            if first.solver.accepts(problem, device, first.config):
                options.append(first._replace(estimate_us=first.solver.estimate_us(problem, device, first.config)))
            for option, plan in self._plans(problem, options, deterministic):
                if self._is_built(plan):
                    return self._built(problem, option, plan, only_if_fast)
        solvers = [each for each in solvers_for(problem) if each.dynamic and not each.why_inapplicable(problem, device)]
        options = [option for solver in solvers for option in self._options(problem, solver)]
        options.sort(key=lambda option: option.estimate_us)
        plans = self._plans(problem, options, deterministic)
        if (best := next(plans, None)) is None:
            return "no dynamic solver takes it"
        close = takewhile(lambda each: each[0].estimate_us <= _WORTH_A_COMPILE * best[0].estimate_us, plans)
        option, plan = next((each for each in chain([best], close) if self._is_built(each[1])), best)
        self._firsts[family] = option
        return self._built(problem, option, plan, only_if_fast)

    def release(self) -> None:
        if self._compiler:
            self._compiler.close()
        self._compiler = None

    def _options(self, problem: Problem, solver: Solver[Any]) -> Iterator[_Option]:
        for config in solver.favourites(problem, self._device):
            yield _Option(solver.estimate_us(problem, self._device, config), solver, config)

    def _plans(self, problem: Problem, options: list[_Option], deterministic: bool) -> Iterator[tuple[_Option, Plan]]:
        for option in options:
            plan = option.solver.plan(problem, self._device, option.config)
            if not plan.fault(self._device) and (plan.deterministic or not deterministic):
                yield option, plan

    def _is_built(self, plan: Plan) -> bool:
        return plan.programs(self._device).keys() <= self._codes.keys()

    def _built(self, problem: Problem, option: _Option, plan: Plan, only_if_fast: bool) -> Kernel | str:
        if only_if_fast and option.estimate_us > self._slowest_us(problem):
            return "it is not measured yet, and its dynamic kernel would be slow"
        programs = plan.programs(self._device)
        if missing := programs.keys() - self._codes.keys():
            self._compiler = self._compiler or Compiler(self._device)
            futures = {code_id: self._compiler.submit(programs[code_id]) for code_id in missing}
            self._codes |= {code_id: future.result().code for code_id, future in futures.items()}
        return Kernel(option.solver.id, plan.invoker(problem, self._device), self._codes.__getitem__)

    def _slowest_us(self, problem: Problem) -> float:
        device = self._device
        compute_us = roofline.vector_us(device, problem.flops / 2)
        if problem.operation == "conv" and problem.dtype.size == 2:
            rate = roofline.matrix_macs_per_cu_cycle(device) * device.compute_units
            compute_us = roofline.cycles_us(device, problem.flops / 2 / rate)
        roof_us = max(compute_us, roofline.memory_us(device, problem.moved_bytes))
        return _FAR_FROM_THE_ROOF * roof_us + _ALLOWANCE_US.get(problem.operation, _LEAST_ALLOWANCE_US)


def _family(problem: Problem) -> Hashable:
    """The options, and of each tensor the type, the channels and the order of the axes."""
    fields = problem.to_json()
    tensors = tuple(
        (name, tensor.dtype, tensor.lengths[1:2], tensor.is_channels_first, tensor.lengths if name == "w" else None)
        for name, (tensor, _) in problem.operands.items()
    )
    return tensors, repr([value for value in fields.values() if not isinstance(value, dict)])
