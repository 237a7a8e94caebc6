"""hipfind serve."""

from __future__ import annotations

import signal
import sys
from dataclasses import fields
from typing import Any

import click

from hipfind.engine.settings import DEFAULT_PORT, Limits, Settings
from hipfind.service.cli.options import Decorator, db_option, device_options, log_options, options, setting


class _List(click.types.StringParamType):
    """An option that can be repeated, and whose variable holds values between commas or spaces."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split()


def _list_setting(flag: str, name: str, metavar: str, meaning: str) -> Decorator:
    variable = f"HIPFIND_{name.upper()}"
    return click.option(flag, name, envvar=variable, type=_List(), multiple=True, metavar=metavar, help=meaning)


_limit_options = options(
    *(
        setting("--" + limit.name.replace("_", "-"), type=click.IntRange(1), default=limit.default, metavar="N")
        for limit in fields(Limits)
    )
)


@click.command()
@setting("--host", default=Settings.host, help="Any address but loopback needs tokens, or --no-auth.")
@setting("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, metavar="PORT", help="0 takes a free one.")
@db_option
@device_options
@_list_setting("--write-token", "write_tokens", "TOKEN", "May do anything. Better set in HIPFIND_WRITE_TOKENS.")
@_list_setting("--read-token", "read_tokens", "TOKEN", "May start no work. Better set in HIPFIND_READ_TOKENS.")
@setting("--no-auth", is_flag=True, help="Let anyone who can reach the address do anything.")
@_list_setting("--allow-host", "allowed_hosts", "NAME", "Another name that browsers and clients use for the service.")
@setting("--drain-s", type=click.FloatRange(0, 86400), default=Settings.drain_s, help="How long stopping waits.")
@log_options
@_limit_options
def serve(log_level: str, log_format: str, **arguments: Any) -> None:
    """Run the service. With --device none it measures only through workers."""
    from hipfind.service.http import server
    from hipfind.service.logs import start_logging

    start_logging(log_level, log_format)
    limits = Limits(**{limit.name: arguments.pop(limit.name) for limit in fields(Limits)})
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: sys.exit(0))  # being told to stop is no failure
    server.serve(Settings(limits=limits, **arguments))
