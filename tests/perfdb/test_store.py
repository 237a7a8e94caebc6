"""Trials, code, counts and pruning, on both kinds of database."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import sqlalchemy as sa

from hipfind.perfdb.db import maintenance, pruning, tables
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.counting import count
from hipfind.perfdb.results.demand import Demand
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem
from support.made_up import store_times, trial_of, with_code
from support.row_sums import line

PROBLEM = parse_problem(line(2))


def times(store, device, problem=PROBLEM):
    return {
        trial.solver: trial.time_us
        for trial in count(store.history(problem, device.id), device, device.compiler).trials
    }


def rows(store, *columns):
    with store.database.read() as connection:
        return connection.execute(sa.select(*columns)).all()


def test_a_trial_reads_back_whole_with_its_provenance(store, solvers, device):
    trial = trial_of(solvers["roomy"], device, 1.25, spread_us=0.5, samples=9, workspace_bytes=2**40, message="'; é")
    before = time.time()
    store.add_trials(PROBLEM, device, [trial])
    [stored] = store.history(PROBLEM, device.id).trials
    assert stored[:3] == (trial, "driver 1", "compiler 1")
    assert before <= stored.measured_at <= time.time()
    assert [known.device for known in store.devices()] == [device]


def test_a_failure_is_stored_whatever_its_message_and_error(store, solvers, device):
    facts = {"outcome": Outcome.WRONG_RESULT, "max_error": math.nan, "message": "a\0b" + "c" * 10**6}
    store.add_trials(PROBLEM, device, [trial_of(solvers["plain"], device, None, **facts)])
    [(trial, *_)] = store.history(PROBLEM, device.id).trials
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
    assert [hint.solver for hint in store.history(PROBLEM, device.id).hints()] == ["plain", "roomy"]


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


def test_damaged_code_is_reported_and_not_served_until_it_is_measured_again(store, solvers, device):
    trial = with_code(PROBLEM, device, trial_of(solvers["plain"], device, 1.0))
    [(code_id, code)] = trial.codes.items()
    store.add_trials(PROBLEM, device, [trial])
    assert (store.code(code_id), maintenance.check(store.database).faults) == (code, [])
    with store.database.write() as connection:
        connection.execute(tables.code_objects.update().values(code=b"\0cone"))
    assert store.code(code_id) is None
    assert "does not match its digest" in maintenance.check(store.database).faults[0]
    store.add_trials(PROBLEM, device, [trial])
    assert store.code(code_id) == code


def test_a_card_keeps_its_results_when_it_is_first_known_by_its_chip_id(store, solvers, device):
    in_a_container = replace(device, model="AMD Radeon Graphics")
    store_times(store, device, line(2), plain=1.0)
    store_times(store, in_a_container, line(2), plain=5.0, roomy=2.0)
    for named in (device, in_a_container):
        store.add_device(card := replace(named, chip_id="74a1"))
    assert [known.key for known in store.devices()] == ["gfx942:304:pci-74a1"]
    assert times(store, card) == {"plain": 1.0, "roomy": 2.0}


def ask(store, device, problem, *hits):
    with closing(Demand(store.database)) as demand:
        for hit in hits:
            demand.count(problem, (problem.network_config, device.id, "hipfind"), hit)


def test_hits_and_misses_add_up(store, device):
    for _ in range(2):
        ask(store, device, PROBLEM, True, True, False)
    assert rows(store, *tables.demand.c["hits", "misses"]) == [(4, 2)]


def test_prune_keeps_a_former_best_until_its_solver_has_been_measured_again(store, solvers, device):
    store_times(store, device, line(2), plain=1.0, roomy=2.0)
    solvers["plain"].source_hash = lambda device: "edited"
    assert pruning.prune(store.database) == pruning.Pruned()
    solvers["roomy"].source_hash = solvers["plain"].source_hash
    store_times(store, device, line(2), plain=4.0, roomy=3.0)
    expected = pruning.Pruned(trials=2, code_objects=1)
    assert pruning.prune(store.database, dry_run=True) == pruning.prune(store.database) == expected
    maintenance.compact(store.database)
    assert pruning.prune(store.database, older_than_days=1) == pruning.Pruned()
    assert times(store, device) == {"plain": 4.0, "roomy": 3.0}
    assert len(rows(store, tables.code_objects.c.id)) == 1


def test_prune_removes_old_problems_that_were_only_missed(store, device):
    ask(store, device, PROBLEM, False)
    assert pruning.prune(store.database, older_than_days=1) == pruning.Pruned()
    assert pruning.prune(store.database, older_than_days=0) == pruning.Pruned(misses=1)
    assert rows(store, tables.problems.c.id) == []


def test_prune_keeps_the_work_of_a_solver_that_is_not_installed(store, solvers, device):
    trial = with_code(PROBLEM, device, trial_of(solvers["plain"], device, 1.0))
    store.add_trials(PROBLEM, device, [replace(trial, solver="elsewhere")])
    assert pruning.prune(store.database) == pruning.Pruned(unknown_trials=1)
