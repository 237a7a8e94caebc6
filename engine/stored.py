"""What is stored on a problem, from the quickest place that has it: memory, a saved answer, or the trials themselves.

Making an answer from trials asks every solver for its shortlist and its plan, which takes milliseconds. So the answer
under no limits is saved in the perf db, and a service that has just started, or that measured nothing itself, is quick.
"""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from hipfind import kernels, solvers
from hipfind.engine.answers import Answers
from hipfind.engine.devices import Devices
from hipfind.engine.memory import Held, Memory
from hipfind.engine.standing import NOTHING, Coverage, Standing
from hipfind.kernels.device import Device
from hipfind.perfdb.db.tables import OWN_LIBRARY
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.saved_answers import SavedAnswer, SavedAnswers
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find import FindOptions
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import solvers_for
from hipfind.solvers.solver import Solver

NO_LIMITS = FindOptions()


@dataclass(frozen=True)
class Found:
    """What is stored on a problem under one caller's limits."""

    problem: Problem
    device: Device
    coverage: Coverage
    body: bytes | None = None
    """The answer, if any trial may give one."""
    held: Held | None = None
    trials: Sequence[Trial] = ()
    """Left out where the body was not made just now."""


class StoredAnswers:
    def __init__(self, store: Store, devices: Devices, answers: Answers) -> None:
        self.memory = Memory(store)
        self.saved = SavedAnswers(store.database)
        self._store = store
        self._devices = devices
        self._answers = answers

    def look_up(self, problem: Problem, device: Device, ranking: FindOptions = NO_LIMITS) -> Found:
        network_config, key = problem.network_config, device_key(device)
        held = self.memory.get(network_config, key, ranking)
        if held is None:
            self.load([problem], device)
            held = self.memory.get(network_config, key, NO_LIMITS)
        # Callers often give their free memory as the limit, which differs each time and rules out nothing.
        if held and (held.ranking == ranking or held.coverage.is_unaffected_by(ranking)) and (body := held.body):
            return Found(problem, device, held.coverage, body, held)
        return self.make(problem, device, ranking)

    def load(self, problems: Iterable[Problem], device: Device) -> None:
        """Brings these problems' saved answers into memory, with one query for many."""
        key, label = device_key(device), self._devices.label(device)
        named = ((problem.network_config, problem) for problem in problems)
        wanted = {name: problem for name, problem in named if not self.memory.get(name, key, NO_LIMITS)}
        for saved in self.saved.load(key, list(wanted)) if wanted else ():
            problem = wanted[saved.network_config]
            if saved.fingerprint == _fingerprint(problem, device, label) and _plug_ins_agree(problem, device, saved):
                subject = saved.network_config, key, OWN_LIBRARY
                self.memory.put(Held(problem, subject, NO_LIMITS, Coverage.read(saved.facts), saved.tick, saved.body))

    def make(self, problem: Problem, device: Device, ranking: FindOptions, with_trials: bool = False) -> Found:
        """Reads the trials."""
        key, fingerprint = device_key(device), _fingerprint(problem, device, self._devices.label(device))
        record = self._store.record(problem, key)
        if not record.trials:
            return Found(problem, device, NOTHING)
        if not self._devices.is_local(device):
            device = record.as_measured(device)
        standing = Standing.of(record, device, ranking)
        found = Found(problem, device, standing.coverage, trials=standing.trials)
        if not standing.coverage.has_winner:
            return found
        answer = self._answers.stored(problem, device, ranking, standing.trials)
        if with_trials:
            return replace(found, body=answer.model_copy(update={"trials": standing.trials}).body())
        body = answer.body()
        if ranking == NO_LIMITS:
            saved = SavedAnswer(problem.network_config, fingerprint, standing.coverage.facts(), body, record.tick)
            code_ids = {code for each in answer.candidates if each.invoker for code in each.invoker.code_ids}
            self.saved.save(key, saved, code_ids)
        held = Held(problem, (problem.network_config, key, OWN_LIBRARY), ranking, standing.coverage, record.tick, body)
        return replace(found, body=body, held=held if self.memory.put(held) else None)


def _fingerprint(problem: Problem, device: Device, label: str) -> str:
    return _hash_makers(device, label, tuple((solver, solver.version) for solver in solvers_for(problem)))


@lru_cache(maxsize=256)
def _hash_makers(device: Device, label: str, versions: tuple[tuple[Solver[Any], int], ...]) -> str:
    stamps = [(each.id, version, each.source_hash(device), _hash_class(type(each))) for each, version in versions]
    return hashlib.sha256(repr((_OWN_CODE, device, label, stamps)).encode()).hexdigest()[:32]


def _hash_own_code() -> str:
    """Any edit to this code may change a plan or an answer's form. The answers are then made again, not measured."""
    files = [file for package in (kernels, solvers) for file in Path(inspect.getfile(package)).parent.rglob("*.py")]
    files += [Path(__file__).with_name(name) for name in ("answers.py", "models.py", "standing.py")]
    return _hash_files(sorted(files))


@cache
def _hash_class(solver_class: type) -> str:
    file = Path(getattr(inspect.getmodule(solver_class), "__file__", None) or "")
    return _hash_files([file] if file.is_file() else [])


def _hash_files(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _plug_ins_agree(problem: Problem, device: Device, saved: SavedAnswer) -> bool:
    """What a plug-in accepts can depend on files that the fingerprint does not cover, so it is asked."""
    plug_ins = {each.id: each for each in solvers_for(problem) if not each.__module__.startswith(solvers.__name__)}
    return not plug_ins or all(
        plug_ins[each["solver"]].accepts(problem, device, each["config"])
        for each in json.loads(saved.body)["candidates"]
        if each["solver"] in plug_ins
    )


# Read at import: an upgrade may replace the files under a running service, whose answers are still the old code's.
_OWN_CODE = _hash_own_code()
