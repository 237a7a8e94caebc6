"""hipfind db. These commands open the database themselves: no request can name a path on a service's machine."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import click

from hipfind.kernels.errors import HipfindError
from hipfind.service.cli.options import db_option, json_option
from hipfind.service.cli.output import print_json, print_table, size


@click.group("db")
def group() -> None:
    """Look after a perf db. A service can go on using it meanwhile."""


@group.command()
@click.argument("file", type=click.Path(path_type=Path))
@db_option
def backup(file: Path, db: str) -> None:
    """Write a consistent copy to a new file.

    That of a SQLite perf db is itself one. That of a PostgreSQL perf db is an archive for pg_restore.
    """
    from hipfind.perfdb.db.backup import back_up
    from hipfind.perfdb.db.database import Database

    with Database(db, create=False, upgrade=False) as database:
        back_up(database.url, file)
    click.echo(f"backed up {database.name} to {file} ({size(file.stat().st_size)})")


@group.command()
@db_option
@json_option
def check(db: str, as_json: bool) -> None:
    """Read the whole perf db and report any damage. It changes nothing."""
    from hipfind.perfdb.db import maintenance
    from hipfind.perfdb.db.database import Database

    with Database(db, create=False, upgrade=False) as database:
        checked = maintenance.check(database)
    if as_json:
        print_json({"ok": not checked.faults, **asdict(checked)})
    elif not checked.faults:
        click.echo(f"{database.name} is ok ({f'format {checked.format}' if checked.format else 'empty'})")
        print_table(("table", ">rows"), checked.counts.items())
    if checked.faults:
        raise HipfindError("\n".join([f"{database.name} is damaged:", *checked.faults]))


@group.command()
@click.option(
    "--older-than-days",
    type=click.FloatRange(0),
    help="Also remove the problems that were neither measured nor asked for in this time.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@db_option
@json_option
def prune(older_than_days: float | None, dry_run: bool, db: str, as_json: bool) -> None:
    """Remove obsolete trials and unused code objects. What an upgrade or another host still needs is kept."""
    from hipfind.perfdb.db import maintenance, pruning
    from hipfind.perfdb.db.database import Database

    with Database(db, create=False) as database:
        pruned = pruning.prune(database, older_than_days, dry_run)
        if not dry_run:
            maintenance.compact(database)
    if as_json:
        return print_json(asdict(pruned))
    removed = f"{pruned.trials} trials, {pruned.code_objects} code objects, {pruned.misses} missed problems"
    removed += f", {pruned.variants} variants of families" if pruned.variants else ""
    click.echo(f"{'would remove' if dry_run else 'removed'} {removed}")
    if pruned.unknown_trials:
        click.echo(f"kept {pruned.unknown_trials} trials of solvers that are not installed")


@group.command()
@db_option
def upgrade(db: str) -> None:
    """Bring the perf db to this release's format, after backing it up. Other commands do so unasked."""
    from hipfind.migrations import REVISIONS
    from hipfind.perfdb.db.database import Database
    from hipfind.service.logs import start_logging

    start_logging("warning", "text")
    with Database(db) as database:
        state = {None: "was created in", REVISIONS[-1]: "already has"}.get(database.format_found, "now has")
    click.echo(f"{database.name} {state} format {REVISIONS[-1]}")
