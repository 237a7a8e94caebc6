"""hipfind's own results as JSON Lines: one line for each device, trial, search, family entry and pending item.

A file holds no code, and nothing in it is ever launched. `merging` builds a trial's launches again from the solver.
"""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from hipfind.kernels.device import CPU_FORMS, Device, Target, amd_target, cpu_target, nvidia_target
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results import families, rows
from hipfind.perfdb.results.history import FinishedSearch, StoredTrial
from hipfind.perfdb.results.pending import PendingItem
from hipfind.perfdb.transfer.merging import ForeignResults, ForeignSearch, ForeignTrial, Merger, invoker_digest
from hipfind.perfdb.transfer.reading import ImportReport, numbered_lines
from hipfind.solvers.find import Effort
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem
from hipfind.solvers.spelling.values import shown

FORMAT = 1
_BATCH = 1000
_MAX_LINE_CHARS = 2**20
_CLOCK_SKEW_S = 86_400
_JSON_COLUMNS = ("config", "limits")

_Text = Annotated[str, Field(max_length=500, pattern=r"^[^\x00]*$")]
_Body = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Small = Annotated[int, Field(ge=0, lt=2**31)]
_Amount = Annotated[float, Field(ge=0)]


class _ExchangeLine(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, strict=True, defer_build=True)


class _Header(_ExchangeLine):
    type: Literal["hipfind-results"]
    format: int


class _DeviceLine(_ExchangeLine):
    type: Literal["device"]
    arch: Annotated[str, Field(pattern=r"^(cpu(-\w{1,10})?|gfx[0-9a-f]{3,4}|sm[0-9]{2,3})$")]
    lds_bytes: _Small
    compute_units: Annotated[int, Field(ge=1, lt=10_000)]
    model: _Text
    memory_bytes: _Count
    l2_bytes: _Count
    driver: _Text
    compiler: _Text
    chip_id: Annotated[str, Field(pattern=r"^[0-9a-f]{0,8}$")] = ""

    def device(self) -> Device:
        return Device(self._target(), **self.model_dump(exclude={"type", "arch", "lds_bytes"}))

    def _target(self) -> Target:
        """Only its name is taken from the file, since a target ends up in a compiler's flags."""
        if self.arch.startswith("gfx"):
            return amd_target(self.arch)
        if self.arch.startswith("sm"):
            return nvidia_target(int(self.arch[2:]), self.lds_bytes)
        if (form := self.arch[4:] or CPU_FORMS[0]) not in CPU_FORMS:
            raise HipfindError(f"there is no device {self.arch}")
        return cpu_target(form)


class _ResultLine(_ExchangeLine):
    device: _Text
    network_config: _Text
    solver: _Text
    solver_version: _Small
    source_hash: _Text
    compiler: _Text


class _TrialLine(_ResultLine):
    type: Literal["trial"]
    config: Annotated[dict[_Text, Annotated[int, Field(gt=-(2**63), lt=2**63)]], Field(max_length=40)]
    outcome: Outcome
    message: str
    time_us: _Amount | None
    spread_us: _Amount | None
    samples: _Small
    bound_us: _Amount | None
    max_error: _Amount | None
    workspace_bytes: _Count
    deterministic: bool
    dynamic: bool
    compile_s: _Amount
    driver: _Text
    measured_at: _Amount
    prepared_time_us: _Amount | None = None
    margin_us: _Amount = 0.0
    alignment_bytes: Annotated[int, Field(ge=1, lt=2**31)] = Trial.alignment_bytes
    invoker_digest: _Text | None = None

    def foreign(self) -> ForeignTrial:
        trial = Trial(**{name: getattr(self, name) for name in rows.TRIAL_FIELDS})
        return ForeignTrial(StoredTrial(trial, self.driver, self.compiler, self.measured_at), self.invoker_digest)


class _SearchLine(_ResultLine):
    type: Literal["search"]
    effort: Effort
    limits: Annotated[dict[_Text, int | float], Field(max_length=10)]
    finished_at: _Amount

    def foreign(self) -> ForeignSearch:
        stamp = self.solver, self.solver_version, self.source_hash, self.compiler
        return ForeignSearch(FinishedSearch(*stamp, self.effort, self.limits), self.finished_at)


class _FamilyLine(_ExchangeLine):
    type: Literal["family"]
    device: _Text
    family: _Text
    id: _Text
    body: _Body
    code_ids: tuple[Annotated[str, Field(pattern=r"^\w{1,100}$")], ...]
    created_at: _Amount

    def merge(self, merger: Merger, device: Device) -> bool:
        return merger.merge_family(device, families.FamilyEntry(**self.model_dump(exclude={"type", "device"})))


class _PendingLine(_ExchangeLine):
    type: Literal["pending"]
    device: _Text
    key: Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]
    body: _Body
    weight: float

    def merge(self, merger: Merger, device: Device) -> bool:
        return merger.merge_pending(device, PendingItem(self.key, self.body, self.weight))


_RecordLine = _TrialLine | _SearchLine | _FamilyLine | _PendingLine
_AnyLine = Annotated[_Header | _DeviceLine | _RecordLine, Field(discriminator="type")]


