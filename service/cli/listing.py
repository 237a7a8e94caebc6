"""hipfind devices and hipfind solvers."""

from __future__ import annotations

import click

from hipfind.service.cli.options import Connection, json_option, target_options
from hipfind.service.cli.output import print_json, print_table, size


@click.command()
@json_option
@target_options(device=True)
def devices(as_json: bool, target: Connection) -> None:
    """List the attached devices and those in the perf db."""
    from hipfind.service.cli.api import connect

    with connect(target) as api:
        answer = api.get("/v1/devices")
    if as_json:
        return print_json(answer)
    rows = (
        (
            each["name"],
            "default" if each["default"] else "attached" if each["attached"] else "in the perf db",
            each["backend"],
            size(each["memory_bytes"]),
            each["model"],
            each["compiler"],
        )
        for each in answer["devices"]
    )
    print_table(("device", "state", "back end", ">memory", "model", "compiler"), rows)
    if not target.url:
        from hipfind.kernels.backends import attached

        click.echo(f"\nOn this machine, --device takes: {', '.join(attached())}")


@click.command()
@json_option
@target_options()
def solvers(as_json: bool, target: Connection) -> None:
    """List the solvers, those of installed plug-ins included."""
    if target.url:
        from hipfind.service.cli.api import connect

        with connect(target) as api:
            answer = api.get("/v1/solvers")
    else:  # no perf db is needed, so none is made
        from hipfind.service.http.routes import system

        answer = system.solvers().model_dump()
    if as_json:
        return print_json(answer)
    rows = (
        (each["id"], each["operation"], "dynamic" if each["dynamic"] else "static", each["version"], each["summary"])
        for each in answer["solvers"]
    )
    print_table(("solver", "operation", "kind", ">version", "summary"), rows)
