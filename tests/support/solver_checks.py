"""Checking solvers against their references on the cpu device, in each GPU family's form."""

import atexit
import random
from dataclasses import replace
from functools import cache

from hipfind.kernels.device import CPU_FORMS
from hipfind.solvers.find import Finder, FindOptions
from hipfind.solvers.find.proposals import Proposal, propose
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem
from hipfind.solvers.solver import Solver
from support.tools import THOROUGH


@cache
def finder(form=CPU_FORMS[0]):
    """One finder per form serves the whole run, since starting one takes longer than most checks."""
    shared = Finder(f"cpu:{form}")
    atexit.register(shared.close)
    return shared


def assert_right(problem, solver, config=None, form=CPU_FORMS[0]):
    """Runs one config, by default the solver's own choice, and returns its trial. `problem` may be a spelling."""
    problem = problem if isinstance(problem, Problem) else parse_problem(problem)
    trial = finder(form).check(problem, solver, config)
    assert trial.ok, (
        f"{solver.id} {trial.config} on cpu:{form}, {problem.network_config}: {trial.outcome}: {trial.message}"
    )
    return trial


def assert_right_on_random(make_problem, solver, cases, forms=CPU_FORMS, seed=0, any_config=True):
    """Checks `cases` problems from `make_problem(rng)`, skipping those that the solver rejects. Forms take turns.

    Each gets a random config, or else the default. Every new combination of build parameters costs a compile, so a
    run that is not thorough stops after half of the cases, once each form has had one.
    """
    rng = random.Random(f"{solver.id} {seed}")
    for case in range(cases if THOROUGH else max(cases // 2, min(cases, len(forms)))):
        form = forms[case % len(forms)]
        device = finder(form).device
        for _ in range(1000):
            problem = make_problem(rng)
            if solver.why_inapplicable(problem, device) is None:
                configs = list(solver.configs(problem, device)) if any_config else solver.shortlist(problem, device)[:1]
                config = rng.choice(configs) if configs else None
                if config is not None and isinstance(propose(problem, device, solver, config, FindOptions()), Proposal):
                    break
        else:
            raise AssertionError(f"{solver.id} took none of 1000 random problems on cpu:{form}")
        assert_right(problem, solver, config, form)


class Altered(Solver):
    """A built-in solver in which `alter` changes each step of the plan."""

    id = "altered"
    takes_fused = True

    def __init__(self, solver, alter):
        self.solver, self.alter, self.files, self.operation = solver, alter, solver.files, solver.operation

    def computes(self, problem):
        return self.solver.computes(problem)

    def estimate_us(self, problem, device, config):
        return 1.0

    def plan(self, problem, device, config):
        plan = self.solver.plan(problem, device, self.solver.shortlist(problem, device)[0])
        return replace(plan, steps=list(map(self.alter, plan.steps)))


def with_source_changed(solver, right, wrong, folder, form=CPU_FORMS[0]):
    """The solver with some text of its kernels, or of their headers, replaced. The copies are written to `folder`."""

    def alter(step):
        program = step.program
        body = program.source(finder(form).device.target).partition(program.params.defines)[2]
        if right not in body:
            return step
        (copy := folder / program.file.name).write_text(body.replace(right, wrong))
        return replace(step, program=replace(program, file=copy))

    return Altered(solver, alter)
