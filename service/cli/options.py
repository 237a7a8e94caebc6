"""The options that commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from hipfind.engine.settings import NO_DEVICE, Settings

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


def setting(flag: str, *names: str, **attributes: Any) -> Decorator:
    """An option that a variable can set too: --cache-dir by HIPFIND_CACHE_DIR."""
    variable = "HIPFIND_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, **{"envvar": variable, "show_default": True, **attributes})


def options(*decorators: Decorator) -> Decorator:
    """Several options as one, listed in this order."""
    return lambda command: functools.reduce(lambda inner, each: each(inner), reversed(decorators), command)


db_option = setting("--db", default=Settings.db, metavar="PATH_OR_URL", help="A SQLite file or a postgresql:// URL.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print what the API answers.")
baseline_option = click.option(
    "--baseline/--no-baseline",
    default=None,
    envvar="HIPFIND_BASELINE",
    help="Also time PyTorch's own operation.  [default: where PyTorch is installed]",
)
device_options = options(
    setting("--device", default="auto", metavar="DEVICE", help="auto, cpu, hip:N or cuda:N."),
    setting("--cache-dir", type=click.Path(path_type=Path), help="The compile cache.  [default: ~/.cache/hipfind]"),
    setting("--cache-bytes", type=click.IntRange(0), default=Settings.cache_bytes, help="The compile cache's limit."),
    setting("--compile-jobs", type=click.IntRange(1), help="Compiles at once.  [default: the cores, up to 16]"),
)
"""Each is named as its field of Settings."""
log_options = options(
    setting("--log-level", type=click.Choice(["debug", "info", "warning", "error"], False), default="info"),
    setting("--log-format", type=click.Choice(["auto", "text", "json"]), default="auto", help="auto: json in a pipe."),
)


@dataclass(frozen=True)
class Connection:
    """What a command talks to: the service at a URL, or else a private one with these settings."""

    url: str | None = field(repr=False)
    token: str | None = field(repr=False)
    settings: Settings

    @property
    def device(self) -> str | None:
        """What --device says in a request."""
        return None if self.settings.device in ("auto", NO_DEVICE) else self.settings.device


def target_options(device: bool = False) -> Decorator:
    """Adds --db, --url and --token, and with `device` the options for measuring. They arrive as `target`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_target(db: str, url: str | None, token: str | None, **arguments: Any) -> None:
            source = click.get_current_context().get_parameter_source
            if url and source("db") is ParameterSource.COMMANDLINE:
                if source("url") is ParameterSource.COMMANDLINE:
                    raise click.UsageError("--db and --url exclude each other: a service has its own perf db")
                url = None
            names = ("device", "cache_dir", "cache_bytes", "compile_jobs") if device else ()
            measuring: dict[str, Any] = {"device": NO_DEVICE} | {name: arguments.pop(name) for name in names}
            command(
                target=Connection(url, token, Settings(db=db, drain_s=0, background=False, **measuring)), **arguments
            )

        return options(
            *([device_options] if device else []),
            db_option,
            setting("--url", metavar="URL", help="Ask the service there, in place of opening a perf db."),
            setting("--token", metavar="TOKEN", help="The service's bearer token; better set in HIPFIND_TOKEN."),
        )(with_target)

    return decorate
