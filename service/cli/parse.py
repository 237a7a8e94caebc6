"""hipfind parse."""

from __future__ import annotations

from typing import IO

import click

from hipfind.engine.settings import Limits
from hipfind.kernels.errors import HipfindError
from hipfind.service.cli.options import Connection, json_option, target_options
from hipfind.service.cli.output import plain, print_json


@click.command()
@click.argument("file", type=click.File("rb"))
@json_option
@target_options()
def parse(file: IO[bytes], as_json: bool, target: Connection) -> None:
    """Print the network config of each problem in a file.

    FILE is a log or a list of problems in any spelling, plain or compressed, or - for standard input. Lines that
    cannot be read are reported by number, and do not stop the rest. It needs no perf db and no service.
    """
    from hipfind.engine.parsing import spellings
    from hipfind.solvers.spelling.workload import read_workload

    workload = read_workload(file, Limits.max_job_problems)
    if not workload.entries:
        raise HipfindError(plain(workload.why_empty()))
    faults = [skip for skip in workload.skipped if skip.kind != "noise"]
    if as_json:
        problems = [spellings(entry.problem) | {"calls": entry.calls} for entry in workload.entries]
        print_json(
            {
                "problems": problems,
                "skipped": [{"line": skip.line, "reason": skip.reason} for skip in faults],
                "notes": workload.listed_notes(),
            }
        )
    else:
        click.echo("\n".join(entry.problem.network_config for entry in workload.entries))
    for note, line in workload.notes.items():
        click.echo(f"line {line}: {note}", err=True)
    for skip in faults:
        click.echo(plain(f"line {skip.line}: {skip.reason}"), err=True)
    if unlisted := workload.skipped_counts.total() - workload.skipped_counts["noise"] - len(faults):
        click.echo(f"and {unlisted} more lines were skipped", err=True)
