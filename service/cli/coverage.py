"""hipfind coverage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import IO, Any

import click

from hipfind.service.cli.options import Connection, json_option, target_options
from hipfind.service.cli.output import duration, plain, print_json, print_table
from hipfind.service.cli.workloads import read_files


@click.command()
@click.argument("files", metavar="FILE...", type=click.File("rb"), nargs=-1, required=True)
@click.option("--library", type=click.Choice(["hipfind", "miopen"]), help="[default: hipfind]")
@click.option("--commands", is_flag=True, help="Print only the MIOpenDriver lines that would tune MIOpen's gaps.")
@json_option
@target_options(device=True)
def coverage(
    files: Sequence[IO[bytes]], library: str | None, commands: bool, as_json: bool, target: Connection
) -> None:
    """Say which of a workload's problems are stored, fall to a naive solver, are outdated or are missing.

    FILE is a log or a list of problems, or - for standard input. --device may be a name such as gfx942:304. The
    problems are ordered by calls times cost, and nothing is measured.
    """
    from hipfind.service.cli.api import connect

    if commands and (as_json or library == "hipfind"):
        raise click.UsageError("--commands is for the library miopen, and excludes --json")
    read = read_files(files)
    with connect(target) as api:
        library = "miopen" if commands else library
        report = api.post("/v1/coverage", workload=read.text, device=target.device, library=library)
    for problem in report["problems"]:
        problem["file"], problem["line"] = read.places[problem["network_config"]]
    tuning = [problem["tune_command"] for problem in report["problems"] if problem["tune_command"]]
    if as_json:
        return print_json(
            report | {"skipped": read.skipped, "skipped_counts": read.skipped_counts, "notes": read.notes}
        )
    if not commands:
        _print(report, with_files=len(files) > 1)
        click.echo("\nThese lines would tune the gaps:\n" if tuning else "", nl=False)
    for line in tuning:
        click.echo(plain(line))


def _print(report: Any, with_files: bool) -> None:
    rows = (
        (
            f"{it['file']}:{it['line']}" if with_files else it["line"],
            *(
                it["calls"],
                "?" if it["state"] == "unsupported" else f"{it['share']:.1%}",
                it["state"],
                duration(it["time_us"]),
                it["solver"],
            ),
            it["network_config"],
        )
        for it in report["problems"]
    )
    print_table((">line", ">calls", ">share", "state", ">time", "solver", "problem"), rows)
    states = ", ".join(
        f"{count} {state} ({_share_of_state(report, state)})" for state, count in report["counts"].items() if count
    )
    click.echo("\n" + plain(f"{report['library']} on {report['device']}: {states}"))
    for reason, count in Counter(it["reason"] for it in report["problems"] if it["reason"]).items():
        click.echo(plain(f"{count} outdated, because {reason}: `hipfind refresh` measures their best configs again"))
    if report["note"]:
        click.echo(plain(report["note"]))


def _share_of_state(report: Any, state: str) -> str:
    """Nothing tells what an unsupported problem costs, so the shares are of the others alone."""
    if state == "unsupported":
        return "cost unknown"
    return f"{report['shares'][state]:.0%} of the {'known ' if report['counts']['unsupported'] else ''}cost"
