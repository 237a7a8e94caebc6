"""Searches on a service's device: their head start, when they count as done, and who goes first."""

from concurrent.futures import Future

import pytest

from hipfind.engine.queue import Priority
from hipfind.perfdb.results.history import FinishedSearch, limits_met, limits_of
from hipfind.perfdb.results.neighbours import Neighbours
from hipfind.perfdb.results.rows import device_key
from hipfind.solvers.find import TUNE_TRIALS, FindOptions
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import registered
from support.paced import Paced, line
from support.services import service, wait_for

ONLY_PACED = frozenset([Paced.id])


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    with registered(Paced()), service(tmp_path_factory.mktemp("searches") / "perf.db") as http:
        yield http.context


def start(context, width, effort, priority=Priority.JOB):
    options = FindOptions(effort=effort, solvers=ONLY_PACED)
    return context.measurer.submit(parse_problem(line(width)), options, priority)


def trial(device, pace):
    stamp = {"solver": Paced.id, "solver_version": 1, "source_hash": Paced().source_hash(device)}
    traits = {"workspace_bytes": 0, "deterministic": True, "dynamic": True}
    return Trial(**stamp, **traits, config={"pace": pace}, outcome=Outcome.OK, time_us=1.0)


def test_an_interactive_find_waits_for_at_most_one_trial_of_a_job(context):
    batch = [start(context, width, "exhaustive") for width in range(10, 40)]

    def measured():
        return sum(len(each.trials) for each in batch)

    wait_for(measured)
    urgent = start(context, 9, "exhaustive", Priority.INTERACTIVE)
    before, after = measured(), Future()
    urgent.done.add_done_callback(lambda _: after.set_result(measured()))
    assert after.result(120) <= before + 1
    assert not batch[-1].done.done()
    for each in batch:
        context.measurer.queue.withdraw(each)


def test_a_find_starts_from_the_best_configs_of_the_nearest_tuned_problems(context):
    store, device = context.store, context.measurer.device
    tuned = {5000: (3, "tune"), 9000: (4, "tune"), 20_000: (5, "tune"), 90_000: (6, "tune"), 4100: (7, "find")}
    for width, (pace, effort) in tuned.items():
        problem, best = parse_problem(line(width)), trial(device, pace)
        store.add_trials(problem, device, [best])
        store.finish(problem, device, [FinishedSearch(Paced.id, 1, best.source_hash, device.compiler, effort, {})])
    hints = Neighbours(store, device_key(device)).hints(parse_problem(line(4000)))
    assert [hint.config["pace"] for hint in hints] == [3, 4, 5]

    measurement = start(context, 4000, "find")
    measurement.done.result(120)
    assert {each.config["pace"] for each in measurement.trials} == {0, 3, 4, 5}


@pytest.mark.parametrize(
    ("had_s", "trials", "wants_s", "is_covered"),
    [
        (5, TUNE_TRIALS - 1, None, False),
        (5, TUNE_TRIALS, None, True),
        (5, TUNE_TRIALS, 5, True),
        (5, TUNE_TRIALS, 600, False),
        (None, TUNE_TRIALS, None, True),
        (None, TUNE_TRIALS, 600, False),
    ],
)
def test_a_search_goes_on_only_for_a_caller_who_allows_more(context, had_s, trials, wants_s, is_covered):
    met = limits_met(FindOptions(effort="tune", budget_s=had_s), [trial(context.measurer.device, 0)] * trials)
    wanted = limits_of(FindOptions(effort="tune", budget_s=wants_s))
    assert any(FinishedSearch("", 1, "", "", "tune", limits).covers("tune", wanted) for limits in met) == is_covered