def export_results(database: Database, device: str | None = None) -> Iterator[str]:
    """The lines, from one snapshot. `device` is a short name or a key."""
    devices = tables.devices
    wanted = devices.c.description.is_not(None) & (sa.true() if device is None else _is_named(device))
    with database.read() as connection:
        found = connection.scalars(sa.select(devices.c.description).where(wanted).order_by(devices.c.key)).all()
        if device is not None and not found:
            raise HipfindError(f"the perf db has no results of hipfind's own for the device {shown(device)}")
        yield _line(type="hipfind-results", format=FORMAT)
        for description in found:
            target = description.pop("target")
            yield _line(type="device", arch=target["arch"], lds_bytes=target["lds_bytes"], **description)
        for kind, table in (("trial", tables.trials), ("search", tables.searches)):
            subject = devices.c.key.label("device"), tables.problems.c.network_config
            facts = [column for column in table.c if column.name not in ("id", "problem_id", "device_id", "merged")]
            query = sa.select(*subject, *facts).select_from(table.join(tables.problems).join(devices)).where(wanted)
            ordered = query.order_by(*subject, *table.primary_key).execution_options(yield_per=_BATCH)
            for row in connection.execute(ordered).mappings():
                values = {name: json.loads(value) if name in _JSON_COLUMNS else value for name, value in row.items()}
                values.pop("digest", None)
                if invoker_json := values.pop("invoker_json", None):
                    values["invoker_digest"] = invoker_digest(invoker_json)
                yield _line(type=kind, **values)
        for entry in filter(families.is_sound, connection.execute(_with_device(tables.families).where(wanted))):
            yield _line(type="family", device=entry.device, **families.read_entry(entry)._asdict())
        for item in connection.execute(_with_device(tables.pending).where(wanted)):
            yield _line(type="pending", device=item.device, key=item.key, body=item.body, weight=item.weight)


def _with_device(table: sa.Table) -> sa.Select[*tuple[Any, ...]]:
    device = tables.devices.c.key.label("device")
    return sa.select(device, table).select_from(table.join(tables.devices)).order_by(device, *table.primary_key)


def _is_named(device: str) -> sa.ColumnElement[bool]:
    return (tables.devices.c.key == device) | (tables.devices.c.name == device)


def _line(**values: Any) -> str:
    return json.dumps(values, separators=(",", ":")) + "\n"


def is_results_file(path: Path) -> bool:
    return any(line.lstrip().startswith('{"') for _, line in islice(numbered_lines(path, _MAX_LINE_CHARS), 10))


def import_results(database: Database, path: Path, name: str) -> ImportReport:
    """Adds a file's trials and searches. `Merger` has the rules."""
    report = ImportReport(name, "results")
    with closing(Merger(database)) as merger:
        _read(path, merger, report)
    report.require_records()
    return report


def _read(path: Path, merger: Merger, report: ImportReport) -> None:
    reader: TypeAdapter[_AnyLine] = TypeAdapter(_AnyLine)
    devices: dict[str, Device] = {}
    batch: dict[tuple[str, str], list[_TrialLine | _SearchLine]] = defaultdict(list)
    problems: dict[str, Problem] = {}
    for number, text in numbered_lines(path, _MAX_LINE_CHARS):
        try:
            line = reader.validate_json(text)
            if isinstance(line, _DeviceLine):
                devices[rows.device_key(line.device())] = line.device()
            elif not isinstance(line, _Header):
                _check(line, devices)
            if isinstance(line, _ResultLine):
                problems[line.network_config] = problems.get(line.network_config) or parse_problem(line.network_config)
        except ValidationError as error:
            fault = error.errors()[0]
            report.skip(number, f"{'.'.join(map(str, fault['loc'][1:]))[:60]}: {fault['msg'][:200]}".removeprefix(": "))
            continue
        except HipfindError as error:
            report.skip(number, str(error))
            continue
        if isinstance(line, _Header) and line.format > FORMAT:
            raise HipfindError(f"it has format {line.format}, from a newer hipfind: this one reads up to {FORMAT}")
        if isinstance(line, _FamilyLine | _PendingLine):
            report.records += 1
            report.unchanged &= not line.merge(merger, devices[line.device])
            report.devices = sorted({*report.devices, line.device})
        if isinstance(line, _TrialLine | _SearchLine):
            batch[line.network_config, line.device].append(line)
            report.records += 1
            if report.records % _BATCH == 0 or len(batch) > _BATCH // 10:
                _write(merger, batch, problems, devices, report)
    _write(merger, batch, problems, devices, report)


def _check(line: _RecordLine, devices: dict[str, Device]) -> None:
    if line.device not in devices:
        raise HipfindError(f"no line before it describes the device {shown(line.device)}")
    if isinstance(line, _TrialLine):
        if line.outcome is Outcome.OK and not line.time_us:
            raise HipfindError("an ok trial needs a time_us above 0")
        if line.measured_at > time.time() + _CLOCK_SKEW_S:
            raise HipfindError("its measured_at lies in the future, so no later file could replace it")


def _write(
    merger: Merger,
    batch: dict[tuple[str, str], list[_TrialLine | _SearchLine]],
    problems: dict[str, Problem],
    devices: dict[str, Device],
    report: ImportReport,
) -> None:
    """Stores what is new in the batch, and empties it."""
    parts = [
        ForeignResults(
            problems[network_config],
            devices[key],
            [line.foreign() for line in lines if isinstance(line, _TrialLine)],
            [line.foreign() for line in lines if isinstance(line, _SearchLine)],
        )
        for (network_config, key), lines in batch.items()
    ]
    if merger.merge(parts):
        report.unchanged = False
    report.devices = sorted({*report.devices, *(key for _, key in batch)})
    batch.clear()
    problems.clear()
