"""hipfind tune --pending."""

from __future__ import annotations

import os

import click
from click.core import ParameterSource

from hipfind.kernels.errors import HipfindError
from hipfind.service.cli.options import Connection
from hipfind.service.cli.output import plain, print_json


def tune_pending(target: Connection, as_json: bool) -> None:
    """Without --db or HIPFIND_DB, it works on the perf db that jobs use by default."""
    from hipfind.perfdb.db.peeking import Contents, contents_of
    from hipfind.torch.settings import TorchSettings
    from hipfind.torch.tuning.pending import finish_pending

    if target.url:
        raise click.UsageError("--pending needs a perf db: a job that asks a service leaves nothing pending")
    is_named = click.get_current_context().get_parameter_source("db") is not ParameterSource.DEFAULT
    db = TorchSettings.read(db=target.settings.db).db if is_named else None
    if db and contents_of(db) is Contents.MISSING:
        raise HipfindError(f"there is no perf db at {db}")
    if target.settings.cache_dir:
        os.environ["HIPFIND_CACHE_DIR"] = str(target.settings.cache_dir)
    tuned, failures = [], {}
    for key, failure in finish_pending(db, target.settings.device):
        if failure:
            failures[key] = failure
        else:
            tuned.append(key)
            click.echo(plain(f"tuned {key}"), err=True)
    if as_json:
        print_json({"tuned": tuned, "failures": failures})
    else:
        click.echo(f"tuned {len(tuned)} pending problems and families" if tuned or failures else "nothing is pending")
    if failures:
        raise HipfindError("\n".join(["these stay pending:", *(f"{key}: {why}" for key, why in failures.items())]))
