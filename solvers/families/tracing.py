"""Making a family's invoker: a dynamic solver's own checks and plan, run on traced sizes."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from hipfind.kernels.device import Device
from hipfind.kernels.formulas import Trace
from hipfind.solvers.families.family import Family, Sizes
from hipfind.solvers.families.invoker import FamilyInvoker
from hipfind.solvers.families.variant import NoVariantError
from hipfind.solvers.plan import Plan
from hipfind.solvers.problem import Problem
from hipfind.solvers.solver import Config, Solver

_COMPARED_SIZES = 8
_LONGEST_BITS = 13


def runnable_plan(problem: Problem, device: Device, solver: Solver[Any], config: Config) -> Plan | None:
    """The plan, if it can be launched and would be right."""
    if problem.unsupported() or not solver.can_run(problem, device, config):
        return None
    try:
        plan = solver.plan(problem, device, config)
    except OverflowError:
        return None
    return None if plan.fault(device) else plan


def traced_invoker(
    family: Family,
    sizes: Sizes,
    device: Device,
    solver: Solver[Any],
    config: Config,
    static_lds_bytes: Mapping[str, int] = {},
    narrow: Callable[[Problem], object] | None = None,
) -> FamilyInvoker:
    """The invoker that holds at these sizes, and at all others where the solver goes the same way.

    `static_lds_bytes` is what the compiler gave each kernel, by name. `narrow` is run on the traced problem too, so
    the invoker holds only where it also goes the same way. Raises NoVariantError.
    """
    trace = Trace(sizes)
    try:
        problem = family.at(trace.inputs)
        if narrow:
            narrow(problem)
        plan = runnable_plan(problem, device, solver, config)
        if plan is None or any(
            step.lds_bytes + static_lds_bytes.get(step.kernel, 0) > device.target.lds_bytes for step in plan.steps
        ):
            raise ValueError("it cannot run at these sizes")
        if any(step.tensor_maps for step in plan.steps):
            raise ValueError("it has tensor maps")
        invoker = FamilyInvoker.of(trace, plan, problem, device)
        if not invoker.fits(sizes):
            raise ValueError("its arithmetic passes 64 bits")
        for other in (sizes, *islice(scattered_sizes(family, sizes), _COMPARED_SIZES)):
            if invoker.fits(other):
                matching_plan(family, other, device, solver, config, invoker)
    except Exception as error:  # a plug-in may do anything with a size
        raise NoVariantError(f"{solver.id} cannot be planned for open sizes: {error}") from error
    return invoker


def is_traceable(family: Family, sizes: Sizes, device: Device, solver: Solver[Any], config: Config) -> bool:
    """False too if the solver reads a size as a plain integer, which holds its invoker to that size."""
    try:
        invoker = traced_invoker(family, sizes, device, solver, config)
    except NoVariantError:
        return False
    near = [
        [(*sizes[:axis], length, *sizes[axis + 1 :]) for length in (sizes[axis] + 1, sizes[axis] - 1, 2 * sizes[axis])]
        for axis in family.open_axes
    ]
    return all(any(map(invoker.fits, others)) for others in near)


def matching_plan(
    family: Family, sizes: Sizes, device: Device, solver: Solver[Any], config: Config, invoker: FamilyInvoker
) -> Plan:
    """The solver's own plan at sizes that the invoker fits. Raises NoVariantError unless it has the same launches."""
    problem = family.at(sizes)
    plan = runnable_plan(problem, device, solver, config)
    if plan is None or plan.invoker(problem, device) != invoker.at(sizes):
        raise NoVariantError(f"the formulas do not give the plan of {solver.id} for {problem.network_config}")
    return plan


def scattered_sizes(family: Family, sizes: Sizes, seed: int = 0) -> Iterator[Sizes]:
    """An endless, repeatable series. Each open length stays, moves a little, or is drawn from tiny to very long."""
    rng, open_axes = random.Random(f"{family.key} {seed}"), family.open_axes

    def drawn(length: int) -> int:
        anywhere = round(2 ** rng.uniform(1, _LONGEST_BITS))
        return rng.choice((length, length + rng.randint(1, 9), length * rng.randint(2, 5), anywhere, anywhere))

    while True:
        yield tuple(drawn(length) if axis in open_axes else length for axis, length in enumerate(sizes))
