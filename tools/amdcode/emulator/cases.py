"""Which problems and configs are emulated, and running them in a child process."""

from __future__ import annotations

import itertools
import multiprocessing
import random
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Literal, NamedTuple

from amdcode.emulator.comparison import what_is_wrong
from amdcode.emulator.errors import KernelFaultError, NotEmulatedError
from amdcode.emulator.runtime import EmulatedRuntime
from amdcode.emulator.translator import load_tinygrad
from amdcode.isa.choices import NHWC
from hipfind.kernels.device import Device
from hipfind.kernels.errors import CompileError
from hipfind.solvers.parse import parse_problems
from hipfind.solvers.plan import Plan
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import examples
from hipfind.solvers.solver import Config, Solver

PROBLEMS = (
    f"convfp16 -n 2 -c 24 -H 7 -W 9 -k 40 -y 3 -x 3 -p 1 -q 1 {NHWC}",
    f"convbfp16 -n 2 -c 24 -H 7 -W 9 -k 40 -y 3 -x 3 -p 1 -q 1 {NHWC}",
    "convfp16 -n 2 -c 19 -H 9 -W 7 -k 21 -y 3 -x 2 -p 1 -q 0 -u 2 -v 1",
    "convfp16 -n 2 -c 40 -H 9 -W 14 -k 21 -y 3 -x 3 -p 1 -q 1 -F 1",  # a patch that is loaded in pairs of columns
    "convfp16 -n 2 -c 9 -H 5 -W 8 -k 21 -y 2 -x 3 -p 1 -q 1 -F 4",  # runs that are shifted out of aligned words
    "convbfp16 -n 2 -c 20 -H 5 -W 6 -k 12 -y 4 -x 4 -p 1 -q 1 -u 2 -v 2 -m trans",
    "convfp16 -n 1 -c 32 -H 5 -W 7 -k 32 -y 3 -x 3 -p 1 -q 1 -u 2 -v 1 -F 3",  # stages that lie within one tap
    f"convfp16 -n 2 -c 12 -H 9 -W 11 -k 12 -y 3 -x 3 -p 1 -q 1 -g 12 {NHWC} -F 4",
    "bnormfp64 -n 5 -c 3 -H 9 -W 11 -m 1 -F 1 -s 1 -r 1",
    '{"operation": "batchnorm", "direction": "training", "residual": true, "activation": "relu",'
    ' "x": {"lengths": [3, 4, 12, 14], "layout": "NCHW", "dtype": "fp16"}}',
    '{"operation": "groupnorm", "direction": "forward", "groups": 4, "activation": "silu",'
    ' "x": {"lengths": [2, 32, 7, 9], "layout": "NHWC", "dtype": "fp16"}}',
    "reducefp64 -D 5,731 -R 1 -O 7",
    "bnormfp16 -n 5 -c 3 -H 19 -W 23 -m 1 -F 0 -b 1 -s 1",
    "reducebfp16 -D 5,1531 -R 1 -O 5",
)
"""What each operation's examples leave out."""
_MOST_DRAWS = 2000


class EmulatedCase(NamedTuple):
    problem: Problem
    solver: str
    config: Config
    plan: Plan


class CaseResult(NamedTuple):
    outcome: Literal["right", "wrong", "not emulated"]
    message: str = ""
    executed: frozenset[str] = frozenset()
    """The mnemonics that ran."""


def cases_of(
    solver: Solver[Any],
    device: Device,
    spellings: Sequence[str] = (),
    shortlisted: int = 1,
    drawn: int = 0,
    having: Config | None = None,
) -> Iterator[EmulatedCase]:
    """For each problem that the solver takes, the first configs of its shortlist and some more drawn from its space.

    Only configs with the values of `having` count.
    """
    wanted = having or {}
    for spelling in spellings or dict.fromkeys((*PROBLEMS, *examples(solver.operation), *solver.examples)):
        for problem in parse_problems(spelling):
            if problem.operation != solver.operation or problem.unsupported():
                continue
            if solver.why_inapplicable(problem, device):
                continue
            configs = [each for each in solver.shortlist(problem, device) if wanted.items() <= each.items()]
            configs[shortlisted:] = itertools.islice(_random_configs(solver, problem, device, wanted), drawn)
            for config in {tuple(config.items()): config for config in configs}.values():
                if not (plan := solver.plan(problem, device, config)).fault(device):
                    yield EmulatedCase(problem, solver.id, config, plan)


def _random_configs(solver: Solver[Any], problem: Problem, device: Device, wanted: Config) -> Iterator[Config]:
    draws, space = random.Random(problem.network_config), solver.space(problem, device)
    for _ in range(_MOST_DRAWS if all(value in space.get(name, ()) for name, value in wanted.items()) else 0):
        config = {name: wanted.get(name, draws.choice(values)) for name, values in space.items()}
        if solver.prune(problem, device, config) is None:
            yield config


def emulate(
    cases: Iterable[EmulatedCase], device: Device, hard: bool = False
) -> Iterator[tuple[EmulatedCase, CaseResult]]:
    """tinygrad's functions use the host's memory unchecked, so a wild scalar load costs the child and one case."""
    load_tinygrad()
    pending = iter(cases)
    for first in pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            for case in itertools.chain([first], pending):
                try:
                    yield case, child.submit(_run, case, device, hard).result()
                except BrokenProcessPool:
                    yield case, CaseResult("wrong", "the emulator's process died")
                    break


def _run(case: EmulatedCase, device: Device, hard: bool) -> CaseResult:
    runtime = EmulatedRuntime(device)
    try:
        wrong = what_is_wrong(runtime, case.problem, case.plan, hard)
    except NotEmulatedError as error:
        return CaseResult("not emulated", str(error))
    except (KernelFaultError, CompileError) as error:
        wrong = " ".join(str(error).split())[:400]
    executed = frozenset(name for module in runtime.modules for name in module.executed)
    return CaseResult("wrong" if wrong else "right", wrong or "", executed)
