"""Why a listed winner may not be the best. The perf db cannot store that: it depends on the installed solvers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from hipfind.engine.engine import Engine
from hipfind.engine.models import FindTerms
from hipfind.engine.stored import StoredResults
from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.browse.listing import ResultRow
from hipfind.perfdb.db.tables import OWN_LIBRARY, clock, devices, problems, results
from hipfind.perfdb.results.history import History
from hipfind.perfdb.results.rows import device_key
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError

CaveatKind = Literal["outdated", "unfinished", "dynamic_only"]


class Caveat(NamedTuple):
    kind: CaveatKind | None = None
    note: str | None = None


class NotedResult(ResultRow):
    caveat: CaveatKind | None = None
    """Why a faster kernel may exist. Null for a whole, current find, and for an imported result."""
    note: str | None = None
    """The same as a sentence."""


class _Listed(NamedTuple):
    network_config: str
    device: str
    updated_at: float


_known: WeakKeyDictionary[Engine, dict[tuple[str, str], tuple[object, Caveat]]] = WeakKeyDictionary()
"""By network config and device, with the state of the perf db that it holds for."""


def stored_results(service: Engine, history: History, device: Device) -> StoredResults:
    """As a find with no limits sees them, and with the latest baseline of any PyTorch."""
    counted = service.devices.count(history, device)
    return StoredResults(counted, device, FindTerms(), is_local=False, is_final=service.database.read_only)


BEING_MEASURED = Caveat("unfinished", "it is being measured, so its winner may still change")


def being_measured(service: Engine) -> set[tuple[str, str]]:
    """The network configs and device keys of the finds that this service runs, or has passed on to a worker."""
    local, fleet = service.devices.local, service.devices.fleet
    return (local.queue.subjects() if local else set()) | (fleet.queue.subjects() if fleet else set())


def caveat_of(stored: StoredResults) -> Caveat:
    leader = stored.counted.leader()
    if leader and leader[1]:
        return Caveat("outdated", f"it is outdated, because {leader[1]}")
    if not (stored.ranked and stored.note):
        return Caveat()
    if stored.counted.outdated:
        return Caveat("outdated", stored.note)
    return Caveat("dynamic_only" if stored.lacks_only_static else "unfinished", stored.note)


def noted(service: Engine, rows: Sequence[ResultRow]) -> list[NotedResult]:
    caveats = caveats_of(service, rows)
    return [NotedResult(**vars(row), caveat=kind, note=note) for row, (kind, note) in zip(rows, caveats, strict=True)]


def caveats_of(service: Engine, rows: Sequence[ResultRow]) -> list[Caveat]:
    own = [_Listed(row.network_config, row.device, row.updated_at) for row in rows if row.library == OWN_LIBRARY]
    found = iter(_look_up(service, own))
    return [next(found) if row.library == OWN_LIBRARY else Caveat() for row in rows]


def subjects_with(service: Engine, kind: CaveatKind) -> dict[int, list[int]]:
    """For each device's row id, those of its problems with that caveat. The first call reads every stored trial."""
    query = sa.select(*results.c["device_id", "problem_id"], problems.c.network_config, devices.c.key)
    query = query.add_columns(results.c.updated_at).select_from(results.join(problems).join(devices))
    with service.database.read() as connection:
        rows = connection.execute(query.where(results.c.library == OWN_LIBRARY)).all()
    subjects = defaultdict(list)
    for row, caveat in zip(rows, _look_up(service, [_Listed._make(row[2:]) for row in rows]), strict=True):
        if caveat.kind == kind:
            subjects[row.device_id].append(row.problem_id)
    return subjects


def _look_up(service: Engine, listed: Sequence[_Listed]) -> list[Caveat]:
    if not listed:
        return []
    known = _known.setdefault(service, {})
    with service.database.read() as connection:
        reset_tick = connection.execute(sa.select(clock.c.reset_tick)).scalar_one()
    wanted: dict[str, dict[str, object]] = defaultdict(dict)
    for name, key, updated_at in listed:
        if known.get((name, key), (None,))[0] != (state := (reset_tick, updated_at)):
            wanted[key][name] = state
    for key, states in wanted.items():
        found = _work_out(service, key, states)
        known.update({(name, key): (state, found.get(name, Caveat())) for name, state in states.items()})
    busy = being_measured(service)
    return [BEING_MEASURED if (name, key) in busy else known[name, key][1] for name, key, _ in listed]


def _work_out(service: Engine, key: str, network_configs: Iterable[str]) -> dict[str, Caveat]:
    """It leaves out problems that only a later release can read, and devices that have no description."""
    try:
        device = service.devices.resolve(key)
    except HipfindError:
        return {}
    readable = []
    for name in network_configs:
        with suppress(ProblemError):
            readable.append(parse_problem(name))
    histories = service.store.histories(readable, device_key(device))
    return {it.problem.network_config: caveat_of(stored_results(service, it, device)) for it in histories}
