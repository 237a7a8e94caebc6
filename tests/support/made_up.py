"""Trials whose times are made up, so that a test of ranking does not depend on the machine's load."""

import hashlib
from dataclasses import replace

from hipfind.perfdb.results.history import FinishedSearch
from hipfind.solvers import registry
from hipfind.solvers.find import plan_for
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.parse import parse_problem


def with_code(problem, device, trial):
    """An ok trial with its real launches. Their code is made up too, under ids that no real code has."""
    if not trial.ok:
        return trial
    invoker = plan_for(problem, device, trial.solver, trial.config).invoker(problem, device)
    ids = {
        each: hashlib.sha256(f"made up {each} {trial.source_hash}".encode()).hexdigest() for each in invoker.code_ids
    }
    launches = tuple(launch.model_copy(update={"code": ids[launch.code]}) for launch in invoker.launches)
    return replace(
        trial, invoker=invoker.model_copy(update={"launches": launches}), codes=dict.fromkeys(ids.values(), b"made up")
    )


def trial_of(solver, device, time_us, **facts):
    stamp = {"solver": solver.id, "solver_version": solver.version, "source_hash": solver.source_hash(device)}
    usual = {
        "config": {"variant": 0},
        "outcome": Outcome.OK,
        "max_error": 0.0,
        "compile_s": 1.0,
        **getattr(solver, "traits", {}),
    }
    return Trial(**stamp, time_us=time_us, dynamic=solver.dynamic, **usual | facts)


def store_times(store, device, spelling, **times_us):
    """Stores a whole find, in which each solver that is named took that time."""
    problem = parse_problem(spelling)
    trials = [trial_of(registry.solver_for(problem, name), device, time_us) for name, time_us in times_us.items()]
    searches = [FinishedSearch(t.solver, t.solver_version, t.source_hash, device.compiler, "find", {}) for t in trials]
    store.add_trials(problem, device, [with_code(problem, device, trial) for trial in trials])
    store.finish(problem, device, searches)
