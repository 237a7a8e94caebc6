"""Writing a device's merged MIOpen records as the user databases that a given MIOpen version looks for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.miopen.items import write_perf_items
from hipfind.perfdb.miopen.lookup import records_of
from hipfind.perfdb.miopen.merging import (
    ImportedFile,
    ImportedRecords,
    ImportedTiming,
    Tuning,
    merged,
    preferred,
    tuning_for,
)
from hipfind.perfdb.miopen.names import Backend, FileName, base_names, device_name, version_name, version_number
from hipfind.perfdb.miopen.sqlite_db import SCHEMA_VERSION, has_columns, write_sqlite_db
from hipfind.solvers.conv.miopen_key import FIND_KEY, FindKey
from hipfind.solvers.operations import miopen_key
from hipfind.solvers.parse import parse_problem

MAX_WARNINGS = 100
_SQLITE_PERF_DB = (2, 2)
_ITEMS_BY_SOLVER = (2, 20)
"""ROCm 5.6. Until then a find record had one item for each algorithm."""
_TEXT_PERF_DB = (3, 2)
"""ROCm 6.2."""
_RADEONS_RENAMED = (3, 6, 0)
"""Some builds with this number have the new names, and some the old."""
_ROCM_VERSIONS = (5,)


@dataclass
class ExportReport:
    device: str
    miopen_version: str | None
    files: dict[str, int]
    """The number of records in each file, by name."""
    warnings: list[str]


def export_files(
    database: Database, device: str, folder: Path, version: str | None = None, backend: Backend | None = None
) -> ExportReport:
    """Writes into an empty folder. With no version, the files get the names of the newest one that was imported."""
    device, asked = device_name(device), version and version_name(version)
    with database.read() as connection:
        imported = records_of(connection, device)
        versions = {file.version for file in imported.files.values()}
        version = asked or max(sorted(versions), key=version_number) or None
        number = version_number(version) if version else _TEXT_PERF_DB
        backends = {file.backend for file in imported.files.values() if file.kind == "find"}
        backend = backend or ("OpenCL" if backends == {"OpenCL"} else "HIP")
        base, *other_bases = _bases(device, version, imported.files.values())
        stem = ".".join(filter(None, (base, backend, version)))
        merge = _Merge(imported, asked, by_find_key=number < _SQLITE_PERF_DB)

        lines = (f"{key}={_find_items(timings, number < _ITEMS_BY_SOLVER)}" for key, timings in merge.find_records())
        files = {f"{stem}.ufdb.txt": _write_lines(folder / f"{stem}.ufdb.txt", lines)}
        params = merge.perf_records()
        warnings = list(merge.warnings())
        if _SQLITE_PERF_DB <= number < _TEXT_PERF_DB:
            fitting = {key: it for key, it in params.items() if has_columns(key)}
            if lost := len(params) - len(fitting):
                warnings.append(f"{lost} tuned records are left out: this version's keys have no suffix such as xTF32")
            params = fitting
            write_sqlite_db(folder / (name := f"{base}_{SCHEMA_VERSION}.udb"), params)
        else:
            name = f"{stem}.udb.txt" if number >= _TEXT_PERF_DB else f"{base}.cd.updb.txt"
            _write_lines(folder / name, (f"{key}={write_perf_items(params[key])}" for key in sorted(params)))
        files[name] = len(params)
        warnings += _problems_sharing_a_key(connection, imported, device)
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS:] = [f"{len(warnings) - MAX_WARNINGS} more keys stand for several problems"]
    warnings += _doubts_about(version, versions)
    warnings += (f"some builds of MIOpen call this GPU {it}: for those, put that for {base}" for it in other_bases)
    for name in [name for name, records in files.items() if not records]:
        (folder / name).unlink()
        del files[name]
    return ExportReport(device, version, files, warnings)


def _bases(device: str, version: str | None, files: Collection[ImportedFile]) -> list[str]:
    """How the names should start, the likeliest first. The files that this version wrote leave no doubt."""
    names = [(FileName.read(file.name), file.version) for file in files]
    seen = [(name.base, its_version) for name, its_version in names if name.base and name.device == device]
    if written := {base for base, its_version in seen if its_version == (version or "")}:
        return sorted(written)
    bases = base_names(device)
    number = version_number(version) if version else _RADEONS_RENAMED
    if number < _RADEONS_RENAMED:
        return bases[:1]
    return bases[::-1] if number > _RADEONS_RENAMED or bases[-1] in dict(seen) else bases


def _doubts_about(version: str | None, imported: set[str]) -> Iterator[str]:
    """MIOpen reads no user database whose name differs from its own in any character."""
    if not version:
        yield "no MIOpen version is known, so only a developer's build will find these names: give one"
    elif version not in imported and (fuller := sorted(it for it in imported if it.startswith(version))):
        yield f"the MIOpen that wrote the imported files will not find these names: its version is {fuller[-1]}"
    elif version not in imported and version_number(version) >= _ROCM_VERSIONS:
        yield f"{version} looks like a version of ROCm: MIOpen's own stands in the names of its user databases"


class _Merge:
    """Chooses the find records first, since the times in them decide among the tuned parameters.

    Where `version` has a record of a problem in either database, no other version's is used. Files that tell no
    version, such as the system's, are no other version's.
    """

    def __init__(self, imported: ImportedRecords, version: str | None, by_find_key: bool) -> None:
        self._imported, self._version, self._by_find_key = imported, version, by_find_key
        self._tunings = imported.tunings()
        self._chosen: dict[str, dict[str, str | None]] = defaultdict(dict)
        self._find_keys: dict[str, set[str]] = defaultdict(set)
        self._own_keys = {
            key
            for key, by_solver in self._tunings.items()
            if any(it.file.version == version for its in by_solver.values() for it in its)
        }
        """The perf-db keys of the problems that the version has records of."""
        users = [file for file in imported.files.values() if file.is_user]
        self._is_one_pair = sorted(file.kind for file in users) == ["find", "perf"]
        """With no two user databases to merge, both are written back whole, even if they did not come together."""

    def find_records(self) -> Iterator[tuple[str, list[ImportedTiming]]]:
        for key, timings in self._imported.timings():
            perf_key = FindKey.read(key).perf_key if self._tunings else ""
            if own := [it for it in timings if it.file.version == self._version]:
                timings = own
                self._own_keys.add(perf_key)
            elif perf_key and perf_key in self._own_keys:
                timings = [it for it in timings if not it.file.version]
            best = merged(timings)
            if perf_key in self._tunings:
                self._find_keys[perf_key].add(key)
                chosen = self._chosen[key if self._by_find_key else perf_key]
                offered = self._usable(perf_key, self._tunings[perf_key])
                for timing in () if self._is_one_pair else best:
                    tuning = tuning_for(timing, timings, offered)
                    chosen[timing.item.solver] = chosen.get(timing.item.solver) or (tuning and tuning.params)
            if best:
                yield key, best

    def _usable(self, perf_key: str, by_solver: dict[str, list[Tuning]]) -> dict[str, list[Tuning]]:
        if perf_key not in self._own_keys:
            return by_solver
        return {name: [it for it in its if it.file.version in (self._version, "")] for name, its in by_solver.items()}

    def perf_records(self) -> dict[str, dict[str, str]]:
        """Parameters that lost to a faster time, measured without any, are left out."""
        written = self._imported.tunings_as_written()
        old = {key: tunings for key, tunings in written.items() if FIND_KEY.fullmatch(key)}
        for key in old:
            self._find_keys[FindKey.read(key).perf_key].add(key)
        offered = self._tunings
        if self._by_find_key:
            offered = {key: offered[perf_key] for perf_key, keys in self._find_keys.items() for key in keys} | old
        records = {}
        for key, by_solver in offered.items():
            usable = self._usable(FindKey.read(key).perf_key if self._by_find_key else key, by_solver)
            untimed = {solver: it.params for solver, its in usable.items() if (it := preferred(its, self._version))}
            records[key] = {solver: it for solver, it in (untimed | self._chosen[key]).items() if it is not None}
        return {key: params for key, params in records.items() if params}

    def warnings(self) -> Iterator[str]:
        files = [file for file in self._imported.files.values() if file.is_user and not self._is_one_pair]
        finds = [file for file in files if file.kind == "find"]
        for file in files if finds else ():
            if file.kind == "perf" and not any(map(file.goes_with, finds)):
                yield f"{file.origin}/{file.name} came with no find-db: where others have a time, it is left out"
        if self._by_find_key and (lost := len(self._tunings.keys() - self._find_keys.keys())):
            yield f"{lost} tuned records are left out: this version's perf-db needs their find-db keys"
        for perf_key, keys in self._find_keys.items():
            if len(keys) > 1 and not self._by_find_key:
                yield f"the perf-db key {perf_key} merges {' and '.join(sorted(keys))}: they share tuned parameters"


def _problems_sharing_a_key(connection: sa.Connection, imported: ImportedRecords, device: str) -> Iterator[str]:
    """Among the convolutions that this device was asked for or has measured, whose keys are being written."""
    its = sa.select(tables.devices.c.id).where(tables.devices.c.name == device)
    results, demand, problems = tables.results, tables.demand, tables.problems
    used = sa.union(
        sa.select(results.c.problem_id).where(results.c.device_id.in_(its), results.c.library == tables.OWN_LIBRARY),
        sa.select(demand.c.problem_id).where(demand.c.device_id.in_(its)),
    )
    query = sa.select(problems.c.network_config).where(problems.c.id.in_(used), problems.c.operation == "conv")
    by_key = defaultdict(list)
    for network_config in connection.scalars(query.order_by(problems.c.network_config)).all():
        by_key[miopen_key(parse_problem(network_config))].append(network_config)
    for key, configs in by_key.items():
        if key and len(configs) > 1 and list(imported.timings([key])):
            yield f"the find-db key {key} merges {' and '.join(configs)}: they share one record"


def _find_items(timings: list[ImportedTiming], old_form: bool) -> str:
    items = [timing.item for timing in timings]
    if old_form:
        items = list({item.algorithm: item for item in reversed(items)}.values())[::-1]
    return ";".join(item.text(old_form) for item in items)


def _write_lines(path: Path, lines: Iterable[str]) -> int:
    count = 0
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for line in lines:
            file.write(line + "\n")
            count += 1
    return count
