"""hipfind imports."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import click

from hipfind.kernels.errors import HipfindError
from hipfind.service.cli.options import Connection, json_option, target_options
from hipfind.service.cli.output import plain, print_json, print_table


@click.group()
def imports() -> None:
    """List and remove the imported MIOpen databases."""


@imports.command("list")
@json_option
@target_options()
def list_imports(as_json: bool, target: Connection) -> None:
    """The imported files, oldest first."""
    from hipfind.service.cli.api import connect

    with connect(target, create=False) as api:
        answer = api.get("/v1/miopen/files")
    if as_json:
        return print_json(answer)
    print_table(
        (">id", "device", ">records", "imported", "file", "origin"),
        ((it["id"], it["device"], it["records"], _when(it), it["name"], it["origin"]) for it in answer["files"]),
    )


@imports.command()
@click.argument("ids", metavar="[ID]...", type=int, nargs=-1)
@click.option("--origin", help="Remove every file of this origin.")
@json_option
@target_options()
def remove(ids: Sequence[int], origin: str | None, as_json: bool, target: Connection) -> None:
    """Remove imported files with their records. `hipfind imports list` shows the ids and origins."""
    from hipfind.service.cli.api import connect

    if not ids and origin is None:
        raise click.UsageError("name the files by their ids, or by --origin")
    with connect(target, create=False) as api:
        origins = {it["id"]: it["origin"] for it in api.get("/v1/miopen/files")["files"]}
        if unknown := [it for it in ids if it not in origins]:
            raise HipfindError(f"no imported file has the id {unknown[0]}, so nothing was removed")
        if origin is not None and origin not in origins.values():
            raise HipfindError(plain(f"no imported file has the origin {origin}, so nothing was removed"))
        removed = [api.post(f"/v1/miopen/files/{it}/remove") for it in origins if it in ids or origins[it] == origin]
    if as_json:
        return print_json({"files": removed})
    for file in removed:
        click.echo(plain(f"removed {file['name']} of {file['origin']}"))


def _when(file: Any) -> str:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(file["imported_at"]))
    return when if file.get("finished", True) else "unfinished"
