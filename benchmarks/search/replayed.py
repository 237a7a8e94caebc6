"""A real find, with a recording in place of the solver and of the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from recording import Recording

from hipfind.kernels.device import Device, nvidia_target
from hipfind.solvers.find import FindOptions, Hint, Proposal
from hipfind.solvers.find.evaluator import Compiles, Evaluator
from hipfind.solvers.find.schedule import Schedule
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.plan import Plan
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import registered
from hipfind.solvers.solver import Config, Solver, Space


class _RecordedSolver(Solver[Problem]):
    id = "recorded"
    files = ()

    def __init__(self, recording: Recording, operation: str) -> None:
        self.operation = operation  # type: ignore[misc]
        self._recording = recording

    def space(self, problem: Problem, device: Device) -> Space:
        return self._recording.space

    def prune(self, problem: Problem, device: Device, config: Config) -> str | None:
        return "it was not recorded" if self._recording.place(config) is None else None

    def estimate_us(self, problem: Problem, device: Device, config: Config) -> float:
        return self._recording.estimates_us[cast(int, self._recording.place(config))]

    def shortlist(self, problem: Problem, device: Device) -> list[Config]:
        return [self._recording.config(place) for place in self._recording.shortlist]

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        return Plan(())


class _RecordedEvaluator:
    overturned = False
    device = Device(nvidia_target(90), 1, "recorded", 2**40, 0, "", "")

    def __init__(self, recording: Recording) -> None:
        self.problem = parse_problem(recording.network_config)
        self.tried: dict[int, None] = {}
        self._recording = recording

    def compile(self, proposal: Proposal) -> Compiles:
        return []

    def measure(self, proposal: Proposal, compiles: Compiles, best_us: float = 0.0) -> Trial:
        place = cast(int, self._recording.place(proposal.config))
        self.tried[place] = None
        time_us = self._recording.times_us[place]
        return proposal.trial(self.device, Outcome.OK if time_us else Outcome.FAULT, time_us=time_us, samples=1)

    def race(self, finalists: Sequence[tuple[Proposal, Trial]]) -> list[Trial]:
        return [trial for _, trial in finalists]

    def cross_check(self) -> None:
        pass

    def release(self) -> None:
        pass


def searched(recording: Recording, trials: int, seed: int, hints: Sequence[Config] = ()) -> list[int]:
    evaluator = _RecordedEvaluator(recording)
    solver = _RecordedSolver(recording, evaluator.problem.operation)
    options = FindOptions(effort="tune", budget_trials=trials, seed=seed, solvers=frozenset([solver.id]))
    with registered(solver):
        schedule = Schedule(
            cast(Evaluator, evaluator), options, (), [Hint(solver.id, config) for config in hints], width=17
        )
        list(schedule.trials())
    return list(evaluator.tried)
