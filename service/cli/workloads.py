"""Reading the workload files of a command. Logs are read here, so that only their distinct problems are sent."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import click

from hipfind.engine.settings import Limits
from hipfind.kernels.errors import HipfindError
from hipfind.service.cli.output import plain
from hipfind.solvers.operations import driver_command

if TYPE_CHECKING:
    from hipfind.solvers.problem import Problem


class Workloads(NamedTuple):
    text: str
    """What to send as the workload."""
    places: dict[str, tuple[str, int]]
    """The file and line where each network config first appears."""
    skipped: list[dict[str, Any]]
    skipped_counts: dict[str, int]
    notes: list[dict[str, Any]]


def file_name(file: IO[bytes]) -> str:
    return plain(getattr(file, "name", "<stdin>"))


def spelled(problem: Problem) -> str:
    """Where several layouts fit a convolution, MIOpen's key holds the stated one, and a network config does not."""
    return (getattr(problem, "stated_layout", None) and driver_command(problem)) or problem.network_config


def read_files(files: Sequence[IO[bytes]]) -> Workloads:
    """Tells on standard error what was skipped. Raises if no file holds a problem."""
    from hipfind.solvers.spelling.workload import read_workload

    places: dict[str, tuple[str, int]] = {}
    counts: Counter[str] = Counter()
    rows, skipped, notes, complaints = [], [], [], []
    for file in files:
        name = file_name(file)
        try:
            workload = read_workload(file, Limits.max_job_problems)
        except HipfindError as error:
            raise HipfindError(f"{name}: {error}") from None
        rows += [{"problem": spelled(it.problem), "calls": it.calls, "line": it.line} for it in workload.entries]
        places = {entry.problem.network_config: (name, entry.line) for entry in workload.entries} | places
        skipped += [{"file": name, **skip._asdict()} for skip in workload.skipped]
        notes += [{"file": name, **note} for note in workload.listed_notes()]
        counts.update({str(kind): count for kind, count in workload.skipped_counts.items()})
        if not workload.entries:
            complaints.append(f"{name}: {workload.why_empty()}")
            continue
        faults = [skip for skip in workload.skipped if skip.kind != "noise"]
        complaints += [f"{name}, line {skip.line}: {skip.reason}" for skip in faults]
        complaints += [f"{name}, line {line}: {note}" for note, line in workload.notes.items()]
        if others := workload.skipped_counts.total() - len(faults):
            first = next((f", from line {skip.line}" for skip in workload.skipped if skip.kind == "noise"), "")
            complaints.append(f"{name}: skipped {others} other line{'s' * (others > 1)}{first}")
    if not places:
        raise HipfindError("\n".join(map(plain, complaints)))
    for complaint in complaints:
        click.echo(plain(complaint), err=True)
    return Workloads("".join(json.dumps(row) + "\n" for row in rows), places, skipped, dict(counts), notes)
