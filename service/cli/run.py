"""hipfind run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import click

from hipfind.kernels.errors import HipfindError


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--url", metavar="URL", help="Ask the service there, in place of opening a perf db.")
@click.option("--db", metavar="PATH_OR_URL", help="A perf db or a bundle.  [default: this user's own]")
@click.option(
    "--mode",
    type=click.Choice(["hybrid", "fast"]),
    help="Measure at once, or never.  [default: tune beside the job]",
)
@click.option("--baseline/--no-baseline", default=None, help="Measure PyTorch too, and run it where it wins.")
@click.option("--tf32/--no-tf32", default=None, help="Allow TF32 in fp32 convolutions.  [default: not on ROCm]")
@click.option("--strict", is_flag=True, default=None, help="Fail on a call that has no stored answer.")
@click.option(
    "--save-workload",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Add the job's problems to this file, for `tune` and `bundle`.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    url: str | None,
    db: str | None,
    mode: str | None,
    baseline: bool | None,
    tf32: bool | None,
    strict: bool | None,
    save_workload: Path | None,
    command: Sequence[str],
) -> None:
    """Run an unchanged PyTorch program on hipfind's kernels: hipfind run -- python train.py

    Every Python process that the command starts is enabled when it imports PyTorch, and prints a table of what ran
    when it exits. The exit status is the command's.
    """
    from hipfind.torch.running import STARTUP_FOLDER
    from hipfind.torch.settings import TorchSettings

    if url and db:
        raise click.UsageError("--db and --url exclude each other: a service has its own perf db")
    settings = TorchSettings.read(url, db, mode, baseline, tf32, strict)
    variables = {
        "HIPFIND_RUN": "1",
        "HIPFIND_URL": settings.url,
        "HIPFIND_DB": settings.db,
        "HIPFIND_MODE": settings.mode,
        "HIPFIND_BASELINE": str(int(settings.baseline)),
        "HIPFIND_TF32": None if settings.tf32 is None else str(int(settings.tf32)),
        "HIPFIND_STRICT": str(int(settings.strict)),
        "HIPFIND_SAVE_WORKLOAD": save_workload and save_workload.absolute(),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")])),
    }
    environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
    try:
        if save_workload:
            save_workload.touch()
    except OSError as error:
        raise HipfindError(f"cannot write {save_workload}: {error.strerror}") from error
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise HipfindError(f"cannot run {command[0]}: {error.strerror}") from error
