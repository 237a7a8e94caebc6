"""The perf db at a glance, and the misses that are most worth tuning."""

from __future__ import annotations

import shlex
import shutil
import sys
import threading
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated

from fastapi import Query

from hipfind.engine.engine import Engine
from hipfind.engine.models import AnswerModel
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.browse.census import Cell, census
from hipfind.perfdb.browse.misses import Miss, costly_misses, hits_and_misses
from hipfind.perfdb.db.location import StoreError
from hipfind.perfdb.db.tables import OWN_LIBRARY
from hipfind.service.http.routes.results import Library, Name
from hipfind.service.http.routing import Service, api_router
from hipfind.solvers.find import refusal
from hipfind.solvers.parse import parse_problem

router = api_router("results")

_saving = threading.Lock()
"""The overview page asks both routes at once, and the second must wait for the counts that the first is saving."""


class Wins(AnswerModel):
    """The results of one kind."""

    device: str
    library: str
    operation: str
    direction: str
    problems: int
    tuned: int
    """Those that were searched, with effort tune or exhaustive."""
    solvers: dict[str, int]
    """How many each solver wins, most first."""


class Overview(AnswerModel):
    hits: int
    """Finds that were answered from stored results, since the perf db was made."""
    misses: int
    wins: list[Wins]
    command: str
    """How a shell on the service's machine starts hipfind, which need not be on its path."""


class MissPage(AnswerModel):
    total: int
    misses: list[Miss]


@router.get("/overview")
def overview(service: Service) -> Overview:
    """The hit rate, and which solvers win on each device, library, operation and direction."""
    _save_counts(service)
    with service.database.read() as connection:
        cells, (hits, misses) = census(connection), hits_and_misses(connection)
    kinds: dict[tuple[str, str, str, str], list[Cell]] = {}
    for cell in cells:
        kinds.setdefault((cell.device, cell.library, cell.operation, cell.direction), []).append(cell)
    wins = []
    for (device, library, operation, direction), members in sorted(kinds.items()):
        solvers: Counter[str] = Counter()
        for cell in members:
            if cell.solver:
                solvers[cell.solver] += cell.problems
        wins.append(
            Wins(
                device=device,
                library=library,
                operation=operation,
                direction=direction,
                problems=sum(cell.problems for cell in members),
                tuned=sum(cell.problems for cell in members if cell.effort not in (None, "find")),
                solvers=dict(solvers.most_common()),
            )
        )
    return Overview(hits=hits, misses=misses, wins=wins, command=_command())


@router.get("/misses")
def list_misses(
    service: Service,
    device: Name | None = None,
    library: Library | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    offset: Annotated[int, Query(ge=0, le=2**31)] = 0,
) -> MissPage:
    """Problems that a find missed and that have not been tuned since.

    Those that are still missing come first, by requests times FLOPs. The rest follow by requests times time.
    """
    _save_counts(service)
    with service.database.read() as connection:
        total, misses = costly_misses(connection, device, library, limit, offset)
    for miss in misses:
        miss.obstacle = _obstacle(service, miss)
    return MissPage(total=total, misses=misses)


def _obstacle(service: Engine, miss: Miss) -> str | None:
    if miss.library != OWN_LIBRARY:
        return "only MIOpen can tune its own solvers"
    try:
        reason = refusal(parse_problem(miss.network_config), service.devices.resolve(miss.device))
    except HipfindError as error:
        return str(error)
    return reason or ("no solver has a right result" if miss.has_failed else None)


@cache
def _command() -> str:
    script = Path(sys.executable).with_name("hipfind")
    if not script.is_file():
        return shlex.join([sys.executable, "-m", "hipfind.service.cli"])
    found = shutil.which("hipfind")
    return "hipfind" if found and script.samefile(found) else shlex.quote(str(script))


def _save_counts(service: Engine) -> None:
    """The latest finds are counted in memory only. A perf db that cannot be written can still be looked at."""
    with _saving, suppress(StoreError):
        service.demand.flush()
