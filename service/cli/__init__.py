"""The command line. A command imports what is slow inside its function, so that `--help` and `parse` start at once."""

from __future__ import annotations

import atexit
import gc
import signal
import sys
from typing import Any

import click

from hipfind.kernels.errors import HipfindError
from hipfind.service.cli import (
    bundle,
    compare,
    coverage,
    db,
    find,
    imports,
    jobs,
    listing,
    parse,
    refresh,
    run,
    runtime,
    selftest,
    serve,
    transfer,
    worker,
)

for _command in (compare.diff, transfer.export_results, transfer.merge):
    db.group.add_command(_command)

COMMANDS = (
    run.run,
    serve.serve,
    find.find,
    jobs.tune,
    jobs.jobs,
    worker.worker,
    parse.parse,
    transfer.import_files,
    imports.imports,
    transfer.export,
    coverage.coverage,
    refresh.refresh,
    bundle.bundle,
    runtime.runtime,
    listing.devices,
    listing.solvers,
    selftest.selftest,
    db.group,
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except HipfindError as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)


@click.group(cls=_Commands, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hipfind")
def hipfind() -> None:
    """Find the fastest right GPU kernel for a problem, and remember it.

    Most options can also be set by a variable: --db by HIPFIND_DB, and so on.
    """


def main() -> None:
    # Looking for garbage among the modules, as they load and again at exit, would take up to a fifth of a command.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # unwinds, which ends child processes
    hipfind(prog_name="hipfind")
