"""Families and pending items: storing, pruning, exporting and bundling them, and damage to them and to launches."""

from dataclasses import replace

import pytest
import sqlalchemy as sa

from hipfind.perfdb.db import maintenance, pruning, tables
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.counting import count
from hipfind.perfdb.results.families import Families
from hipfind.perfdb.results.pending import Pending, PendingItem
from hipfind.perfdb.results.store import Store
from hipfind.perfdb.transfer.bundling import write_bundle
from hipfind.perfdb.transfer.exchange import export_results, import_results
from hipfind.solvers.parse import parse_problem
from support.made_up import store_times
from support.row_sums import line


def bodies(entries):
    return [entry.body for entry in entries]


def change(store, statement):
    with store.database.write() as connection:
        connection.execute(statement)


def test_an_entry_replaces_its_namesake_and_keeps_its_code_from_pruning(store, device):
    families = Families(store.database)
    families.put(device, "a", "small", "1", {"old": b"1"})
    families.put(device, "a", "small", "2", {"new": b"2"})
    families.put(device, "b", "small", "3", {})
    families.put(replace(device, model="Another card"), "a", "small", "4", {})
    assert (bodies(families.all(device)), bodies(families.of(device.id, "a"))) == (["2", "3"], ["2"])
    assert pruning.prune(store.database, older_than_days=0) == pruning.Pruned(code_objects=1)
    assert (store.code("old"), store.code("new"), maintenance.check(store.database).faults) == (None, b"2", [])


def test_pending_items_come_by_weight_until_they_are_removed(store, device):
    pending = Pending(store.database)
    pending.add(device, [PendingItem("a", "{}", 1.0), PendingItem("b", "{}", 2.0), PendingItem("c", "{}", 3.0)])
    pending.add(device, [PendingItem("a", "[]", 0.0), PendingItem("a", "[1]", 9.0)])
    pending.remove(device, ["c", "unknown"])
    assert (pending.all(device), pending.all("another")) == ([("a", "[1]", 9.0), ("b", "{}", 2.0)], [])


@pytest.mark.parametrize("column", ["family", "id", "body", "code_ids", "digest"])
def test_a_damaged_entry_is_not_given_out_and_fails_the_check_until_it_is_pruned(store, device, column):
    Families(store.database).put(device, "a", "small", "1", {"code": b"1"})
    change(store, tables.families.update().values({column: "2"}))
    assert Families(store.database).all(device) == []
    assert "does not match its digest" in maintenance.check(store.database).faults[0]
    pruning.prune(store.database)
    assert maintenance.check(store.database).faults == []


@pytest.mark.parametrize("damage", ["a number", "the JSON", "the problem"])
def test_damaged_launches_are_not_served_and_fail_the_check_until_they_are_pruned(store, solvers, device, damage):
    trials, problem = tables.trials, parse_problem(line(2))
    store_times(store, device, line(3 if damage == "the problem" else 2), plain=1.0)
    if damage == "the problem":
        change(store, tables.problems.update().values(network_config=problem.network_config))
    else:
        old, new = ('"grid":[', '"grid":[1') if damage == "a number" else ("{", "z")
        change(store, trials.update().values(invoker_json=sa.func.replace(trials.c.invoker_json, old, new)))
    assert count(store.history(problem, device.id), device, device.compiler).servable == []
    assert "do not match their digest" in maintenance.check(store.database).faults[0]
    pruning.prune(store.database, dry_run=True)
    pruning.prune(store.database)
    assert maintenance.check(store.database).faults == []


def test_an_export_carries_both_but_nothing_from_a_file_can_be_launched(store, device, tmp_path):
    Families(store.database).put(device, "a", "small", "1", {"code": b"1"})
    Pending(store.database).add(device, [PendingItem("a", "{}", 1.0)])
    (file := tmp_path / "results.jsonl").write_text("".join(export_results(store.database)))
    assert import_results(store.database, file, "own").unchanged
    assert bodies(Families(store.database).all(device)) == ["1"]
    with Database(tmp_path / "other.db") as other:
        report = import_results(other, file, "theirs")
        assert (report.records, report.unchanged, maintenance.check(other).faults) == (2, False, [])
        assert (Families(other).all(device), bodies(Families(other).merged(device))) == ([], ["1"])
        assert "".join(export_results(other)) == file.read_text()


def test_a_bundle_holds_the_named_families_with_their_code(store, device, tmp_path):
    for family in "ab":
        Families(store.database).put(device, family, "small", "1", {family: b"code"})
    report = write_bundle(store, [], [device], tmp_path / "bundle", {}, families=["a", "c"])
    assert (report.families, report.missing) == ({device.id: 1}, ["c"])
    with Database(tmp_path / "bundle") as bundle:
        assert [entry.family for entry in Families(bundle).all(device)] == ["a"]
        assert (Store(bundle).code("a"), Store(bundle).code("b")) == (b"code", None)
