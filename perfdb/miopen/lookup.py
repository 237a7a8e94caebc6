"""Looking problems up in the imported MIOpen databases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from hipfind.perfdb.miopen.merging import ImportedRecords, ImportedTiming, Tuning, imported_files, merged, tuning_for
from hipfind.perfdb.miopen.names import MiopenError
from hipfind.solvers.conv.miopen_key import FindKey, forms_of, keys_of
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.problem import Problem


class ImportedResult(NamedTuple):
    timing: ImportedTiming
    tuning: Tuning | None


def records_of(connection: sa.Connection, device: str) -> ImportedRecords:
    """All of a device's files. Raises if it has none."""
    files = imported_files(connection, device)
    if not files:
        others = sorted({file.device for file in imported_files(connection)})
        hint = f"there are some for {', '.join(others)}" if others else "add some with `hipfind import`"
        raise MiopenError(f"no MIOpen database was imported for {device}: {hint}")
    return ImportedRecords(connection, files)


def keys_to_try(problem: Problem) -> list[FindKey]:
    """Where several layouts fit a problem, MIOpen looks only under the stated one. If none was stated, any will do."""
    if not isinstance(problem, ConvProblem):
        return []
    keys = keys_of(problem)[: 1 if problem.stated_layout else None]
    return [form for key in keys for form in forms_of(problem, key)]


def look_up(imported: ImportedRecords, keys: Sequence[FindKey]) -> list[ImportedResult]:
    """The merged record of the first key that has one: a result for each solver, fastest first."""
    found = dict(imported.timings(list(map(str, keys))))
    for key in keys:
        if timings := found.get(str(key)):
            tunings = imported.tunings([key.perf_key]).get(key.perf_key, {})
            return [ImportedResult(timing, tuning_for(timing, timings, tunings)) for timing in merged(timings)]
    return []
