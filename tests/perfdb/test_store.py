"""Trials, code, saved answers and counts, on both kinds of database."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import sqlalchemy as sa

from hipfind.perfdb.db import maintenance, tables
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.demand import Demand
from hipfind.perfdb.results.records import servable_code_ids
from hipfind.perfdb.results.saved_answers import SavedAnswer, SavedAnswers
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem
from support.row_sums import line, store_times, trial_of

PROBLEM = parse_problem(line(2))


def times(store, device, problem=PROBLEM):
    return {trial.solver: trial.time_us for trial in store.record(problem, device.id).current_trials(device)}


def rows(store, *columns):
    with store.database.read() as connection:
        return connection.execute(sa.select(*columns)).all()


def test_a_trial_reads_back_whole_with_its_provenance(store, solvers, device):
    trial = trial_of(solvers["roomy"], device, 1.25, spread_us=0.5, samples=9, workspace_bytes=2**40, message="'; é")
    before = time.time()
    store.add_trials(PROBLEM, device, [trial])
    [stored] = store.record(PROBLEM, device.id).trials
    assert stored[:3] == (trial, "driver 1", "compiler 1")
    assert before <= stored.measured_at <= time.time()
    assert [known.device for known in store.devices()] == [device]


def test_a_failure_is_stored_whatever_its_message_and_error(store, solvers, device):
    facts = {"outcome": Outcome.WRONG_RESULT, "max_error": math.nan, "message": "a\0b" + "c" * 10**6}
    store.add_trials(PROBLEM, device, [trial_of(solvers["plain"], device, None, **facts)])
    [trial] = store.record(PROBLEM, device.id).current_trials(device)
    assert (trial.outcome, trial.max_error, trial.message[:3]) == (Outcome.WRONG_RESULT, None, "abc")
    assert rows(store, tables.results.c.solver) == [(None,)]


def test_a_later_measurement_replaces_an_earlier_one_on_its_own_device_only(store, solvers, device):
    other = replace(device, model="Another card")
    store_times(store, device, line(2), plain=1.0, roomy=2.0)
    store_times(store, other, line(2), plain=9.0)
    store_times(store, device, line(2), plain=3.0)
    assert (times(store, device), times(store, other)) == ({"plain": 3.0, "roomy": 2.0}, {"plain": 9.0})
    assert sorted(rows(store, *tables.results.c["solver", "time_us"])) == [("plain", 9.0), ("roomy", 2.0)]


def test_a_changed_solver_makes_only_its_own_trials_stale_and_a_new_compiler_all(store, solvers, device):
    store_times(store, device, line(2), plain=1.0, roomy=2.0)
    solvers["plain"].version = 2
    assert times(store, device) == {"roomy": 2.0}
    assert times(store, replace(device, driver="driver 2")) == {"roomy": 2.0}
    assert times(store, replace(device, compiler="compiler 2")) == {}
    assert [hint.solver for hint in store.record(PROBLEM, device.id).hints()] == ["plain", "roomy"]


def test_writers_that_open_a_new_database_together_lose_nothing(location, solvers, device):
    def write(first):
        with Database(location) as database:
            for width in range(first, 14, 4):
                store_times(Store(database), device, line(width), plain=float(width))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(2, 6)))
    with Database(location) as database:
        changes = Store(database).changes(0)
    assert len({change.network_config for change in changes.results}) == 12
    assert changes.tick == 24


def test_a_reader_does_not_wait_for_a_writer_or_see_its_half(store, solvers, device):
    store_times(store, device, line(2), plain=1.0)
    with store.database.write() as connection:
        connection.execute(tables.trials.delete())
        assert times(store, device) == {"plain": 1.0}


def test_damaged_code_is_reported_and_not_served_until_it_is_measured_again(store, device):
    store.finish(PROBLEM, device, [], {"id": b"\0code"})
    assert (store.code("id"), maintenance.check(store.database).faults) == (b"\0code", [])
    with store.database.write() as connection:
        connection.execute(tables.code_objects.update().values(code=b"\0cone"))
    assert store.code("id") is None
    assert "does not match its digest" in maintenance.check(store.database).faults[0]
    store.finish(PROBLEM, device, [], {"id": b"\0code"})
    assert store.code("id") == b"\0code"


def test_a_saved_answer_never_outlives_its_trials(store, solvers, device):
    saved = SavedAnswers(store.database)

    def save(code_ids=()):
        tick = store.changes(None).tick
        saved.save(device.id, SavedAnswer(PROBLEM.network_config, "print", {}, b"{}", tick), code_ids)

    def is_kept():
        saved.flush()
        return bool(saved.load(device.id, [PROBLEM.network_config]))

    store_times(store, device, line(2), plain=1.0)
    save(["code that the perf db lacks"])
    assert not is_kept()
    save()
    assert is_kept()
    save()
    store_times(store, device, line(2), plain=2.0)
    assert not is_kept()


def test_hits_and_misses_add_up(store, device):
    demand = Demand(store.database)
    for _ in range(2):
        for hit in (True, True, False):
            demand.count(PROBLEM, (PROBLEM.network_config, device.id, "hipfind"), hit)
        demand.flush()
    assert rows(store, *tables.demand.c["hits", "misses"]) == [(4, 2)]


def test_prune_removes_what_is_stale_and_keeps_every_answer(store, solvers, device):
    store_times(store, device, line(2), plain=1.0, roomy=2.0)
    store_times(store, device, line(3), plain=1.0)
    [used] = servable_code_ids(PROBLEM, device, store.record(PROBLEM, device.id).current_trials(device))
    store.finish(PROBLEM, device, [], {used: b"used", "unused": b"unused"})
    solvers["plain"].version = 2
    expected = maintenance.Pruned(trials=2, code_objects=1)
    assert maintenance.prune(store.database, dry_run=True) == expected
    assert maintenance.prune(store.database) == expected
    maintenance.compact(store.database)
    assert maintenance.prune(store.database, older_than_days=1) == maintenance.Pruned()
    assert (times(store, device), store.code(used)) == ({"roomy": 2.0}, b"used")
    assert rows(store, tables.results.c.solver) == [("roomy",)]


def test_prune_keeps_the_work_of_a_solver_that_is_not_installed(store, solvers, device):
    store.add_trials(PROBLEM, device, [replace(trial_of(solvers["plain"], device, 1.0), solver="elsewhere")])
    store.finish(PROBLEM, device, [], {"its code": b"code"})
    assert maintenance.prune(store.database) == maintenance.Pruned(unknown_trials=1)
