"""hipfind bundle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import click

from hipfind.engine.settings import Settings
from hipfind.kernels.errors import HipfindError
from hipfind.service.cli.options import db_option, device_options, json_option
from hipfind.service.cli.output import plain, print_json, size
from hipfind.service.cli.workloads import read_files


@click.command()
@click.argument("files", metavar="WORKLOAD...", type=click.File("rb"), nargs=-1, required=True)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The bundle.")
@json_option
@device_options
@db_option
def bundle(files: Sequence[IO[bytes]], output: Path, as_json: bool, **settings: Any) -> None:
    """Write a small, read-only perf db with just these workloads' winners, their families and their code.

    It answers on a machine with no compiler and no network, wherever a perf db is taken. It holds the results of
    every device that the perf db knows. Problems that have none are first measured, unless --device is none.
    """
    from hipfind.engine.bundles import make_bundle
    from hipfind.engine.engine import Engine
    from hipfind.service.logs import start_logging
    from hipfind.solvers.parse import parse_problem
    from hipfind.torch.dispatch import building

    start_logging("warning", "text")
    problems = list(map(parse_problem, read_files(files).places))
    with Engine(Settings(background=False, **settings)) as engine:
        report = make_bundle(engine, problems, output, building.cached())
    if as_json:
        print_json(asdict(report))
    else:
        held = ", ".join(f"{count} on {device}" for device, count in report.problems.items())
        click.echo(plain(f"wrote {output} ({size(output.stat().st_size)}): of {len(problems)} problems, {held}"))
        if report.families:
            held = ", ".join(f"{count} on {device}" for device, count in report.families.items())
            click.echo(plain(f"families, for other batch and image sizes: {held}"))
        if report.outdated:
            click.echo(f"{len(report.outdated)} have older code: `hipfind refresh` renews it")
    if report.missing:
        raise HipfindError("\n".join(["the bundle has no winner for these problems:", *report.missing]))
