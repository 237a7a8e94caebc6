"""hipfind selftest."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from hipfind.service.cli.options import db_option, device_options, json_option
from hipfind.service.cli.output import plain, print_json, print_table


@click.command()
@click.option("--operation", "operations", multiple=True, help="Only this operation's solvers; may be repeated.")
@click.option("--solver", "solvers", multiple=True, metavar="ID", help="Only this solver; may be repeated.")
@click.option("--configs", type=click.IntRange(1), default=1, show_default=True, help="Per solver and problem.")
@json_option
@device_options
@db_option
def selftest(
    operations: tuple[str, ...],
    solvers: tuple[str, ...],
    configs: int,
    as_json: bool,
    device: str,
    cache_dir: Path | None,
    cache_bytes: int,
    compile_jobs: int | None,
    db: str,
) -> None:
    """Run every solver on this machine's device over a spread of shapes, and compare it with the reference.

    Nothing is read from the perf db or stored in it. The exit status is 1 if a check fails.
    """
    from rich.console import Console
    from rich.progress import track

    from hipfind.kernels.cache import CodeCache
    from hipfind.solvers.find import Finder
    from hipfind.solvers.find import selftest as engine

    wanted = engine.chosen_solvers(operations, solvers)
    with Finder(device, CodeCache(cache_dir, cache_bytes), compile_jobs) as finder:
        planned = engine.checks(finder.device, wanted, configs)
        console = Console(stderr=True)
        running = engine.run(finder, planned)
        results = track(
            running, "Checking", len(planned), console=console, transient=True, disable=not console.is_terminal
        )
        report = engine.report(finder.device, wanted, list(results))
    (print_json if as_json else _print_report)(report)
    sys.exit(1 if report["failed"] or not report["passed"] else 0)


def _print_report(report: dict[str, Any]) -> None:
    click.echo(f"{report['device']}, {report['driver']}, {report['compiler']}\n")
    rows = (
        (
            row["solver"],
            row["passed"],
            row["failed"],
            "" if row["max_error"] is None else f"{row['max_error']:.1e}",
            "FAILED" if row["failed"] else "ok" if row["passed"] else "applies to none of the shapes on this device",
        )
        for row in report["solvers"]
    )
    print_table(("solver", ">passed", ">failed", ">max error", "result"), rows)
    for failure in report["failures"]:
        click.echo(f"\n{failure['solver']} {failure['config']}\n  on {failure['network_config']}")
        click.echo(f"  {failure['outcome']}: {plain(failure['message'])}")
    click.echo(f"\n{report['passed']} passed, {report['failed']} failed")
