"""Answers that nothing has verified: a model's prediction, or else the solvers' own estimates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from hipfind.engine.answers import answer_of
from hipfind.engine.cache import AnswerCache
from hipfind.engine.code import CodeObjects
from hipfind.engine.devices import Devices
from hipfind.engine.models import Answer, CandidateEntry, Source
from hipfind.kernels.device import Device
from hipfind.perfdb.predict.config_learner import ConfigLearner
from hipfind.perfdb.predict.config_model import Trust
from hipfind.perfdb.predict.ledger import WrongResult
from hipfind.perfdb.predict.models import Models, Subject
from hipfind.perfdb.predict.siblings import teachers
from hipfind.perfdb.predict.trees import HOW_TO_INSTALL
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find import FindOptions, Hint, Proposal, rejections, shortlist
from hipfind.solvers.find.proposals import propose
from hipfind.solvers.find.ranking import compile_share_us
from hipfind.solvers.find.trial import Outcome, Trial, trial_key
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import solver_for
from hipfind.solvers.solver import Config, Solver

_FAULTY = (Outcome.WRONG_RESULT, Outcome.COMPILE_ERROR, Outcome.FAULT, Outcome.TIMED_OUT)
_ENOUGH_PROBLEMS = 10
"""With fewer of its own, a device borrows the model of a sibling that has that many."""
_MOST_PREDICTED = 3
"""Solvers in a predicted answer. Each one's invoker costs a twentieth of the time that the answer may take."""


class Predictions:
    def __init__(self, store: Store, devices: Devices, code: CodeObjects, cache: AnswerCache, background: bool) -> None:
        self._store, self._devices, self._code, self._cache = store, devices, code, cache
        learner = ConfigLearner()
        self._ledger, self._has_trees = learner.ledger, learner.fits_trees
        self.models = Models(store.database, learner, background)

    def close(self) -> None:
        self.models.close()

    def answer(self, problem: Problem, device: Device, options: FindOptions, trials: Sequence[Trial]) -> Answer:
        """`trials` are the problem's current ones on the device."""
        if self._ledger.tick != self._cache.tick:
            with self._store.database.read() as connection:
                self._ledger.catch_up(connection)
        failed = {trial.key for trial in trials if trial.outcome in _FAULTY}

        def is_trusted(solver: Solver[Problem], config: Config, anywhere: bool = True) -> bool:
            """Whether it has not failed here, nor been wrong on this problem or, with `anywhere`, on any."""
            key = trial_key(solver.id, config)
            return key not in failed and not any(
                (anywhere or wrong.network_config == problem.network_config) and self._still_holds(wrong, solver)
                for wrong in self._ledger.wrong.get(key, ())
            )

        if predicted := self._predicted(problem, device, options, is_trusted):
            return predicted
        chosen = _estimated(problem, device, options, is_trusted)
        # One wrong result on some other problem must not leave this one without any answer.
        chosen = chosen or _estimated(problem, device, options, partial(is_trusted, anywhere=False))
        reasons = dict(rejections(problem, device, options, trials))
        for each in shortlist(problem, device, options)[0]:
            reasons.setdefault(each.solver.id, "its configs have given wrong results")
        return self._answer("default", problem, device, chosen, reasons)

    def _predicted(self, problem: Problem, device: Device, options: FindOptions, is_trusted: Trust) -> Answer | None:
        own_key, states = device_key(device), self._ledger.states
        sizes = {key: state.size for (key, topic), state in states.items() if topic == problem.operation}
        for teacher in teachers(own_key, sizes, _ENOUGH_PROBLEMS):
            subject = Subject(teacher, problem.operation)
            model = self.models.get(subject, states[subject])
            if not model.problems:
                continue
            ranked, reasons = model.rank(problem, device, options, is_trusted)
            note = f"predicted from {model.problems} {problem.operation} problems measured on {teacher}"
            if self._ledger.has(subject, problem.network_config):
                ranked = [*self._store.history(problem, teacher).hints(), *ranked]
                note += ", this one among them"
            if chosen := _fitting(problem, device, options, ranked, is_trusted, reasons):
                answer = self._answer("predicted", problem, device, chosen, reasons)
                answer.note = note + (f", a sibling that is borrowed for {answer.device}" * (teacher != own_key))
                if not self._has_trees:
                    answer.note += f"; a trained ranking needs {HOW_TO_INSTALL}"
                return answer
        return None

    def _answer(
        self, source: Source, problem: Problem, device: Device, chosen: list[Proposal], reasons: dict[str, str]
    ) -> Answer:
        candidates = [self._candidate(problem, device, each) for each in chosen]
        return answer_of(source, problem, self._devices.label(device), candidates, reasons.items())

    def _candidate(self, problem: Problem, device: Device, chosen: Proposal) -> CandidateEntry:
        self._code.offer(chosen.plan, device)
        return CandidateEntry(
            solver=chosen.solver.id,
            config=dict(sorted(chosen.config.items())),
            workspace_bytes=chosen.plan.workspace_bytes,
            deterministic=chosen.plan.deterministic,
            invoker=chosen.plan.invoker(problem, device),
        )

    def _still_holds(self, wrong: WrongResult, solver: Solver[Problem]) -> bool:
        """A solver that has been changed since then may well have been mended."""
        device = next((known.device for known in self._devices.known if known.key == wrong.device_key), None)
        return wrong.solver_version == solver.version and (
            device is None or wrong.source_hash == solver.source_hash(device)
        )


def _fitting(
    problem: Problem,
    device: Device,
    options: FindOptions,
    hints: Iterable[Hint],
    is_trusted: Trust,
    reasons: dict[str, str],
) -> list[Proposal]:
    """Each solver's first hint that suits the exact problem and the caller. `reasons` gains why the others do not."""
    chosen: dict[str, Proposal] = {}
    for name, config in hints:
        if name in chosen or not options.takes(name) or (solver := solver_for(problem, name)) is None:
            continue
        if len(chosen) == _MOST_PREDICTED:
            reasons.setdefault(name, f"it is not predicted to be among the fastest {_MOST_PREDICTED}")
        elif is_trusted(solver, config) and solver.accepts(problem, device, config):
            offer = propose(problem, device, solver, config, options)
            if isinstance(offer, str):
                reasons.setdefault(name, offer)
            else:
                chosen[name] = offer
    return list(chosen.values())


def _estimated(problem: Problem, device: Device, options: FindOptions, is_trusted: Trust) -> list[Proposal]:
    """Each solver's first trusted config, lowest estimate first."""
    listed = shortlist(problem, device, options)[0]
    firsts = (
        next(_offers(problem, device, options, solver, listed, is_trusted), None)
        for solver in dict.fromkeys(each.solver for each in listed)
    )
    return sorted(
        filter(None, firsts), key=lambda each: each.estimate_us + compile_share_us(each.solver.dynamic, 0.0, options)
    )


def _offers(
    problem: Problem,
    device: Device,
    options: FindOptions,
    solver: Solver[Problem],
    listed: list[Proposal],
    is_trusted: Trust,
) -> Iterator[Proposal]:
    """The solver's shortlist, and after it the rest of its space."""
    yield from (each for each in listed if each.solver is solver and is_trusted(solver, each.config))
    rest = (config for config in solver.configs(problem, device) if is_trusted(solver, config))
    for config in sorted(rest, key=partial(solver.estimate_us, problem, device)):
        if isinstance(offer := propose(problem, device, solver, config, options), Proposal):
            yield offer
