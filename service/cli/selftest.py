"""hipfind selftest."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from hipfind.kernels.errors import HipfindError
from hipfind.service.cli.options import db_option, device_options, json_option
from hipfind.service.cli.output import plain, print_json, print_markdown_table, print_table

_PASTED = ("hipfind", "torch")
"""The packages whose versions the summary names."""


@click.command()
@click.option("--operation", "operations", multiple=True, help="Only this operation's solvers; may be repeated.")
@click.option("--solver", "solvers", multiple=True, metavar="ID", help="Only this solver; may be repeated.")
@click.option("--configs", type=click.IntRange(1), default=1, show_default=True, help="Per solver and problem.")
@click.option("--speed/--no-speed", default=True, help="Also time a few layers beside PyTorch.  [default: speed]")
@click.option(
    "--model/--no-model",
    default=None,
    help="Also check and time a small PyTorch model.  [default: unless --no-speed, --operation or --solver is given]",
)
@click.option(
    "--report",
    "report_file",
    type=click.Path(dir_okay=False, path_type=Path),
    default="hipfind-selftest.json",
    show_default=True,
    help="The file to attach to a bug report.",
)
@json_option
@device_options
@db_option
def selftest(
    operations: tuple[str, ...],
    solvers: tuple[str, ...],
    configs: int,
    speed: bool,
    model: bool | None,
    report_file: Path,
    as_json: bool,
    device: str,
    cache_dir: Path | None,
    cache_bytes: int,
    compile_jobs: int | None,
    db: str,
) -> None:
    """Run every solver on this machine's device, compare it with the reference, and check the speed.

    It writes one file with the results and the machine's versions, even if the device does not open. Nothing is read
    from the perf db or stored in it. The exit status is 1 if a check fails.
    """
    from rich.console import Console
    from rich.progress import track

    from hipfind.kernels.cache import CodeCache
    from hipfind.service.cli import model_check
    from hipfind.solvers.find import Finder, speed_check
    from hipfind.solvers.find import selftest as checking
    from hipfind.solvers.find.machine_facts import machine_facts

    wanted = checking.chosen_solvers(operations, solvers)
    with_model = speed and not (operations or solvers) if model is None else model
    console = Console(stderr=True)
    shown = partial(track, console=console, transient=True, disable=not console.is_terminal)
    report: dict[str, Any] = {"machine": machine_facts()}
    try:
        with Finder(device, CodeCache(cache_dir, cache_bytes), compile_jobs) as finder:
            planned = checking.checks(finder.device, wanted, configs)
            results = list(shown(checking.run(finder, planned), "Checking", len(planned)))
            report |= checking.report(finder.device, wanted, results)
            checked = [(check.problem, trial) for check, trial in results] if speed else []
            layers = speed_check.layers(finder.device, checked)
            timed = shown(speed_check.measure(finder, layers), "Timing", len(layers))
            report["speed"] = [each.to_json() for each in timed]
        runs = model_check.RUNS if with_model else ()
        selector = finder.device.target.backend if device == "auto" else device
        report["model"] = []
        for result in shown(model_check.check_model(runs, selector, cache_dir), "Running a model", len(runs)):
            report["model"].append(asdict(result))
            report["passed"] += result.outcome == "passed"
            report["failed"] += result.outcome == "failed"
    except HipfindError as error:
        report["error"] = str(error)
        raise
    finally:
        try:
            report_file.write_text(json.dumps(report, indent=1), encoding="utf-8")
            click.echo(f"The report is in {report_file}.", err=True)
        except OSError as error:
            click.echo(f"The report could not be written: {error}", err=True)
    (print_json if as_json else _print_report)(report)
    sys.exit(1 if report["failed"] or not report["passed"] else 0)


def _print_report(report: dict[str, Any]) -> None:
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
    _print_summary(report)


def _print_summary(report: dict[str, Any]) -> None:
    """In Markdown, to be pasted into an issue."""
    versions = (f"{name} {version}" for name, version in report["machine"]["packages"].items() if name in _PASTED)
    machine = ", ".join([report["device"], report["driver"], report["compiler"], *versions])
    click.echo(f"\n{plain(machine)}: {report['passed']} passed, {report['failed']} failed")
    if rows := [*map(_layer_row, report["speed"]), *map(_model_row, report["model"])]:
        click.echo()
        print_markdown_table(("what ran", ">hipfind us", ">eager PyTorch us", ">speed-up", "result"), rows)


def _layer_row(row: dict[str, Any]) -> tuple[str, ...]:
    result = "; ".join(filter(None, (row["solver"] or "none passed", row["baseline"]["reason"])))
    return row["layer"], *_time_cells(row["time_us"], row["baseline"]["time_us"]), result


def _model_row(row: dict[str, Any]) -> tuple[str, ...]:
    detail = row["message"].partition("\n")[0] or f"error {row['error']:.1e}"
    return row["title"], *_time_cells(row["time_us"], row["pytorch_time_us"]), f"{row['outcome']}: {detail}"


def _time_cells(ours_us: float | None, theirs_us: float | None) -> tuple[str, ...]:
    times = (f"{time_us:.1f}" if time_us else "" for time_us in (ours_us, theirs_us))
    return *times, f"{theirs_us / ours_us:.2f}x" if ours_us and theirs_us else ""
