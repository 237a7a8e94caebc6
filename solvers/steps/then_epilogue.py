"""The route by which any solver serves any fused problem: the steps that it lacks are launches of their own."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from hipfind.kernels.device import Device
from hipfind.kernels.formulas import cached_unless_traced
from hipfind.solvers import roofline
from hipfind.solvers.common.wrapper import Wrapper, redirected
from hipfind.solvers.plan import ACCESS_BYTES, Plan, Workspace, tensor_arg
from hipfind.solvers.solver import Config, Solver
from hipfind.solvers.steps import ALL_STEPS
from hipfind.solvers.steps.launches import APPLY_FILE, STATISTICS_FILE, Stored, apply_step, statistics_steps
from hipfind.solvers.steps.problem import element_wise, summing_step
from hipfind.solvers.steps.statistics import SummingStep
from hipfind.solvers.steps.step import PREFIXES, ElementWiseStep, StepList

ID_SUFFIX = "_then_epilogue"


class ThenEpilogue(Wrapper[Any]):
    """The load steps write a copy of x, and the store steps read the solver's output, which is thus rounded twice.

    The problem is a FusedProblem with tensors `x` and `y`, whose second axis is the channels.
    """

    def __init__(self, solver: Solver[Any]) -> None:
        super().__init__(solver.id + ID_SUFFIX, solver, APPLY_FILE, listed=2)
        self.files = (*self.files, STATISTICS_FILE)
        self.takes_fused, self.only_fused, self.steps = True, True, ALL_STEPS
        self.__doc__ = f"{solver.id}, with some of the steps as launches before and after it."

    def computes(self, problem: Any) -> bool:
        return True

    def _inner(self, problem: Any) -> Any:
        return _partly_fused(self._solver, problem)

    def reject(self, problem: Any, device: Device) -> str | None:
        if not problem.is_fused:
            return "the problem has no steps"
        if self._inner(problem) == problem:
            return f"{self._solver.id} computes these steps at next to no cost"
        return super().reject(problem, device)

    def stands_by(self, version: int, problem: Any, device: Device) -> bool:
        return version == self.version or self._solver.stands_by(version, self._inner(problem), device)

    def estimate_us(self, problem: Any, device: Device, config: Config) -> float:
        inner = self._inner(problem)
        loads, stores, statistics = _left_over(problem, inner)
        sums, output = (each.operands[_output_name(each)].tensor.elements for each in (inner, problem))
        reread = bool(statistics and statistics.names("in"))
        passes = (
            (loads, 1, problem.x.elements + inner.x.elements),
            (stores, 1, sums + (1 + len(problem.element_terms) - reread) * output),
            (statistics, 2, (1 + reread) * output),
        )
        return self._solver.estimate_us(inner, device, config) + sum(
            launches * roofline.LAUNCH_US + roofline.memory_us(device, elements * problem.dtype.size)
            for needed, launches, elements in passes
            if needed
        )

    def plan(self, problem: Any, device: Device, config: Config) -> Plan:
        inner = self._inner(problem)
        plan, workspace = self._solver.plan(inner, device, config), Workspace()
        workspace.take(plan.workspace_bytes)
        loads, stores, statistics = _left_over(problem, inner)
        name = _output_name(problem)
        stored = partial(Stored, vectors="along_channels" if self.dynamic else "any")
        output = sums = stored(problem.operands[name].tensor, tensor_arg(name))
        before, after, places = [], [], {}
        if loads:
            places["x"] = workspace.take(inner.x.span_bytes)
            x = stored(problem.x, tensor_arg("x"))
            before.append(apply_step(loads, PREFIXES["loads"], x, stored(inner.x, places["x"])))
        if inner.y.lengths != problem.y.lengths:
            places["y"] = workspace.take(inner.y.span_bytes)
            sums = stored(inner.y, places["y"])
        if stores:
            after.append(apply_step(stores, PREFIXES["stores"], sums, output))
        if statistics:
            after += statistics_steps(statistics, output, device, workspace)
        steps = [*before, *redirected(plan.steps, places), *after]
        alignment_bytes = max(plan.alignment_bytes, ACCESS_BYTES)
        return replace(plan, steps=steps, workspace_bytes=workspace.size_bytes, alignment_bytes=alignment_bytes)


def _output_name(problem: Any) -> str:
    return "y" if problem.direction == "forward" else "dx"


@cached_unless_traced
def _partly_fused(solver: Solver[Any], problem: Any) -> Any:
    """The problem with the steps that the solver keeps: as many as it computes.

    Where it computes all, the load steps or else the last store step still get a launch, which may be the faster way.
    If there is no such step, the result is the problem itself.
    """
    loads, stores = problem.loads, problem.stores
    padding = loads[len(element_wise(loads)) :]
    is_costly = bool(element_wise(loads)) or not all(isinstance(step, ElementWiseStep) for step in stores)
    if not is_costly and solver.computes(problem):
        return problem
    ways = [(padding, stores), (loads, element_wise(stores)), (padding, element_wise(stores))]
    ways += [((), stores), ((), element_wise(stores)), (padding, ())]
    choices = (problem.with_steps(*way) for way in ways if way != (loads, stores))
    return next(filter(solver.computes, choices), None) or problem.with_steps((), ())


def _left_over(problem: Any, inner: Any) -> tuple[StepList, StepList, SummingStep | None]:
    """The load steps, the store steps and the statistics that need launches."""
    loads, stores = (problem.loads[: len(problem.loads) - len(inner.loads)], problem.stores[len(inner.stores) :])
    statistics = summing_step(stores)
    return loads, stores[:-1] if statistics else stores, statistics
