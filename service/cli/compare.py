"""hipfind db diff."""

from __future__ import annotations

import os
import re
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from hipfind.engine.settings import Limits
from hipfind.kernels.errors import HipfindError
from hipfind.kernels.redaction import without_secrets
from hipfind.service.cli.options import Connection, json_option, target_options
from hipfind.service.cli.output import duration, plain, print_json, print_table

if TYPE_CHECKING:
    from hipfind.perfdb.db.database import Database

_DEVICE = re.compile(r"((?:gfx[0-9]|sm[0-9]|cpu)[\w-]*(?::[^@]*)?)(?:@(.+))?", re.IGNORECASE)
_ALL = 1_000_000


class _ComparedFile(NamedTuple):
    database: str | None
    """None for the command's own perf db."""
    device: str | None
    version: str | None

    @classmethod
    def read(cls, text: str, device: str | None) -> _ComparedFile:
        if "://" in text or os.path.exists(text):  # noqa: PTH110 (Path raises for a name that is too long)
            return cls(text, device, None)
        if named := _DEVICE.fullmatch(text):
            return cls(None, named[1], named[2])
        raise click.UsageError(f"{plain(without_secrets(text))} is neither a file nor a device such as gfx942:304")


@click.command()
@click.argument("old")
@click.argument("new")
@click.option("--device", help="Which device of a database, if it has several.")
@click.option("--library", type=click.Choice(["hipfind", "miopen"]), help="[default: hipfind, if both sides have it]")
@click.option("--threshold", type=click.FloatRange(0, 100), default=0.05, show_default=True, help="The least change.")
@click.option(
    "--show", type=click.Choice(["changed", "slower", "faster", "winner", "all"]), default="changed", show_default=True
)
@click.option("--limit", type=click.IntRange(0, _ALL), default=100, show_default=True, help="Problems to list.")
@click.option("--check", is_flag=True, help="Exit with status 1 if any problem is slower.")
@json_option
@target_options()
def diff(
    old: str,
    new: str,
    device: str | None,
    library: str | None,
    check: bool,
    as_json: bool,
    target: Connection,
    **terms: Any,
) -> None:
    """Compare the winners of two databases, devices or versions.

    OLD and NEW are each a device in the perf db (gfx942:304), one in a version (gfx942:304@3.5), another perf db, or
    anything that `hipfind import` takes.
    """
    operands = _ComparedFile.read(old, device), _ComparedFile.read(new, device)
    if target.url and (operands[0].database is None) != (operands[1].database is None):
        raise click.UsageError("a service compares its own results only: import the file first")
    if target.url and operands[0].database is None:
        answer = _ask(target, *operands, library, terms)
    else:
        answer = _compare(target.settings.db, *operands, library, terms)
    if as_json:
        print_json(answer)
    else:
        _print(answer)
    if check and answer["slower"]:
        raise HipfindError(f"{answer['slower']} of {answer['compared']} problems are slower")


def _ask(target: Connection, old: _ComparedFile, new: _ComparedFile, library: str | None, terms: dict[str, Any]) -> Any:
    from hipfind.service.cli.api import connect

    sides = {"old_device": old.device, "old_version": old.version, "new_device": new.device, "new_version": new.version}
    with connect(target) as api:
        return api.get("/v1/diff", library=library, **sides, **terms)


def _compare(db: str, old: _ComparedFile, new: _ComparedFile, library: str | None, terms: dict[str, Any]) -> Any:
    from hipfind.perfdb.transfer.diff import Wanted, compare

    with ExitStack() as stack:
        devices = {it.database: it.device for it in (old, new)}
        opened = {name: stack.enter_context(_open(stack, name, db, it).read()) for name, it in devices.items()}
        before, after = (Wanted(opened[it.database], it.device, it.version) for it in (old, new))
        page = slice(terms.pop("limit"))
        return asdict(compare(before, after, library=library, page=page, **terms))


def _open(stack: ExitStack, name: str | None, own: str, device: str | None) -> Database:
    """Files that are not a perf db are imported into one that lasts as long as the command."""
    from hipfind.perfdb.db.database import Database
    from hipfind.perfdb.miopen.importing import FileFacts
    from hipfind.perfdb.miopen.sqlite_db import is_sqlite
    from hipfind.perfdb.transfer.files import import_path
    from hipfind.service.cli.sources import sources

    if name is None or "://" in name or is_sqlite(Path(name)):
        return stack.enter_context(Database(name or own, create=False))
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hipfind-")))
    database = stack.enter_context(Database(scratch / "side.db"))
    for path, origin in sources([Path(name)]):
        given = FileFacts(origin, device, overrule=False)
        try:
            report = import_path(database, path, path.name, Limits.max_upload_bytes, given)
        except (HipfindError, OSError) as error:
            raise HipfindError(f"{path}: {error}") from None
        for bad in report.bad_lines:
            click.echo(plain(f"{path}, line {bad.line}: {bad.reason}"), err=True)
    return database


def _print(answer: Any) -> None:
    if answer["problems"]:
        rows = (
            (
                *(f"{it['ratio']:.2f}x", duration(it["old_us"]), duration(it["new_us"])),
                *(_winners(it), it["network_config"]),
            )
            for it in answer["problems"]
        )
        print_table((">new/old", ">old", ">new", "winner", "problem"), rows)
        unlisted = answer["total"] - len(answer["problems"])
        click.echo(f"and {unlisted} more: raise --limit\n" if unlisted else "")
    counts = "{compared} compared, {only_old} only in the old, {only_new} only in the new"
    click.echo(plain(("{library}, {old_device} to {new_device}: " + counts).format(**answer)))
    if answer["compared"]:
        changes = "{slower} slower, {faster} faster, {winner_changed} with another winner"
        click.echo((changes + "; new time over old {ratio:.3f} (geometric mean)").format(**answer))


def _winners(problem: Any) -> str:
    if problem["old_solver"] != problem["new_solver"]:
        return f"{problem['old_solver']} -> {problem['new_solver']}"
    return f"{problem['new_solver']}{' (another config)' * problem['config_changed']}"
