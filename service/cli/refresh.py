"""hipfind refresh."""

from __future__ import annotations

import sys

import click

from hipfind.service.cli.options import Connection, json_option, target_options
from hipfind.service.cli.output import plain, print_json

_BATCH = 32


@click.command()
@click.option("--dry-run", is_flag=True, help="Only list the outdated problems.")
@json_option
@target_options(device=True)
def refresh(dry_run: bool, as_json: bool, target: Connection) -> None:
    """After an upgrade, measure the former best configs of every outdated problem again.

    A tuned problem counts as tuned again after a few trials. Ctrl-C keeps what was measured. The exit status is 1 if
    a problem fails.
    """
    from hipfind.service.cli.api import connect

    failures = []
    with connect(target) as api:
        outdated = api.get("/v1/outdated", device=target.device)
        names = [each["network_config"] for each in outdated["problems"]]
        for start in range(0, 0 if dry_run else len(names), _BATCH):
            some = names[start : start + _BATCH]
            results = api.post("/v1/find/batch", problems=some, device=target.device)["results"]
            for name, result in zip(some, results, strict=True):
                if reason := result.get("detail") or result.get("note"):
                    failures.append({"network_config": name, "reason": reason})
            click.echo(f"{start + len(some)} of {len(names)} problems", err=True)
    if as_json:
        print_json(outdated | {"failures": failures})
    else:
        for each in outdated["problems"] if dry_run else failures:
            click.echo(plain(f"{each['network_config']}: {each['reason']}"))
        done = f"{len(names)} are outdated" if dry_run else f"refreshed {len(names) - len(failures)}"
        click.echo(plain(f"{done} of the {outdated['total']} problems on {outdated['device']}"))
    sys.exit(bool(failures))
