"""Writing a bundle: a small, read-only perf db that holds only a workload's winners and their code."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hipfind.kernels.device import Device
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.db.peeking import BUNDLE_MARK
from hipfind.perfdb.results import rows
from hipfind.perfdb.results.counting import Counted, count
from hipfind.perfdb.results.families import Families
from hipfind.perfdb.results.history import StoredTrial
from hipfind.perfdb.results.keeping import worth_keeping
from hipfind.perfdb.results.store import Store
from hipfind.perfdb.results.summary import summarise
from hipfind.solvers.problem import Problem


@dataclass
class BundleReport:
    problems: dict[str, int] = field(default_factory=dict)
    """For each device that has any, how many of the problems the bundle answers."""
    families: dict[str, int] = field(default_factory=dict)
    """The same for families."""
    missing: list[str] = field(default_factory=list)
    """The network configs and families that it answers on no device."""
    outdated: list[str] = field(default_factory=list)
    """Those that it answers with older code."""


def write_bundle(
    store: Store,
    problems: Sequence[Problem],
    devices: Sequence[Device],
    path: Path,
    more_code: Mapping[str, bytes],
    families: Collection[str] = (),
) -> BundleReport:
    """`path` must be new. Each problem keeps its baseline, and every trial that wins under some caller's limits.

    Each of `families` keeps all its entries.
    """
    report, answered, outdated = BundleReport(), set(), set()
    with Database(path) as bundle:
        for device in devices:
            key = rows.device_key(device)
            for history in store.histories(problems, key):
                counted = count(history, device, compiler=None)
                if winners := _copy(store, bundle, counted, device):
                    report.problems[key] = report.problems.get(key, 0) + 1
                    answered.add(history.problem.network_config)
                    if winners[0] not in counted.servable:
                        outdated.add(history.problem.network_config)
            if copied := _copy_families(store, bundle, families, device):
                report.families[key] = len(copied)
                answered |= copied
        with bundle.write() as connection:
            rows.write_code(connection, more_code)
        with bundle.engine.connect() as connection:
            for statement in ("PRAGMA journal_mode = DELETE", f"PRAGMA application_id = {BUNDLE_MARK}", "VACUUM"):
                connection.exec_driver_sql(statement)
    report.missing = [problem.network_config for problem in problems if problem.network_config not in answered]
    report.missing += [family for family in families if family not in answered]
    report.outdated = sorted(outdated)
    return report


def _copy(store: Store, bundle: Database, counted: Counted, device: Device) -> list[StoredTrial]:
    """Gives the trials that were copied, the winner first."""
    searched, history = {search.solver for search in counted.searches}, counted.history
    older = [stored for stored, _ in counted.fallbacks if stored.trial.solver not in searched]
    offered = {stored.trial.key: stored for stored in (*older, *counted.servable)}
    codes: dict[str, bytes] = {}
    winners = []
    for trial in worth_keeping((stored.trial for stored in offered.values()), each_solver=False):
        stored = offered[trial.key]
        its_codes = {code_id: store.code(code_id) or b"" for code_id in rows.code_ids(stored.invoker_json or "")}
        if all(its_codes.values()):
            codes |= its_codes
            winners.append(stored)
    if winners:
        with bundle.write() as connection:
            subject = rows.ensure_problem(connection, history.problem), rows.ensure_device(connection, device)
            rows.write_code(connection, codes)
            rows.write_trials(connection, *subject, history.problem, winners)
            rows.write_searches(connection, *subject, counted.searches)
            rows.write_baselines(connection, *subject, history.baselines)
            summarise(connection, history.problem, device)
    return winners


def _copy_families(store: Store, bundle: Database, families: Collection[str], device: Device) -> set[str]:
    """Gives those that had an entry to copy."""
    copied = set()
    for family in families:
        for entry in Families(store.database).of(device, family):
            codes = {code_id: store.code(code_id) or b"" for code_id in entry.code_ids}
            if all(codes.values()):
                Families(bundle).put(device, family, entry.id, entry.body, codes)
                copied.add(family)
    return copied
