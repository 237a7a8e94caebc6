"""Keeping the rows in `results` in step with the imported find records."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from hipfind.perfdb.db.database import tick, write_plain_rows
from hipfind.perfdb.db.tables import problems, results
from hipfind.perfdb.miopen.facets import problem_row
from hipfind.perfdb.miopen.items import FindItem
from hipfind.perfdb.miopen.merging import ImportedRecords
from hipfind.perfdb.miopen.tables import LIBRARY
from hipfind.solvers.conv.miopen_key import FindKey, older_forms

_LAYOUTS = {2: ("NCHW", "NHWC-NHWC-NHWC"), 3: ("NCDHW", "NDHWC-NDHWC-NDHWC")}


def summarise(
    connection: sa.Connection, device_id: int, facets: Sequence[dict[str, Any]], winners: Sequence[FindItem | None]
) -> None:
    """Adds the problems, and writes their rows in `results`."""
    write_plain_rows(connection, problems, facets, replace=False)
    wanted = problems.c.network_config.in_([row["network_config"] for row in facets])
    ids = dict(connection.execute(sa.select(problems.c.network_config, problems.c.id).where(wanted)).all())
    shared = {"device_id": device_id, "library": LIBRARY, "updated_at": time.time(), "tick": tick(connection)}
    summaries = {}  # by problem, since axes of length 1 can give one problem a key in each layout
    for row, winner in zip(facets, winners, strict=True):
        problem_id = ids[row.pop("network_config")]
        best = {name: getattr(winner, name, None) for name in ("solver", "time_us", "workspace_bytes")}
        summaries[problem_id] = {"problem_id": problem_id, **row, **shared, **best}
    write_plain_rows(connection, results, list(summaries.values()))


def summarise_again(connection: sa.Connection, device_id: int, left: ImportedRecords, keys: Iterable[str]) -> None:
    """After one file's records with these keys were removed. `left` reads the device's other files."""
    fields = {text: FindKey.read(text) for text in keys}
    configs = {problem_row(text, key)["network_config"] for text, key in fields.items()}
    its_problems = sa.select(problems.c.id).where(problems.c.network_config.in_(configs))
    connection.execute(
        results.delete().filter_by(device_id=device_id, library=LIBRARY).where(results.c.problem_id.in_(its_problems))
    )
    if left.files:
        held = sorted(left.held_keys(list({*fields, *(str(it) for key in fields.values() for it in _kindred(key))})))
        winners = left.winners(held)
        facets = [problem_row(text, FindKey.read(text)) for text in held]
        summarise(connection, device_id, facets, [winners.get(text) for text in held])


def _kindred(key: FindKey) -> Iterator[FindKey]:
    """The keys that may name the same problem."""
    for layout in _LAYOUTS[len(key.filter)]:
        yield from older_forms(key._replace(layout=layout, pads=key.all_pads))
